// Reads a point, and finds it on its level.
#pragma once

#include "deformable_attention/cuda_levels.cuh"

namespace pyops::deformable_attention {

// Locations and weights each have type T or Acc<T>, and so do their gradients.
template <class T>
__device__ __forceinline__ bool is_narrow(const View& view) {
  return sizeof(T) == 2 && view.dtype != DType::Float32;
}

template <class T>
__device__ __forceinline__ Acc<T> read_element(const View& view, int64_t index) {
  if (is_narrow<T>(view)) return static_cast<const T*>(view.data)[index];
  return static_cast<const Acc<T>*>(view.data)[index];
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
  if (!(has_cells && reaches_map(x, width) && reaches_map(y, height))) return {};
  const A left = std::floor(x), top = std::floor(y);
  return {true, int(left), int(top), {x - left, y - top}};
}

}  // namespace pyops::deformable_attention
