// The arithmetic of deformable attention, for host and device, forward and backward.
//
// A point is a bilinear sample of its level, with zeros all round the map. It has four taps, and
// one that is off the map is not read. A point that does not reach the map, because it is far or
// not finite, adds nothing whatever its weight, and its gradients are zero.
#pragma once

#include "deformable_attention/kernels.h"

namespace pyops::deformable_attention {

// Float32 coordinates resolve half a cell up to here.
constexpr int kMaxLevelSide = 1 << 22;

// Calls visit(level, height, width, start) for each row of `shapes` in turn, and returns true. If
// they do not fit `cells` or `starts`, it calls report(WrongValue) and returns false instead, and
// the levels that it has visited must not be used.
template <class Visit, class Report>
PYOPS_INLINE bool measure_levels(const View& shapes, const View& starts, int cells, Visit visit,
                                 Report report) {
  double total = 0;  // Exact as far as it matters, and it cannot overflow.
  for (int level = 0; level < shapes.size[0]; ++level) {
    const int64_t height = shapes.read<int64_t>(level, 0), width = shapes.read<int64_t>(level, 1);
    const bool height_is_wrong = height < 0 || height > kMaxLevelSide;
    if (height_is_wrong || width < 0 || width > kMaxLevelSide) {
      const double side = double(height_is_wrong ? height : width);
      report(WrongValue{WrongValue::kLevelSide, level, side, kMaxLevelSide});
      return false;
    }
    if (total <= cells) {
      if (starts.data && starts.read<double>(level) != total) {
        report(
            WrongValue{WrongValue::kLevelStart, level, starts.read<double>(level), int64_t(total)});
        return false;
      }
      visit(level, int(height), int(width), int(total));
    }
    total += double(height * width);
  }
  if (total != cells) report(WrongValue{WrongValue::kLevelCells, 0, total, cells});
  return total == cells;
}

// In what follows, V is float, double or a CPU's vector of them.

// A location in [0, 1] as a coordinate along an axis of `size` cells, whose centres are at the
// integers. It rounds as `grid_sample` does when given 2 * location - 1. A new model's points lie
// on cell centres, where that rounding decides which of two slopes is the location's gradient.
template <class V>
PYOPS_INLINE V to_coordinate(V location, V size) {
  const V half = splat<V>(typename Math<V>::Scalar(0.5));
  return Math<V>::multiply_add((location - half) + half, size, -half);
}

// Whether floor(coordinate) is in [-1, size), so that a tap may be on the map. False for NaN.
template <class V>
PYOPS_INLINE auto reaches_map(V coordinate, V size) {
  return (coordinate >= -1) & (coordinate < size);
}

// Something for each of a point's four taps.
template <class V>
struct Taps {
  V top_left, top_right, bottom_left, bottom_right;
};

// A point's position within the square of its taps' centres: coordinate - floor(coordinate).
template <class V>
struct Fractions {
  V x, y;

  // The factor of each tap in the result, for a point of this attention weight.
  PYOPS_INLINE Taps<V> tap_weights(V weight) const {
    const V top = (1 - y) * weight, bottom = y * weight;
    return {top * (1 - x), top * x, bottom * (1 - x), bottom * x};
  }
};

template <class V>
struct PointGradient {
  V x, y, weight;
};

// `dots` has each tap's dot product with the result's gradient, or 0 if the tap is off the map.
template <class V>
PYOPS_INLINE PointGradient<V> point_gradient(const Taps<V>& dots, Fractions<V> at, V weight,
                                             V height, V width) {
  const V top = blend(dots.top_left, dots.top_right, at.x);
  const V bottom = blend(dots.bottom_left, dots.bottom_right, at.x);
  const V across =
      blend(dots.top_right - dots.top_left, dots.bottom_right - dots.bottom_left, at.y);
  return {across * weight * width, (bottom - top) * weight * height, blend(top, bottom, at.y)};
}

}  // namespace pyops::deformable_attention
