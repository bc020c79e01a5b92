// The non-maximum suppression kernels' interface.
#pragma once

#include <functional>

#include "rotated_iou/kernels.h"

namespace pyops::nms {

struct Problem {
  View boxes;    // [N, 4] upright boxes, or [N, 5] rotated ones.
  View classes;  // [N], of any dtype, or absent.
  View scores;   // [N].
  double threshold;
  rotated_iou::Overlap overlap;  // Of rotated boxes.
  bool greedy;    // Whether only kept boxes suppress. If not, every box of a higher score does.
  int max_kept;   // From 1 to N.
  int64_t* kept;  // Has room for `max_kept` indices.
};

// Fills an array with a signed integer for each box, as wide as a score.
using WriteKeys = std::function<void(void* keys)>;
// Gives the boxes' indices in the order of falling keys, by torch's stable sort.
using Ranking = std::function<const int64_t*(const WriteKeys&)>;

// Returns the number of boxes kept. On CUDA it waits for the stream.
int suppress(const Problem& problem, Context& context, const Ranking& ranking);

}  // namespace pyops::nms
