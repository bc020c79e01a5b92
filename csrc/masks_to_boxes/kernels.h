// The interface of the kernels that find the box round each mask's pixels.
#pragma once

#include "common/context.h"

namespace pyops::masks_to_boxes {

struct Problem {
  View masks;          // [N, H, W] of any dtype, set where they are not zero.
  bool is_transposed;  // Whether that view has the masks' columns as its rows.
  float* boxes;        // [N, 4]: the first and last column and row, or zeros for an empty mask.
};

void compute(const Problem& problem, Context& context);

}  // namespace pyops::masks_to_boxes
