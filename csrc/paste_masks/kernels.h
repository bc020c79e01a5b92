// The mask paste kernels' interface.
#pragma once

#include "common/context.h"

namespace pyops::paste_masks {

enum class Convention { kDetectron2, kTorchvision };

struct Problem {
  View masks;   // [N, h, w]. Forward reads it, at any strides; backward writes it, contiguously.
  View boxes;   // [N, 4]: x1, y1, x2, y2.
  View images;  // [N, H, W]. Forward writes it, contiguously; backward reads it.
  Convention convention;
  double threshold;  // Applied if `images` is bool.
};

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);

// Calls f.operator()<In, Out>() with the element types of forward's masks and images.
template <class F>
void dispatch_forward(const Problem& problem, F&& f) {
  dispatch_float(problem.masks.dtype, [&]<class T>() {
    if (problem.images.dtype == DType::Bool) return f.template operator()<T, bool>();
    f.template operator()<T, T>();
  });
}

}  // namespace pyops::paste_masks
