// When one box suppresses another, for host and device. Each step rounds as torchvision's does.
#pragma once

#include "common/boxes.h"
#include "nms/kernels.h"

namespace pyops::nms {

// V is a scalar, or a vector of boxes.
template <class V>
struct Candidate {
  V x1, y1, x2, y2;
  V area;  // NaN for a box that is not finite, which then overlaps nothing.

  static PYOPS_INLINE Candidate read(const Problem& problem, int64_t index) {
    const auto box = Box<V>::read(problem.boxes, index);
    return {box.x1, box.y1, box.x2, box.y2, box.finite() ? box.area() : kNaN<V>};
  }

  template <class A>
  PYOPS_INLINE auto overlaps(const Candidate& other, A threshold) const {
    const auto larger = [](V a, V b) { return a > b ? a : b; };
    const auto smaller = [](V a, V b) { return a < b ? a : b; };
    const V both = larger(smaller(x2, other.x2) - larger(x1, other.x1), V{}) *
                   larger(smaller(y2, other.y2) - larger(y1, other.y1), V{});
#ifdef __CUDA_ARCH__
    // Most pairs are apart, and a division of zero takes the slow path.
    if (both == 0 && threshold >= 0) return false;
#endif
    return both / (area + other.area - both) > threshold;
  }
};

// The threshold, rounded down so that comparing with it in A is comparing in double.
template <class A>
A threshold_as(const Problem& problem) {
  const double limited = std::clamp(problem.threshold, -1e30, 1e30);
  return A(limited) > limited ? std::nextafter(A(limited), -kInfinity<A>) : A(limited);
}

// Equal for two boxes if their classes are.
PYOPS_INLINE int64_t class_key(const View& classes, int64_t index) {
  if (!classes.data) return 0;
  if (classes.dtype >= DType::Bool) return classes.read<int64_t>(index);
  return bit_cast<int64_t>(classes.read<double>(index) + 0.0);  // The sum makes -0 into 0.
}

}  // namespace pyops::nms
