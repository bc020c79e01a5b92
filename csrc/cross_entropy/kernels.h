// The cross-entropy kernels' interface.
#pragma once

#include "common/logits.h"

namespace pyops::cross_entropy {

enum class Reduction { kNone, kSum, kMean, kMeanAll };

// The scalars that forward saves for backward.
struct Totals {
  double denominator;
  double class_weights;  // The sum of the class weights.
};

// The untyped pointers are to contiguous values of Acc<T>, for logits of type T.
struct Problem {
  Logits logits;
  Labels target;
  const void* weight;  // [C], or null.
  View pixel_weight;   // Of any dtype, or absent.
  double smoothing;
  double gamma;  // Forward only: the focal exponent. If it is not 0, there is no smoothing.
  Reduction reduction;
  // [2, pixels]: each pixel's largest logit, then its sum of exp(logit - largest). They are kept
  // apart because at logits of 1e4 their log-sum-exp would have lost three digits. Null if no
  // backward follows. A focal loss adds a third row: the pixel weights under which the plain loss
  // has the same gradient. Backward is given those as `pixel_weight`.
  void* statistics;
  Totals* totals;

  void* loss;  // Forward: one value, or without a reduction one for each pixel.

  View upstream;  // Backward: the loss's gradient for each pixel, at stride 0 if it is reduced.
  // Contiguous or channels-last. If forward is given it, it writes the gradient for an upstream
  // gradient of 1.
  View gradient;
};

// Whether forward can write the gradient of a reduced loss from logits that are not resized.
extern const bool kForwardWritesGradient;

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);
void backward_resized(const Problem& problem, Context& context);

}  // namespace pyops::cross_entropy
