// The interface of the kernels for the IoU of rotated boxes.
#pragma once

#include "common/context.h"

namespace pyops::rotated_iou {

enum class Overlap { kExact, kProbIou };

struct Problem {
  View a, b;  // [N, 5] and [M, 5].
  Overlap overlap;
  View result;  // [N, M], contiguous, float32 or float64.
};

void compute(const Problem& problem, Context& context);

}  // namespace pyops::rotated_iou
