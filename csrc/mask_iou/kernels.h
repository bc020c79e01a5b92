// The interface of the kernels for the IoU of dense masks. Both pack the masks into bits, and count
// a pair's common bits only where both masks have any.
#pragma once

#include "common/context.h"

namespace pyops::mask_iou {

struct Problem {
  View a, b;      // [N, H, W] and [M, H, W] bytes, set where they are not zero.
  float* result;  // [N, M].
};

PYOPS_INLINE float ratio(int64_t intersection, int64_t area_a, int64_t area_b) {
  return float(double(intersection) / double(std::max<int64_t>(area_a + area_b - intersection, 1)));
}

void compute(const Problem& problem, Context& context);

}  // namespace pyops::mask_iou
