// Reads a point, and finds it on its level.
#pragma once

#include "deformable_attention/cuda_groups.cuh"
#include "deformable_attention/cuda_levels.cuh"

namespace pyops::deformable_attention {

// Reads a location or a weight, which beside 16-bit values may have 16 or 32 bits. The conversion
// is outside the branch, so that it does not hold up the loads that follow.
template <class T>
__device__ __forceinline__ Acc<T> read_element(const View& view, int64_t index) {
  if constexpr (sizeof(T) > 2) {
    return static_cast<const T*>(view.data)[index];
  } else {
    const bool is_wide = view.dtype == DType::Float32;
    const uint32_t bits = is_wide ? static_cast<const uint32_t*>(view.data)[index]
                                  : static_cast<const uint16_t*>(view.data)[index];
    return is_wide ? bit_cast<float>(bits) : float(bit_cast<T>(uint16_t(bits)));
  }
}

// A point as the arguments have it.
template <class A>
struct Point {
  A x, y, weight;
};

// `index` counts through the whole of `problem.weights`.
template <class T>
__device__ __forceinline__ Point<Acc<T>> read_point(const Problem& problem, int64_t index) {
  return {read_element<T>(problem.locations, 2 * index),
          read_element<T>(problem.locations, 2 * index + 1),
          read_element<T>(problem.weights, index)};
}

template <class A>
struct Place {
  bool reaches_map;  // If not, the rest is zero.
  int left, top;     // The first tap's column and row, from -1 on.
  Fractions<A> fractions;
};

template <class A>
__device__ __forceinline__ Place<A> find_place(const Point<A>& point, const Level& level) {
  const A width = A(level.width), height = A(level.height);
  const A x = to_coordinate(point.x, width), y = to_coordinate(point.y, height);
  const bool has_cells = level.width > 0 && level.height > 0;
  if (!(has_cells & reaches_map(x, width) & reaches_map(y, height))) return {};
  const A left = std::floor(x), top = std::floor(y);
  return {true, int(left), int(top), {x - left, y - top}};
}

// The cells of a point's taps, in the order of Taps, with kNoRow for those off the map.
template <class A>
__device__ __forceinline__ PerTap<int> find_cells(const Place<A>& place, const Level& level) {
  const bool has_left = place.left >= 0, has_right = place.left + 1 < level.width;
  const bool has_top = place.reaches_map && place.top >= 0;
  const bool has_bottom = place.reaches_map && place.top + 1 < level.height;
  const int top = level.start + place.top * level.width + place.left, bottom = top + level.width;
  return {has_top && has_left ? top : kNoRow, has_top && has_right ? top + 1 : kNoRow,
          has_bottom && has_left ? bottom : kNoRow, has_bottom && has_right ? bottom + 1 : kNoRow};
}

template <class A>
__device__ __forceinline__ PerTap<A> tap_weights(Fractions<A> fractions, A weight) {
  const Taps<A> weights = fractions.tap_weights(weight);
  return {weights.top_left, weights.top_right, weights.bottom_left, weights.bottom_right};
}

}  // namespace pyops::deformable_attention
