// The arithmetic of RoIPool, for host and device, forward and backward. It rounds as torchvision
// does.
#pragma once

#include "common/boxes.h"
#include "roi_pool/kernels.h"

namespace pyops::roi_pool {

template <class A>
struct Axis {
  // Coordinates are clamped to this, so that their sums fit an int.
  static constexpr int kMaxCoordinate = 1 << 28;

  int start, size, bins;
  A step;

  static PYOPS_INLINE Axis of(A low, A high, A scale, int64_t size, int64_t bins) {
    const int start = clamp_to_int(std::round(low * scale), -kMaxCoordinate, kMaxCoordinate);
    const int end = clamp_to_int(std::round(high * scale), -kMaxCoordinate, kMaxCoordinate);
    return {start, int(size), int(bins), A(std::max(end - start + 1, 1)) / A(bins)};
  }

  // The pixels of a bin. Neither end decreases with `bin`.
  PYOPS_INLINE Range operator[](int bin) const {
    return {std::clamp(start + int(std::floor(A(bin) * step)), 0, size),
            std::clamp(start + int(std::ceil(A(bin + 1) * step)), 0, size)};
  }

  PYOPS_INLINE Range pixels() const { return {(*this)[0].begin, (*this)[bins - 1].end}; }
};

template <class A>
struct Region {
  Axis<A> y, x;
  int image;  // Negative for a box that pools to NaN and has no gradient. Its bins are empty.

  // What a bin holds before any pixel is offered.
  PYOPS_INLINE A initial(Range rows, Range columns) const {
    return image < 0 ? kNaN<A> : rows.empty() || columns.empty() ? A(0) : -kInfinity<A>;
  }
};

// Places box `k`. Calls report(WrongValue) if its batch index is out of range.
template <class A, class Report>
PYOPS_INLINE Region<A> locate(const Problem& problem, int k, Report report) {
  const int image = batch_index(problem.boxes, k, problem.map.size[0], report);
  const auto box = Box<A>::read(problem.boxes, k, 1);
  const bool valid = image >= 0 && box.finite();
  const A scale = A(problem.scale);
  // An invalid box is placed on a map of size 0, which makes all its bins empty.
  return {Axis<A>::of(box.y1, box.y2, scale, valid * problem.map.size[2], problem.pooled.size[2]),
          Axis<A>::of(box.x1, box.x2, scale, valid * problem.map.size[3], problem.pooled.size[3]),
          valid ? image : -1};
}

// A running maximum and its index. The first of equal values wins. As in torchvision, NaN is
// skipped.
template <class V, class I>
struct Maximum {
  V value;
  I source;

  PYOPS_INLINE void offer(V candidate, I candidate_source) {
    source = candidate > value ? candidate_source : source;
    value = candidate > value ? candidate : value;
  }
};

}  // namespace pyops::roi_pool
