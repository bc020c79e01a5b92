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
  bool keeps_probabilities;  // Whether every target from 0 to 1 is its own label.

  PYOPS_INLINE explicit Options(const Problem& problem)
      : ignore_index(A(problem.ignore_index)),
        largest_target(problem.has_indices ? A(problem.logits.classes() - 1) : A(1)),
        rounder(problem.has_indices ? 1 / std::numeric_limits<A>::epsilon() : A(0)),
        gamma(A(problem.gamma)),
        negative_share(A(problem.negative_share)),
        share_per_target(A(problem.positive_share - problem.negative_share)),
        has_indices(problem.has_indices),
        with_overlap(problem.overlap != Overlap::kNone),
        by_minimum(problem.overlap == Overlap::kMinimum && may_be_soft(problem)),
        squared(problem.overlap == Overlap::kSquared),
        with_loss(problem.with_loss),
        focal_from_loss(problem.focal_from_loss && may_be_soft(problem)),
        keeps_probabilities(!has_indices && !(ignore_index >= 0 && ignore_index <= 1)) {}

  static PYOPS_INLINE bool may_be_soft(const Problem& problem) {
    return !problem.has_indices && problem.target.dtype < DType::Bool;
  }

  // A target's "label": itself, kIgnored, or NaN if it is out of range.
  template <class V>
  PYOPS_INLINE V label_of(V target) const {
    const auto is_valid =
        (target >= 0) & (target <= largest_target) & ((target + rounder) - rounder == target);
    const V checked = is_valid ? target : splat<V>(kNaN<A>);
    return target == ignore_index ? splat<V>(A(kIgnored)) : checked;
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
  return problem.pos_weight.data ? problem.pos_weight.at<A>()[c * int(problem.pos_weight.stride[0])]
                                 : A(1);
}

// The upstream gradients of one class's sums.
template <class A>
PYOPS_INLINE const A* upstream_sums(const Problem& problem, int64_t n, int c) {
  return problem.sums.at<A>(n) + c * int(problem.sums.stride[1]);
}

// What the gradient needs for one class of one image: the upstream gradients of three of its sums,
// and its pos_weight.
template <class A>
struct Upstream {
  A intersection, predicted, loss, pos_weight;

  static PYOPS_INLINE Upstream of(const Problem& problem, int64_t n, int c) {
    if (!problem.sums.data) return {0, 0, 1, pos_weight_of<A>(problem, c)};
    const A* const sums = upstream_sums<A>(problem, n, c);
    return {sums[kIntersection], sums[kPredicted], sums[kLoss], pos_weight_of<A>(problem, c)};
  }
};

// N logits of one class under a sigmoid, and their targets. Each option is tested once for all N,
// because on a GPU such a test costs as much as a step of the arithmetic.
template <class V, int N = 1>
class Sigmoids {
  using A = typename Math<V>::Scalar;
  using Values = V[N];

 public:
  PYOPS_INLINE Sigmoids(const Options<A>& options, int c, const Values& logits,
                        const Values& labels)
      : options_(options) {
    each([&](int i) {
      logit_[i] = logits[i], t_[i] = label_[i] = labels[i];
      // One division serves both 1 / (1 + e) and e / (2 + e).
      const V e = softmax_exp(negative_magnitude(logits[i])), plus_one = e + 1, plus_two = e + 2;
      const V reciprocal = divide_by_sum(splat<V>(A(1)), plus_one * plus_two);
      const V larger = plus_two * reciprocal, smaller = e * larger;
      p_[i] = logits[i] > 0 ? larger : smaller, q_[i] = logits[i] > 0 ? smaller : larger;
      ratio_[i] = e * plus_one * reciprocal;
    });
    if (!options.has_indices) return;
    // A wrong label stays NaN.
    each([&](int i) { t_[i] = labels[i] == A(c) ? splat<V>(A(1)) : labels[i] * A(0); });
  }

  PYOPS_INLINE void add_overlap(V (&sums)[kSums]) const {
    const auto add = [&](bool by_minimum, bool squared) {
      each([&](int i) {
        const V p = unless_ignored(i, p_[i]), t = unless_ignored(i, t_[i]);
        const V intersection = sums[kIntersection];
        sums[kIntersection] = by_minimum ? intersection + (t < p ? t : p) : fma(p, t, intersection);
        sums[kPredicted] += squared ? p * p : p;
        sums[kTarget] += squared ? t * t : t;
      });
    };
    if (!options_.by_minimum && !options_.squared) return add(false, false);
    add(options_.by_minimum, options_.squared);
  }

  // `losses` gets the weighted losses that it adds.
  PYOPS_INLINE void add_loss(A pos_weight, const Values& pixel_weights, V (&sums)[kSums],
                             Values& losses) const {
    Values slopes;
    losses_and_slopes(pos_weight, losses, slopes);
    each([&](int i) {
      const V weight = unless_ignored(i, pixel_weights[i]);
      losses[i] = weight == 0 ? V{} : weight * losses[i];
      sums[kLoss] += losses[i], sums[kWeight] += weight;
    });
  }

  // `weights` are the pixels' weights, times the upstream gradient of a loss that is not summed.
  PYOPS_INLINE void differentiate(const Upstream<A>& upstream, const Values& weights,
                                  Values& gradients) const {
    each([&](int i) { gradients[i] = V{}; });
    if (options_.with_loss) {
      Values losses, slopes;
      losses_and_slopes(upstream.pos_weight, losses, slopes);
      each([&](int i) {
        gradients[i] = weights[i] == 0 ? V{} : weights[i] * upstream.loss * slopes[i];
      });
    }
    const auto add_overlap = [&](bool by_minimum, bool squared) {
      each([&](int i) {
        const V p = p_[i], t = t_[i], one = splat<V>(A(1));
        const V of_minimum = p < t ? one : p > t ? V{} : splat<V>(A(0.5));
        const V by_probability = fma(splat<V>(upstream.intersection), by_minimum ? of_minimum : t,
                                     upstream.predicted * (squared ? p + p : one));
        gradients[i] = fma(by_probability, p * q_[i], gradients[i]);
      });
    };
    if (options_.by_minimum || options_.squared) {
      add_overlap(options_.by_minimum, options_.squared);
    } else if (options_.with_overlap) {
      add_overlap(false, false);
    }
    each([&](int i) { gradients[i] = unless_ignored(i, gradients[i]); });
  }

 private:
  template <class F>
  static PYOPS_INLINE void each(F f) {
    PYOPS_UNROLL
    for (int i = 0; i < N; ++i) f(i);
  }

  static PYOPS_INLINE V fma(V a, V b, V c) { return Math<V>::multiply_add(a, b, c); }

  static PYOPS_INLINE V negative_magnitude(V x) {
    if constexpr (std::is_floating_point_v<V>) {
      return -std::fabs(x);
    } else {
      using Bits = decltype(x < x);
      return V(Bits(x) | Bits(-V{}));  // Sets the sign bit.
    }
  }

  PYOPS_INLINE V unless_ignored(int i, V value) const {
    return label_[i] == kIgnored ? V{} : value;
  }

  // log(1 + e) = 2 atanh(e / (2 + e)), by its series. It keeps all digits of a small loss.
  PYOPS_INLINE V log_one_plus_e(int i) const {
    constexpr int kTerms = sizeof(A) == 4 ? 6 : 16;
    const V square = ratio_[i] * ratio_[i];
    V sum = splat<V>(A(2.0 / (2 * kTerms - 1)));
    PYOPS_UNROLL
    for (int k = kTerms - 2; k >= 0; --k) sum = fma(sum, square, splat<V>(A(2.0 / (2 * k + 1))));
    return sum * ratio_[i];
  }

  // The slopes are the derivatives by the logits.
  PYOPS_INLINE void losses_and_slopes(A pos_weight, Values& losses, Values& slopes) const {
    each([&](int i) {
      const V positive = pos_weight * t_[i], negative = 1 - t_[i];
      const V wrong_side = logit_[i] > 0 ? negative : -positive;
      losses[i] = fma(positive + negative, log_one_plus_e(i), wrong_side * logit_[i]);
      slopes[i] = fma(negative, p_[i], -(positive * q_[i]));
    });
    const auto focus = [&](A gamma, bool from_loss) {
      each([&](int i) {
        const V negative = 1 - t_[i];
        V miss = fma(t_[i], q_[i], negative * p_[i]);
        V miss_slope = (negative - t_[i]) * (p_[i] * q_[i]);
        if (from_loss) {
          const V hit = softmax_exp(-losses[i]);
          miss = 1 - hit, miss_slope = hit * slopes[i];
        }
        const auto focal = cross_entropy::power(miss, gamma);
        slopes[i] = fma(focal.value, slopes[i], focal.slope * miss_slope * losses[i]);
        losses[i] *= focal.value;
      });
    };
    if (options_.gamma == 2 && !options_.focal_from_loss) {
      focus(2, false);
    } else if (options_.gamma != 0) {
      focus(options_.gamma, options_.focal_from_loss);
    }
    if (options_.share_per_target == 0 && options_.negative_share == 1) return;
    each([&](int i) {
      const V share =
          fma(splat<V>(options_.share_per_target), t_[i], splat<V>(options_.negative_share));
      losses[i] *= share, slopes[i] *= share;
    });
  }

  const Options<A>& options_;
  Values logit_, label_, t_;
  Values p_, q_;  // The sigmoid, and 1 less it.
  Values ratio_;  // e / (2 + e), where e is exp(-|logit|).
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
