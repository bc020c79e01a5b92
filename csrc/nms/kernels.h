// The non-maximum suppression kernels' interface.
#pragma once

#include "common/context.h"

namespace pyops::nms {

struct Problem {
  View boxes;            // [N, 4].
  View classes;          // [N], of any dtype, or absent.
  const int64_t* order;  // The boxes' indices, best first.
  double threshold;
  int most;       // From 1 to N.
  int64_t* kept;  // Has room for `most` indices.
};

// Returns the number of boxes kept. On CUDA it waits for the stream.
int suppress(const Problem& problem, Context& context);

}  // namespace pyops::nms
