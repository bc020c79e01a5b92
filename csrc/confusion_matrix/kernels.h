// The interface of the kernels that pick each pixel's class, and that count such predictions.
#pragma once

#include "common/logits.h"

namespace pyops::confusion_matrix {

struct Problem {
  Logits logits;      // Absent if `prediction` is given.
  Labels prediction;  // Absent if `logits` are given.
  Labels target;
  // The C x C matrix, followed by the number of pixels that were skipped for a wrong label.
  int64_t* counts;

  // The index in `counts` for a pixel, or kIgnored. Labels are as `Labels::classify` gives them.
  PYOPS_INLINE int bin(int truth, int predicted) const {
    const int index = (truth | predicted) < 0 ? wrong_bin() : truth * target.classes + predicted;
    return truth == kIgnored ? kIgnored : index;
  }
  PYOPS_INLINE int wrong_bin() const { return target.classes * target.classes; }
  PYOPS_INLINE int bins() const { return wrong_bin() + 1; }
};

// The class of a pixel with one logit, which is the argmax of 0 and that logit.
template <class Class, class V>
PYOPS_INLINE Class binary_class(V logit) {
  return logit <= 0 ? Class{} : Class{} + 1;
}

// Writes every pixel's class, contiguously.
void argmax(const Logits& logits, int64_t* classes, Context& context);

void count(const Problem& problem, Context& context);

}  // namespace pyops::confusion_matrix
