// The interface of the kernels that draw masks from their edges.
//
// An edge is a position x * H + y, in COCO's column-major order, at which a run of set pixels
// starts or ends. A mask's edges never fall, so a pixel is set if an odd number are at or before
// it.
#pragma once

#include "common/context.h"

namespace pyops::decode_rle {

// The kernels trust none of the numbers in `starts` and `edges`.
struct Problem {
  const int* starts;  // [N + 1]: where in `edges` each mask's start, and where the last one's end.
  const int* edges;
  int edge_count;
  int count, height, width;  // None is 0.
  uint8_t* masks;            // [N, H, W].

  PYOPS_INLINE Range edges_of(int64_t mask) const {
    return Range{starts[mask], starts[mask + 1]}.intersect({0, edge_count});
  }
};

void draw(const Problem& problem, Context& context);

}  // namespace pyops::decode_rle
