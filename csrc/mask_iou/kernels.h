// The interface of the kernels for the IoU of dense masks. Both pack each mask's rows into bits,
// and count a pair's common bits only where both masks have any.
#pragma once

#include "common/context.h"

namespace pyops::mask_iou {

struct Problem {
  View a, b;      // [N, H, W] and [M, H, W] bytes, set where they are not zero.
  float* result;  // [N, M].

  // Masks are numbered through `a` and then `b`.
  PYOPS_INLINE int64_t masks() const { return a.size[0] + b.size[0]; }
  PYOPS_INLINE const View& holder(int64_t mask) const { return mask < a.size[0] ? a : b; }
  PYOPS_INLINE const uint8_t* row(int64_t mask, int y) const {
    return holder(mask).at<uint8_t>(mask < a.size[0] ? mask : mask - a.size[0], y);
  }
};

PYOPS_INLINE float ratio(int both, int area_a, int area_b) {
  return both == 0 ? 0 : float(double(both) / (double(area_a) + area_b - both));
}

void compute(const Problem& problem, Context& context);

}  // namespace pyops::mask_iou
