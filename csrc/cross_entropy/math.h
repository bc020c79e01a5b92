// The arithmetic of cross-entropy, for host and device, forward and backward. V is a scalar or a
// vector of pixels.
//
// With class weights w, smoothing e, C classes and target t, a pixel's loss is
//   pixel_weight * ((1 - e) * w[t] * -log p[t]  +  e / C * sum over c of w[c] * -log p[c]).
#pragma once

#include "cross_entropy/kernels.h"

namespace pyops::cross_entropy {

// exp(x) for x <= 0, or NaN. A GPU's one instruction flushes subnormal results to zero. They are
// too small to matter in a softmax, and keeping them would take three more instructions.
template <class V>
PYOPS_INLINE V softmax_exp(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    constexpr float kLog2e = 1.4426950408889634f;
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2e));
    return power;
  }
#endif
  return Math<V>::exp(x);
}

// For a softmax's sum, which is at least 1. A GPU's exact division takes ten instructions, and many
// more where the dividend is 0, as an ignored pixel's is. This is within two units in the last
// place.
template <class V>
PYOPS_INLINE V divide_by_sum(V dividend, V sum) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(sum));
    return dividend * reciprocal;
  }
#endif
  return dividend / sum;
}

// Passes over an `x` that is NaN. `largest` never is.
template <class V>
PYOPS_INLINE V running_max(V largest, V x) {
#ifdef __CUDA_ARCH__
  return std::fmax(largest, x);
#else
  return largest < x ? x : largest;
#endif
}

// The options, in the type of the arithmetic.
template <class A>
struct Weighting {
  const A* weights;
  A kept, spread;  // 1 - e, and e / C.

  PYOPS_INLINE explicit Weighting(const Problem& problem)
      : weights(static_cast<const A*>(problem.weight)),
        kept(A(1 - problem.smoothing)),
        spread(A(problem.smoothing / problem.logits.classes())) {}

  PYOPS_INLINE A of(int c) const { return weights ? weights[c] : A(1); }
};

template <class V>
struct Target {
  V label;  // A class, kIgnored or kWrong.
  V class_weight, pixel_weight;

  PYOPS_INLINE auto counts() const { return (label >= 0) & (pixel_weight != 0); }

  // `value` where the pixel counts. Elsewhere 0, whatever the logits, or NaN for a wrong label.
  PYOPS_INLINE V where_counted(V value) const {
    using A = typename Math<V>::Scalar;
    return counts() ? value : label == kWrong ? splat<V>(kNaN<A>) : V{};
  }

  // The pixel's share of the mean's denominator.
  PYOPS_INLINE V share() const { return counts() ? class_weight * pixel_weight : V{}; }
};

// A softmax that takes the classes a group at a time, rescaling its sums as the maximum rises.
template <class V>
struct Softmax {
  using A = typename Math<V>::Scalar;

  V largest, sum;
  V picked;     // The target's logit.
  V shortfall;  // For smoothing: the sum of w[c] * (largest - logit), and of w[c].
  A weights;

  PYOPS_INLINE void start() {
    largest = splat<V>(std::numeric_limits<A>::lowest());  // Finite, so that -inf adds 0, not NaN.
    sum = picked = shortfall = V{};
    weights = 0;
  }

  // `options` is a Weighting, or has its `spread` and `of`.
  template <class Count, class Logit, class Options>
  PYOPS_INLINE void add(int first, Count count, Logit logit, V label, const Options& options) {
    V x[kGroup] = {}, top = largest, own = picked;
    const V offset = label - A(first);
    PYOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (j >= count) continue;
      x[j] = logit(j);
      top = running_max(top, x[j]);
      own = offset == A(j) ? x[j] : own;
    }
    V total = first == 0 ? V{} : sum * softmax_exp(largest - top);
    PYOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (j < count) total += softmax_exp(x[j] - top);
    }
    if (options.spread != 0) {
      V gap = first == 0 ? V{} : shortfall + weights * (top - largest);
      A seen = weights;
      PYOPS_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        if (j >= count) continue;
        const A weight = options.of(first + j);
        gap = Math<V>::multiply_add(splat<V>(weight), top - x[j], gap);
        seen += weight;
      }
      shortfall = gap, weights = seen;
    }
    largest = top, sum = total, picked = own;
  }

  PYOPS_INLINE V loss(const Target<V>& target, const Weighting<A>& options) const {
    const V log_sum = Math<V>::log(sum);
    V value = options.kept * target.class_weight * (log_sum + (largest - picked));
    if (options.spread != 0) value += options.spread * (weights * log_sum + shortfall);
    return target.where_counted(target.pixel_weight * value);
  }
};

// Sums over pixels. They are made in a fixed order.
struct Partial {
  double loss, share;
};

// Writes the totals, and the loss if it is reduced.
template <class A>
PYOPS_INLINE void finish(const Problem& problem, Partial sums, double class_weights) {
  const double denominator = problem.reduction == Reduction::kMean ? sums.share
                             : problem.reduction == Reduction::kMeanAll
                                 ? double(problem.logits.pixels())
                                 : 1;
  *problem.totals = {denominator, class_weights};
  if (problem.reduction == Reduction::kNone) return;
  // A mean over nothing is 0, unless a wrong label has made the sum NaN.
  *static_cast<A*>(problem.loss) = A(denominator == 0 ? sums.loss * 0 : sums.loss / denominator);
}

// What every pixel's gradient takes from the totals.
template <class A>
struct Scaling {
  A factor, class_weights;

  PYOPS_INLINE explicit Scaling(const Totals& totals)
      : factor(totals.denominator == 0 ? A(0) : A(1 / totals.denominator)),
        class_weights(A(totals.class_weights)) {}
};

// A pixel's gradient, from which each class's follows alone.
template <class V>
struct Gradient {
  using A = typename Math<V>::Scalar;

  V label;  // kIgnored if the pixel does not count.
  V largest, of_exp, of_target, of_weight;

  static PYOPS_INLINE Gradient of(const Target<V>& target, V upstream, V largest, V sum,
                                  const Weighting<A>& options, const Scaling<A>& scaling) {
    const V scale = target.where_counted(upstream * scaling.factor * target.pixel_weight);
    const V of_target = scale * (options.kept * target.class_weight);
    const V of_weight = scale * options.spread;
    const auto matters = target.counts() | (target.label == kWrong);
    return {matters ? target.label : splat<V>(A(kIgnored)), largest,
            divide_by_sum(of_target + of_weight * scaling.class_weights, sum), of_target,
            of_weight};
  }

  PYOPS_INLINE V at(int c, V logit, const Weighting<A>& options) const {
    return at(splat<V>(A(c)), [&] { return splat<V>(options.of(c)); }, logit, options);
  }

  // For a class in each lane. weight() gives their weights.
  template <class Weight>
  PYOPS_INLINE V at(V c, Weight weight, V logit, const Weighting<A>& options) const {
    return from_exponential(c, weight, softmax_exp(logit - largest), options);
  }

  // The same, given exp(logit - largest).
  template <class Weight>
  PYOPS_INLINE V from_exponential(V c, Weight weight, V exponential,
                                  const Weighting<A>& options) const {
    const V value = combine(label == c, options.spread != 0, weight, exponential);
    return label == kIgnored ? V{} : value;
  }

  // `at`, where the pixel is known not to be ignored.
  template <class Mask, class Weight>
  PYOPS_INLINE V if_counted(Mask is_target, bool smoothed, Weight weight, V logit) const {
    return combine(is_target, smoothed, weight, softmax_exp(logit - largest));
  }

 private:
  template <class Mask, class Weight>
  PYOPS_INLINE V combine(Mask is_target, bool smoothed, Weight weight, V exponential) const {
    V pull = is_target ? of_target : V{};
    if (smoothed) pull = Math<V>::multiply_add(weight(), of_weight, pull);
    return Math<V>::multiply_add(of_exp, exponential, -pull);
  }
};

}  // namespace pyops::cross_entropy
