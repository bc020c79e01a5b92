// The arithmetic of mask resize, for host and device.
//
// A bilinear resize is a linear map along each axis, and so is a resize of a crop of a resize. A
// pixel lies between two pixels of the crop, and each of those between two cells of the mask.
#pragma once

#include "common/logits.h"
#include "resize_masks/kernels.h"

namespace pyops::resize_masks {

constexpr int kTaps = 4;

// The cells that make up a pixel, along one axis. The first has weight, and those with weight are
// in rising order. One without weight repeats the first, so that it can be read.
template <class A>
struct Taps {
  int cell[kTaps];
  A weight[kTaps];
};

template <class A>
class Axis {
 public:
  Axis(int64_t cells, Crop crop, int64_t pixels)
      : first_(cells, crop.padded, false), second_(crop.kept, pixels, false) {}

  PYOPS_INLINE int pixels() const { return second_.pixels; }

  PYOPS_INLINE Taps<A> taps(int pixel) const {
    const Sample<A> between = second_.sample(pixel);
    const Sample<A> low = first_.sample(between.cell);
    const Sample<A> high = first_.sample(second_.next(between.cell));
    const int further = std::max(high.cell, low.cell + 2);
    Taps<A> taps{{low.cell, low.cell + 1, further, further + 1}, {}};
    PYOPS_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      int& cell = taps.cell[k];
      taps.weight[k] = blend(low.weight_on(cell), high.weight_on(cell), between.fraction);
      if (taps.weight[k] == 0) cell = low.cell;
    }
    return taps;
  }

 private:
  ResizeAxis<A> first_, second_;
};

template <class A>
struct Axes {
  Axis<A> down, across;

  explicit Axes(const Problem& problem)
      : down(problem.masks.size[2], problem.down, problem.images.size[2]),
        across(problem.masks.size[3], problem.across, problem.images.size[3]) {}
};

// The sum of weights[k] * value(k) over the first K taps, for scalars or vectors. A value that is
// not finite does not spoil a sum on which it has no weight.
template <int K, class V, class F>
PYOPS_INLINE V weighted_sum(const V* weights, F value) {
  V sum = weights[0] * value(0);
  PYOPS_UNROLL
  for (int k = 1; k < K; ++k) sum = add_weighted(sum, weights[k], value(k));
  return sum;
}

}  // namespace pyops::resize_masks
