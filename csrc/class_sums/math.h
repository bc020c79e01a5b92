// The arithmetic of the class sums and their gradient, for host and device. V is a scalar or a
// vector of pixels.
#pragma once

#include "class_sums/kernels.h"
#include "cross_entropy/math.h"

namespace pyops::class_sums {

using cross_entropy::divide_by_sum;
using cross_entropy::running_max;
using cross_entropy::softmax_exp;

// A Problem's options, in the type of the arithmetic.
template <class A>
struct Options {
  A ignore_index, largest_target;
  A rounder;  // Adding it to a target and taking it away again changes only a fractional index.
  A gamma, negative_share, share_per_target;
  bool has_indices, with_overlap, by_minimum, squared, with_loss, focal_from_loss;

  PYOPS_INLINE explicit Options(const Problem& problem)
      : ignore_index(A(problem.ignore_index)),
        largest_target(problem.has_indices ? A(problem.logits.classes() - 1) : A(1)),
        rounder(problem.has_indices ? 1 / std::numeric_limits<A>::epsilon() : A(0)),
        gamma(A(problem.gamma)),
        negative_share(A(problem.negative_share)),
        share_per_target(A(problem.positive_share - problem.negative_share)),
        has_indices(problem.has_indices),
        with_overlap(problem.overlap != Overlap::kNone),
        by_minimum(problem.overlap == Overlap::kMinimum),
        squared(problem.overlap == Overlap::kSquared),
        with_loss(problem.with_loss),
        focal_from_loss(problem.focal_from_loss) {}

  // A target's "label": itself, kIgnored, or NaN if it is out of range.
  template <class V>
  PYOPS_INLINE V label_of(V target) const {
    const auto is_valid =
        (target >= 0) & (target <= largest_target) & ((target + rounder) - rounder == target);
    return target == ignore_index ? splat<V>(A(kIgnored)) : is_valid ? target : splat<V>(kNaN<A>);
  }

  // The probability that a label gives to class c. A wrong label gives NaN.
  template <class V>
  PYOPS_INLINE V probability_of(int c, V label) const {
    if (!has_indices) return label;
    return label == A(c) ? splat<V>(A(1)) : label * A(0);
  }
};

// The error to report for the target at a flat index.
PYOPS_INLINE WrongValue wrong_target(const Problem& problem, int64_t index) {
  const int64_t* size = problem.target.size;
  const int64_t line = index / size[3], plane = line / size[2];
  const double value = problem.target.read<double>(plane / size[1], plane % size[1], line % size[2],
                                                   index % size[3]);
  return {WrongValue::kTarget, index, value, problem.has_indices ? problem.logits.classes() : 0};
}

template <class A>
PYOPS_INLINE A pos_weight_of(const Problem& problem, int c) {
  return problem.pos_weight.data ? *problem.pos_weight.at<A>(c) : A(1);
}

// What the gradient needs for one class of one image: the upstream gradients of three of its sums,
// and its pos_weight.
template <class A>
struct Upstream {
  A intersection, predicted, loss, pos_weight;

  static PYOPS_INLINE Upstream of(const Problem& problem, int64_t n, int c) {
    const View& sums = problem.sums;
    if (!sums.data) return {0, 0, 1, pos_weight_of<A>(problem, c)};
    return {*sums.at<A>(n, c, kIntersection), *sums.at<A>(n, c, kPredicted),
            *sums.at<A>(n, c, kLoss), pos_weight_of<A>(problem, c)};
  }
};

// One logit under a sigmoid, and its target.
template <class V>
class Sigmoid {
  using A = typename Math<V>::Scalar;

 public:
  PYOPS_INLINE Sigmoid(const Options<A>& options, int c, V logit, V label)
      : options_(options), logit_(logit), label_(label), t_(options.probability_of(c, label)) {
    // One division serves both 1 / (1 + e) and e / (2 + e).
    const V e = softmax_exp(negative_magnitude(logit)), plus_one = e + 1, plus_two = e + 2;
    const V reciprocal = divide_by_sum(splat<V>(A(1)), plus_one * plus_two);
    const V larger = plus_two * reciprocal, smaller = e * larger;
    p_ = logit > 0 ? larger : smaller, q_ = logit > 0 ? smaller : larger;
    ratio_ = e * plus_one * reciprocal;
  }

  PYOPS_INLINE void add_overlap(V (&sums)[kSums]) const {
    const V p = label_ == kIgnored ? V{} : p_, t = label_ == kIgnored ? V{} : t_;
    sums[kIntersection] += options_.by_minimum ? (t < p ? t : p) : p * t;
    sums[kPredicted] += options_.squared ? p * p : p;
    sums[kTarget] += options_.squared ? t * t : t;
  }

  // Returns the weighted loss that it adds.
  PYOPS_INLINE V add_loss(A pos_weight, V pixel_weight, V (&sums)[kSums]) const {
    const V weight = label_ == kIgnored ? V{} : pixel_weight;
    const V loss = weight == 0 ? V{} : weight * loss_and_slope(pos_weight).loss;
    sums[kLoss] += loss, sums[kWeight] += weight;
    return loss;
  }

  // `weight` is the pixel's weight, times the upstream gradient of a loss that is not summed.
  PYOPS_INLINE V gradient(const Upstream<A>& upstream, V weight) const {
    V result{};
    if (options_.with_loss) {
      result =
          weight == 0 ? V{} : weight * upstream.loss * loss_and_slope(upstream.pos_weight).slope;
    }
    if (options_.with_overlap) {
      V of_intersection = t_;
      if (options_.by_minimum) {
        of_intersection = p_ < t_ ? splat<V>(A(1)) : p_ > t_ ? V{} : splat<V>(A(0.5));
      }
      const V of_predicted = options_.squared ? p_ + p_ : splat<V>(A(1));
      const V by_probability = Math<V>::multiply_add(
          splat<V>(upstream.intersection), of_intersection, upstream.predicted * of_predicted);
      result = Math<V>::multiply_add(by_probability, p_ * q_, result);
    }
    return label_ == kIgnored ? V{} : result;
  }

 private:
  struct Loss {
    V loss, slope;  // The slope is the derivative by the logit.
  };

  static PYOPS_INLINE V negative_magnitude(V x) {
    if constexpr (std::is_floating_point_v<V>) {
      return -std::fabs(x);
    } else {
      using Bits = decltype(x < x);
      return V(Bits(x) | Bits(-V{}));  // Sets the sign bit.
    }
  }

  // log(1 + e) = 2 atanh(e / (2 + e)), by its series. It keeps all digits of a small loss.
  PYOPS_INLINE V log_one_plus_e() const {
    constexpr int kTerms = sizeof(A) == 4 ? 7 : 16;
    const V square = ratio_ * ratio_;
    V sum = splat<V>(A(2.0 / (2 * kTerms - 1)));
    PYOPS_UNROLL
    for (int k = kTerms - 2; k >= 0; --k) {
      sum = Math<V>::multiply_add(sum, square, splat<V>(A(2.0 / (2 * k + 1))));
    }
    return sum * ratio_;
  }

  PYOPS_INLINE Loss loss_and_slope(A pos_weight) const {
    const auto fma = [](V a, V b, V c) { return Math<V>::multiply_add(a, b, c); };
    const V positive = pos_weight * t_, negative = 1 - t_;
    const V wrong_side = logit_ > 0 ? negative : -positive;
    V loss = fma(positive + negative, log_one_plus_e(), wrong_side * logit_);
    V slope = fma(negative, p_, -(positive * q_));
    if (options_.gamma != 0) {
      V miss = fma(t_, q_, negative * p_), miss_slope = (negative - t_) * (p_ * q_);
      if (options_.focal_from_loss) {
        const V hit = softmax_exp(-loss);
        miss = 1 - hit, miss_slope = hit * slope;
      }
      const auto focal = cross_entropy::power(miss, options_.gamma);
      slope = fma(focal.value, slope, focal.slope * miss_slope * loss);
      loss *= focal.value;
    }
    const V share = fma(splat<V>(options_.share_per_target), t_, splat<V>(options_.negative_share));
    return {share * loss, share * slope};
  }

  const Options<A>& options_;
  V logit_, label_, t_;
  V p_, q_;  // The sigmoid, and 1 less it.
  V ratio_;  // e / (2 + e), where e is exp(-|logit|).
};

// One pixel under a softmax, after a pass over its classes. Below, e is exp(logit - largest).
template <class V>
struct Softmax {
  using A = typename Math<V>::Scalar;

  V label, largest, sum, target_logit;
  V upstream_sum;  // Backward only: the sum of Upstream::predicted * e, or with squares * e * e.

  // What makes a probability of e: 0 if the pixel is ignored, and NaN if its label is wrong.
  PYOPS_INLINE V scale() const {
    return label == kIgnored ? V{} : divide_by_sum(label * A(0) + 1, sum);
  }

  PYOPS_INLINE V loss(const Options<A>& options) const {
    if (!options.with_loss) return V{};
    const V loss = Math<V>::log(sum) + (largest - target_logit);
    if (options.gamma == 0) return loss;
    return loss * cross_entropy::focal_factors(largest, sum, target_logit, options.gamma).of_loss;
  }
};

// Adds a pixel to the sums of class c. `p` must be 0 if it is ignored. kWeight equals kTarget, and
// is left to the caller.
template <class V, class A = typename Math<V>::Scalar>
PYOPS_INLINE void add_softmax(const Options<A>& options, int c, V label, V p, V loss,
                              V (&sums)[kSums]) {
  sums[kPredicted] =
      Math<V>::multiply_add(p, options.squared ? p : splat<V>(A(1)), sums[kPredicted]);
  const auto is_target = label == A(c);
  sums[kIntersection] = is_target ? sums[kIntersection] + p : sums[kIntersection];
  sums[kTarget] = is_target ? sums[kTarget] + 1 : sums[kTarget];
  sums[kLoss] = is_target ? sums[kLoss] + loss : sums[kLoss];
}

// The coefficients of a pixel's gradient under a softmax. For class c it is p * (offset + the
// derivative of kPredicted's term), and for the label's class target_term more.
template <class V>
struct SoftmaxGradient {
  using A = typename Math<V>::Scalar;

  V label, offset, target_term;

  // `of_intersection` and `of_loss` are the upstream gradients for the label's class.
  static PYOPS_INLINE SoftmaxGradient of(const Options<A>& options, const Softmax<V>& softmax,
                                         V of_intersection, V of_loss) {
    const V scale = softmax.scale();
    const V target_p = softmax_exp(softmax.target_logit - softmax.largest) * scale;
    if (!options.with_loss) {
      of_loss = V{};
    } else if (options.gamma != 0) {
      of_loss *= cross_entropy::focal_factors(softmax.largest, softmax.sum, softmax.target_logit,
                                              options.gamma)
                     .of_gradient;
    }
    const V target_term = target_p * of_intersection - of_loss;
    const V mean = softmax.upstream_sum * (options.squared ? 2 * scale * scale : scale);
    return {softmax.label, -(mean + target_term), target_term};
  }

  // `of_predicted` is the upstream gradient for class c. The pixel must not be ignored.
  PYOPS_INLINE V at(const Options<A>& options, int c, V p, A of_predicted) const {
    const V factor = Math<V>::multiply_add(splat<V>(of_predicted),
                                           options.squared ? p + p : splat<V>(A(1)), offset);
    return Math<V>::multiply_add(p, factor, label == A(c) ? target_term : V{});
  }
};

}  // namespace pyops::class_sums
