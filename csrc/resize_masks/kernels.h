// The mask resize kernels' interface.
#pragma once

#include "common/context.h"

namespace pyops::resize_masks {

// An axis is resized to `padded` pixels, of which the first `kept` are resized to the image's. With
// both equal to the image's side, the second resize changes nothing.
struct Crop {
  int padded, kept;
};

struct Problem {
  View masks;   // [N, C, h, w], at any strides.
  View images;  // [N, C, H, W], bool and contiguous.
  Crop down, across;
  double threshold;

  PYOPS_INLINE int64_t count() const { return masks.size[0] * masks.size[1]; }

  // The masks are numbered as the images lie in memory.
  template <class T>
  PYOPS_INLINE const T* mask(int64_t n) const {
    return masks.at<T>(n / masks.size[1], n % masks.size[1]);
  }
  PYOPS_INLINE bool* image_row(int64_t n, int y) const { return images.at<bool>(0, n, y); }
};

void forward(const Problem& problem, Context& context);

}  // namespace pyops::resize_masks
