// The non-maximum suppression kernels' interface.
#pragma once

#include <functional>

#include "common/context.h"

namespace pyops::nms {

struct Problem {
  View boxes;    // [N, 4].
  View classes;  // [N], of any dtype, or absent.
  View scores;   // [N].
  double threshold;
  int most;       // From 1 to N.
  int64_t* kept;  // Has room for `most` indices.
};

// Fills an array with a signed integer for each box, as wide as a score.
using WriteKeys = std::function<void(void* keys)>;
// Gives the boxes' indices in the order of falling keys, by torch's stable sort.
using Ranking = std::function<const int64_t*(const WriteKeys&)>;

// Returns the number of boxes kept. On CUDA it waits for the stream.
int suppress(const Problem& problem, Context& context, const Ranking& ranking);

}  // namespace pyops::nms
