// Keypoint R-CNN's decoding, for host and device: the largest pixel of a map that is resized
// bicubically to its box. Lanes are rows of the resized map, which is never stored.
#pragma once

#include "common/boxes.h"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

// The weights of torch's cubic convolution (a = -0.75) on the cell before `cell` and the two after
// it. The weight of `cell` itself makes their sum 1, and is never needed.
template <class A>
struct Cubic {
  int cell;
  A before, after, beyond;

  static PYOPS_INLINE Cubic at(int pixel, A cells_per_pixel) {
    constexpr A a = -0.75;
    const A position = cells_per_pixel * (A(pixel) + A(0.5)) - A(0.5), below = std::floor(position);
    const A t = position - below, u = 1 - t;
    return {int(below), a * t * u * u, ((a + 2) * u - (a + 3)) * u * u + 1, a * t * t * u};
  }
};

// The four cells under a cubic, with the outer three stored as differences from `centre`. A flat
// map then stays exactly flat at any size.
template <class V>
struct Neighbours {
  V centre, before, after, beyond;

  template <class Value>
  static PYOPS_INLINE Neighbours of(int cell, int cells, Value value) {
    const auto at = [&](int i) { return value(std::clamp(cell + i, 0, cells - 1)); };
    const V centre = at(0);
    return {centre, at(-1) - centre, at(1) - centre, at(2) - centre};
  }

  template <class A>
  PYOPS_INLINE V mix(const Cubic<A>& taps) const {
    const V near = Math<V>::multiply_add(splat<V>(taps.after), after, centre);
    const V far = Math<V>::multiply_add(splat<V>(taps.before), before, taps.beyond * beyond);
    return near + far;
  }
};

// The argmax of each resized row, with one row in each lane. taps(x) gives the Cubic of resized
// column x, and column(j) the rows' values in column j of the map.
template <class V, class Taps, class Column>
PYOPS_INLINE Best<V> best_in_rows(int pixels, int cells, Taps taps, Column column) {
  using A = typename Math<V>::Scalar;
  Best<V> best{splat<V>(-kInfinity<A>), V{}};
  Neighbours<V> neighbours{};
  for (int x = 0, cell = -2; x < pixels; ++x) {
    const Cubic<A> cubic = taps(x);
    if (cubic.cell != cell) {
      cell = cubic.cell;
      neighbours = Neighbours<V>::of(cell, cells, column);
    }
    best.offer(neighbours.mix(cubic), splat<V>(A(x)));
  }
  return best;
}

// A box, and the size to which its maps are resized: 0 x 0 if it is not finite or is too large.
template <class A>
struct Roi {
  A left, top, width, height;
  int columns = 0, rows = 0;

  // The sides are computed in the box's own dtype. They are rounded up, so an error in the last
  // place would change the size.
  PYOPS_INLINE Roi(const View& rois, int64_t n) {
    rois.dtype == DType::Float64 ? read<double>(rois, n) : read<float>(rois, n);
  }

  // A box that is not finite also has no rows, but its width is NaN.
  PYOPS_INLINE bool is_too_large() const { return rows == 0 && width == width; }
  PYOPS_INLINE WrongValue wrong(int64_t n) const {
    return {WrongValue::kBoxSide, n, std::max(width, height), kMaxBoxSide};
  }

  // `best` has a flat index into the resized map.
  PYOPS_INLINE void write(const Keypoints& problem, int64_t index, Best<A, int> best) const {
    A* const point = static_cast<A*>(problem.keypoints) + 3 * index;
    point[0] = rows ? (A(best.index % columns) + A(0.5)) * (width / A(columns)) + left : kNaN<A>;
    point[1] = rows ? (A(best.index / columns) + A(0.5)) * (height / A(rows)) + top : kNaN<A>;
    point[2] = rows ? 1 : 0;
    static_cast<A*>(problem.scores)[index] = rows ? best.value : kNaN<A>;
  }

 private:
  template <class B>
  PYOPS_INLINE void read(const View& rois, int64_t n) {
    const auto box = Box<B>::read(rois, n);
    const B w = box.finite() ? std::max(box.x2 - box.x1, B(1)) : kNaN<B>;
    const B h = std::max(box.y2 - box.y1, B(1));
    left = A(box.x1), top = A(box.y1), width = A(w), height = A(h);
    if (w <= kMaxBoxSide && h <= kMaxBoxSide) columns = int(std::ceil(w)), rows = int(std::ceil(h));
  }
};

}  // namespace pyops::heatmaps
