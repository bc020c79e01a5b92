// The IoU of two rotated boxes, for host and device. V is a scalar, or a CPU's vector.
//
// Nothing here branches on the geometry, and every step is continuous in it. So boxes that share an
// edge or a corner are no special case, and a vector holds one pair in each lane.
#pragma once

#include "rotated_iou/kernels.h"

namespace pyops::rotated_iou {

// Every field of a box that is not finite is NaN. A GPU reads four fields in one instruction.
template <class V>
struct alignas(std::max<size_t>(alignof(V), 16)) RotatedBox {
  V x, y;
  V reach_x, reach_y;  // Boxes whose centres are further apart than their reaches do not overlap.
  V half_width, half_height;
  V cosine, sine;
};

template <class V>
PYOPS_INLINE V larger(V a, V b) {
#ifdef __CUDA_ARCH__
  return fmax(a, b);  // One instruction, where comparing and selecting take two.
#elif defined(__aarch64__)
  return Math<V>::fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class V>
PYOPS_INLINE V smaller(V a, V b) {
#ifdef __CUDA_ARCH__
  return fmin(a, b);
#elif defined(__aarch64__)
  return Math<V>::fmin(a, b);
#else
  return a < b ? a : b;
#endif
}

template <class V>
PYOPS_INLINE V clamped(V value, V low, V high) {
  return smaller(larger(value, low), high);
}

template <class V>
PYOPS_INLINE V absolute(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::fabs(value);
  } else {
    return larger(value, -value);
  }
}

template <class V>
PYOPS_INLINE V square(V value) {
  return value * value;
}

template <class V>
PYOPS_INLINE V square_root(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::sqrt(value);
  } else {
    typename Math<V>::Scalar lanes[sizeof(V) / sizeof(value[0])];
    memcpy(lanes, &value, sizeof(V));
    for (auto& lane : lanes) lane = std::sqrt(lane);  // Compilers make one instruction of this.
    return bit_cast<V>(lanes);
  }
}

// Whether the boxes are finite, and close enough to overlap. It is far cheaper than their IoU.
template <class V>
PYOPS_INLINE auto are_near(const RotatedBox<V>& a, const RotatedBox<V>& b) {
  return (absolute(a.x - b.x) <= a.reach_x + b.reach_x) &
         (absolute(a.y - b.y) <= a.reach_y + b.reach_y);
}

// The IoU of boxes that are not near: 0, or NaN if either is not finite.
template <class V>
PYOPS_INLINE V iou_when_apart(const RotatedBox<V>& a, const RotatedBox<V>& b) {
  return 0 * (a.half_width + b.half_width);
}

// A box's centre and direction along the axes of another. Only differences of centres enter an IoU,
// so boxes far from the origin lose no digits.
template <class V>
struct Pose {
  V x, y, cosine, sine;

  static PYOPS_INLINE Pose of(const RotatedBox<V>& box, const RotatedBox<V>& frame) {
    const V dx = box.x - frame.x, dy = box.y - frame.y;
    const V sine = box.sine * frame.cosine - box.cosine * frame.sine;
    const V cosine = box.cosine * frame.cosine + box.sine * frame.sine;
    // Rounding must not leave parallel boxes a cosine just off 1: identical ones have an IoU of 1.
    return {dx * frame.cosine + dy * frame.sine, dy * frame.cosine - dx * frame.sine,
            sine == 0 ? V{} + 1 : cosine, sine};
  }
};

// The direction and length of two opposite edges. Both parts of the direction are positive.
template <class V>
struct EdgePair {
  V dx, dy, inverse_dx, inverse_dy;
  V half_length;
};

// The integral of x dy along the edge whose midpoint is (x, y), once every point of the edge has
// been clamped into `box`, which is taken to be upright and at the origin.
template <class V>
PYOPS_INLINE V clamped_edge_integral(V x, V y, const EdgePair<V>& edge, const RotatedBox<V>& box) {
  // Each is a distance along the edge. y changes only from `first` to `last`. There x is at the
  // box's left side until `enter`, and at its right side from `leave` on.
  const V end = edge.half_length;
  const V first = clamped((-box.half_height - y) * edge.inverse_dy, -end, end);
  const V last = clamped((box.half_height - y) * edge.inverse_dy, -end, end);
  const V enter = clamped((-box.half_width - x) * edge.inverse_dx, first, last);
  const V leave = clamped((box.half_width - x) * edge.inverse_dx, first, last);
  const V mean_inside = x + edge.dx * (enter + leave) / 2;
  return edge.dy *
         (box.half_width * ((last - leave) - (enter - first)) + mean_inside * (leave - enter));
}

// Clamping b's outline into a gives a closed curve that encloses their intersection and nothing
// else. By Green's theorem its area is the integral of x dy round it.
template <class V>
PYOPS_INLINE V exact_iou(const RotatedBox<V>& a, const RotatedBox<V>& b) {
  using A = typename Math<V>::Scalar;
  constexpr A kEpsilon = std::numeric_limits<A>::epsilon();
  const V least_slope = splat<V>(kEpsilon * kEpsilon * kEpsilon);  // It keeps the inverses finite.

  // A box is its own mirror image, so b can be made to point into the first quadrant.
  const auto pose = Pose<V>::of(b, a);
  const V x = pose.x, y = pose.cosine * pose.sine < 0 ? -pose.y : pose.y;
  const V cosine = larger(absolute(pose.cosine), least_slope);
  const V sine = larger(absolute(pose.sine), least_slope);
  const V inverse_cosine = 1 / cosine, inverse_sine = 1 / sine;
  const V width_x = b.half_width * cosine, width_y = b.half_width * sine;
  const V height_x = b.half_height * sine, height_y = b.half_height * cosine;

  // The edges along b's height lean the other way, and are mirrored in x.
  const EdgePair<V> along_width{cosine, sine, inverse_cosine, inverse_sine, b.half_width};
  const EdgePair<V> along_height{sine, cosine, inverse_sine, inverse_cosine, b.half_height};
  const V integral = (clamped_edge_integral(x + height_x, y - height_y, along_width, a) -
                      clamped_edge_integral(x - height_x, y + height_y, along_width, a)) +
                     (clamped_edge_integral(width_x - x, y - width_y, along_height, a) -
                      clamped_edge_integral(-width_x - x, y + width_y, along_height, a));

  // For disjoint boxes the edges cancel only to within rounding. A separating axis makes that 0.
  const V depth_on_a = smaller(a.half_width + width_x + height_x - absolute(x),
                               a.half_height + width_y + height_y - absolute(y));
  const V depth_on_b = smaller(
      b.half_width + a.half_width * cosine + a.half_height * sine - absolute(x * cosine + y * sine),
      b.half_height + a.half_width * sine + a.half_height * cosine -
          absolute(y * cosine - x * sine));
  const V area_a = 4 * a.half_width * a.half_height, area_b = 4 * b.half_width * b.half_height;
  const V intersection = smaller(integral, smaller(area_a, area_b));
  const auto intersects = smaller(smaller(depth_on_a, depth_on_b), intersection) > 0;
  return intersects ? intersection / (area_a + (area_b - intersection)) : V{};
}

// ProbIoU (Llerena et al., 2021) is one minus the Hellinger distance between the Gaussians that
// have the boxes' means and covariances. The determinant of their summed covariances is written as
// a sum of positive terms, which loses no digits for thin boxes.
template <class V>
PYOPS_INLINE V prob_iou(const RotatedBox<V>& a, const RotatedBox<V>& b) {
  using A = typename Math<V>::Scalar;
  // Fourth powers of lengths follow, which in other units could overflow.
  const V unit = 1 / (a.half_width + a.half_height + b.half_width + b.half_height);
  const V width_a = a.half_width * unit, height_a = a.half_height * unit;
  const V width_b = b.half_width * unit, height_b = b.half_height * unit;
  const auto from_a = Pose<V>::of(b, a), from_b = Pose<V>::of(a, b);

  const V area_a = width_a * height_a, area_b = width_b * height_b;
  const V least_determinant = 4 * area_a * area_b;  // What it is for boxes of one shape.
  const V determinant = least_determinant + square(area_a - area_b) +
                        square(from_a.cosine * (width_a * height_b - height_a * width_b)) +
                        square(from_a.sine * (width_a * width_b - height_a * height_b));
  const V distance = square(from_a.x * unit * height_a) + square(from_a.y * unit * width_a) +
                     square(from_b.x * unit * height_b) + square(from_b.y * unit * width_b);
  const V bhattacharyya = Math<V>::exp(A(-0.75) * distance / determinant) *
                          square_root(least_determinant / determinant);
  return bhattacharyya > 0 ? 1 - square_root(larger(1 - bhattacharyya, V{})) : V{};
}

// One of the two kinds of IoU, in the type A.
template <class A>
class Metric {
 public:
  // Pairs that are not near have an IoU of at most `threshold`.
  Metric(Overlap overlap, double threshold) : overlap_(overlap), reach_(1) {
    if (threshold < 0) {
      reach_ = kInfinity<A>;
    } else if (overlap == Overlap::kProbIou) {
      // At a distance d along an axis on which the boxes extend e and f from their centres, the
      // Bhattacharyya coefficient is at most exp(-0.75 (d / (e + f))^2). Margins cover rounding.
      constexpr double kEpsilon = std::numeric_limits<A>::epsilon();
      const double coefficient = 1 - square(1 - std::min(threshold, 1.0));
      const double least = std::max(coefficient - 16 * kEpsilon, kEpsilon / 8);
      reach_ = A(1.01 * std::sqrt(-std::log(least) / 0.75));
    }
  }

  PYOPS_INLINE RotatedBox<A> read(const View& boxes, int64_t row) const {
    const A x = boxes.read<A>(row, 0), y = boxes.read<A>(row, 1), angle = boxes.read<A>(row, 4);
    A width = boxes.read<A>(row, 2), height = boxes.read<A>(row, 3);
    if (!(is_finite(x) && is_finite(y) && is_finite(angle) && is_finite(2 * width * height))) {
      return {kNaN<A>, kNaN<A>, kNaN<A>, kNaN<A>, kNaN<A>, kNaN<A>, kNaN<A>, kNaN<A>};
    }
    // A negative side leaves no area. A Gaussian's variance does not depend on the side's sign.
    if (overlap_ == Overlap::kExact && std::min(width, height) <= 0) width = height = 0;
    const A half_width = std::fabs(width) / 2, half_height = std::fabs(height) / 2;
    const A cosine = std::cos(angle), sine = std::sin(angle);
    const A extent_x = half_width * std::fabs(cosine) + half_height * std::fabs(sine);
    const A extent_y = half_width * std::fabs(sine) + half_height * std::fabs(cosine);
    const A reach_x = is_finite(reach_) ? reach_ * extent_x : reach_;
    const A reach_y = is_finite(reach_) ? reach_ * extent_y : reach_;
    return {x, y, reach_x, reach_y, half_width, half_height, cosine, sine};
  }

  // It means nothing for boxes that are not near.
  template <class V>
  PYOPS_INLINE V iou_when_near(const RotatedBox<V>& a, const RotatedBox<V>& b) const {
    return overlap_ == Overlap::kExact ? exact_iou(a, b) : prob_iou(a, b);
  }

 private:
  Overlap overlap_;
  A reach_;  // As a multiple of a box's extent along an axis.
};

}  // namespace pyops::rotated_iou
