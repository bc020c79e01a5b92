// When one box suppresses another, for host and device.
//
// A rule reads boxes, and tells whether a better box overlaps a worse one by more than the
// threshold. Every pair meets its `may_suppress`. Where that is only a quick screen, the pairs that
// pass go on to `suppresses`. In both, V is a scalar, or a CPU's vector of boxes.
#pragma once

#include "common/boxes.h"
#include "nms/kernels.h"
#include "rotated_iou/math.h"

namespace pyops::nms {

// The threshold, rounded down so that comparing with it in A is comparing in double.
template <class A>
A threshold_as(const Problem& problem) {
  const double limited = std::clamp(problem.threshold, -1e30, 1e30);
  return A(limited) > limited ? std::nextafter(A(limited), -kInfinity<A>) : A(limited);
}

template <class V>
struct UprightBox {
  V x1, y1, x2, y2;
  V area;  // NaN for a box that is not finite, which then overlaps nothing.
};

// Each step rounds as torchvision's does.
template <class A>
class UprightRule {
 public:
  using Scalar = A;
  template <class V>
  using Box = UprightBox<V>;
  static constexpr bool kScreens = false;

  explicit UprightRule(const Problem& problem) : threshold_(threshold_as<A>(problem)) {}

  PYOPS_INLINE Box<A> read(const View& boxes, int64_t index) const {
    const auto box = pyops::Box<A>::read(boxes, index);
    return {box.x1, box.y1, box.x2, box.y2, box.finite() ? box.area() : kNaN<A>};
  }

  template <class V>
  PYOPS_INLINE auto may_suppress(const Box<V>& better, const Box<V>& worse) const {
#if defined(__aarch64__) && !defined(__CUDA_ARCH__)
    using rotated_iou::larger, rotated_iou::smaller;  // One instruction each.
#else
    const auto larger = [](V a, V b) { return a > b ? a : b; };
    const auto smaller = [](V a, V b) { return a < b ? a : b; };
#endif
    const V both = larger(smaller(better.x2, worse.x2) - larger(better.x1, worse.x1), V{}) *
                   larger(smaller(better.y2, worse.y2) - larger(better.y1, worse.y1), V{});
#ifdef __CUDA_ARCH__
    // Most pairs are apart, and a division of zero takes the slow path.
    if (both == 0 && threshold_ >= 0) return false;
#endif
    return both / (better.area + worse.area - both) > threshold_;
  }

 private:
  A threshold_;
};

template <class A>
class RotatedRule {
 public:
  using Scalar = A;
  template <class V>
  using Box = rotated_iou::RotatedBox<V>;
  static constexpr bool kScreens = true;

  explicit RotatedRule(const Problem& problem)
      : metric_(problem.overlap, problem.threshold), threshold_(threshold_as<A>(problem)) {}

  PYOPS_INLINE Box<A> read(const View& boxes, int64_t index) const {
    return metric_.read(boxes, index);
  }

  template <class V>
  PYOPS_INLINE auto may_suppress(const Box<V>& better, const Box<V>& worse) const {
    return rotated_iou::are_near(better, worse);
  }

  template <class V>
  PYOPS_INLINE auto suppresses(const Box<V>& better, const Box<V>& worse) const {
    return metric_.iou_when_near(better, worse) > threshold_;
  }

 private:
  rotated_iou::Metric<A> metric_;
  A threshold_;
};

// Returns f(rule), with the rule for the problem's boxes.
template <class F>
int dispatch_rule(const Problem& problem, F f) {
  const bool is_double = problem.boxes.dtype == DType::Float64;
  if (problem.boxes.size[1] == 4) {
    return is_double ? f(UprightRule<double>(problem)) : f(UprightRule<float>(problem));
  }
  return is_double ? f(RotatedRule<double>(problem)) : f(RotatedRule<float>(problem));
}

// Equal for two boxes if their classes are.
PYOPS_INLINE int64_t class_key(const View& classes, int64_t index) {
  if (!classes.data) return 0;
  if (classes.dtype >= DType::Bool) return classes.read<int64_t>(index);
  return bit_cast<int64_t>(classes.read<double>(index) + 0.0);  // The sum makes -0 into 0.
}

}  // namespace pyops::nms
