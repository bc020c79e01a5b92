// The arithmetic of mask resize, for host and device.
//
// A bilinear resize is a linear map along each axis, and so is a resize of a crop of a resize. A
// pixel lies between two pixels of the crop, and each of those between two cells of the mask.
#pragma once

#include "common/boxes.h"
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

  // From the first cell with weight to the last. Neither end falls from one pixel to the next.
  PYOPS_INLINE Range cells() const {
    return {cell[0], std::max(std::max(cell[0], cell[1]), std::max(cell[2], cell[3])) + 1};
  }
};

template <class A>
class Axis {
 public:
  Axis(int64_t cells, Crop crop, int64_t pixels)
      : first_(cells, crop.padded, false),
        second_(crop.kept, pixels, false),
        offset_(crop.offset) {}

  PYOPS_INLINE int pixels() const { return second_.pixels; }

  PYOPS_INLINE Taps<A> taps(int pixel) const {
    const Sample<A> between = second_.sample(pixel);
    const Sample<A> low = first_.sample(offset_ + between.cell);
    const Sample<A> high = first_.sample(offset_ + second_.next(between.cell));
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
  int offset_;
};

template <class A>
struct Axes {
  Axis<A> down, across;

  explicit Axes(const Problem& problem)
      : down(problem.masks.size[2], problem.down, problem.height),
        across(problem.masks.size[3], problem.across, problem.width) {}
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

// A rectangle of pixels or cells.
struct Window {
  Range rows, columns;

  PYOPS_INLINE bool empty() const { return rows.empty() || columns.empty(); }
  PYOPS_INLINE int area() const { return rows.size() * columns.size(); }
  PYOPS_INLINE Window intersect(const Window& other) const {
    return {rows.intersect(other.rows), columns.intersect(other.columns)};
  }
};

// The kernels are compiled for each type of sum, A, and only their loads for each type of mask.
// This calls f.operator()<A>().
template <class F>
void dispatch_sum_type(const Problem& problem, F f) {
  if (problem.masks.dtype == DType::Float64) return f.template operator()<double>();
  f.template operator()<float>();
}

// Returns f(zero), where zero has the type that `dtype` names, one of those that are summed in A.
template <class A, class F>
PYOPS_INLINE auto dispatch_mask_type(DType dtype, F f) {
  if constexpr (std::is_same_v<A, double>) {
    return f(double());
  } else {
    // With two tests for equality, nvcc would make a jump table.
    if (dtype < DType::Float16) return f(float());
    return dtype == DType::Float16 ? f(Half()) : f(BFloat16());
  }
}

// Where a mask's pixels may be set: those with x1 <= x < x2 and y1 <= y < y2, if it has a box.
PYOPS_INLINE Window window_of(const Problem& problem, int64_t image, int64_t channel) {
  const View& boxes = problem.boxes;
  if (!boxes.data) return {{0, problem.height}, {0, problem.width}};
  const auto read = [&](auto zero) -> Window {
    using T = decltype(zero);
    const auto at = [&](int index) { return Acc<T>(*boxes.at<T>(image, channel, index)); };
    const Box<Acc<T>> box{at(0), at(1), at(2), at(3)};
    if (!box.finite()) return {};
    const auto pixel = [](auto edge, int side) { return clamp_to_int(std::ceil(edge), 0, side); };
    return {{pixel(box.y1, problem.height), pixel(box.y2, problem.height)},
            {pixel(box.x1, problem.width), pixel(box.x2, problem.width)}};
  };
  return boxes.dtype == DType::Float64 ? read(0.0) : dispatch_mask_type<float>(boxes.dtype, read);
}

// A pixel is a weighted mean of cells, so it lies between the least of them and the greatest. Most
// tiles of an image are far from most masks, and this shows it without resizing them.
template <class A>
struct Bounds {
  A low, high;

  // Also for values that may be NaN.
  static PYOPS_INLINE Bounds unknown() { return {-kInfinity<A>, kInfinity<A>}; }

  PYOPS_INLINE bool are_known() const { return is_finite(low) && is_finite(high); }

  // With room for rounding, for underflow, and for the error of a quick exponential.
  PYOPS_INLINE Bounds widened() const {
    constexpr A kRelative = 0x1p-12, kAbsolute = 16 * std::numeric_limits<A>::min();
    return {low - (std::fabs(low) * kRelative + kAbsolute),
            high + (std::fabs(high) * kRelative + kAbsolute)};
  }
};

// Where a mask shrinks, finding the bounds would read more cells than resizing does.
PYOPS_INLINE bool are_bounds_cheap(const Window& cells, const Window& pixels) {
  return cells.area() / 4 <= pixels.area();
}

// For scalars or vectors.
template <class V>
PYOPS_INLINE V sigmoid(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) {
    // Flushing subnormal numbers to zero spares a test and two multiplications at each step.
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
    return result;
  } else
#endif
  {
    const V power = Math<V>::exp(x < 0 ? x : -x);
    return (x < 0 ? power : V{} + 1) / (1 + power);
  }
}

}  // namespace pyops::resize_masks
