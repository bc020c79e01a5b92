// The interface of the kernels that make a loss from the sums of csrc/class_sums. In torch's own
// ops this step would take dozens of launches.
#pragma once

#include "class_sums/kernels.h"

namespace pyops::loss_from_sums {

// The pointers are to contiguous values of `dtype`.
struct Problem {
  DType dtype;
  int64_t batches, images, classes;  // Each batch has its own loss.
  const void* sums;                  // [batches, images, classes, kSums].
  const void* weight;                // [classes], or null.

  bool with_dice, per_image, skips_absent, includes_background;
  double alpha, beta, smooth;
  double cross_entropy;  // The factor of that term.
  bool is_mean;          // Whether that term is divided by its weights.

  void* loss;        // [batches].
  void* derivative;  // Of the loss by the sums, and of their shape.
};

void compute(const Problem& problem, Context& context);

}  // namespace pyops::loss_from_sums
