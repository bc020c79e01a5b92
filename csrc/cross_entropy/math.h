// The arithmetic of cross-entropy, for host and device, forward and backward. V is a scalar or a
// vector of pixels.
//
// With class weights w, smoothing e, C classes and target t, a pixel's loss is
//   pixel_weight * ((1 - e) * w[t] * -log p[t]  +  e / C * sum over c of w[c] * -log p[c]).
// A focal loss has no smoothing, and the further factor (1 - p[t])^gamma.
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

// Divides by a softmax's sum, which is at least 1. On a GPU it multiplies by an approximate
// reciprocal, within two units in the last place. Exact division takes ten instructions, and many
// more for a dividend of 0, which every ignored pixel has.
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

// The larger of the two, or `largest` if `x` is NaN. `largest` must not be NaN.
template <class V>
PYOPS_INLINE V running_max(V largest, V x) {
#ifdef __CUDA_ARCH__
  return std::fmax(largest, x);
#else
  return largest < x ? x : largest;
#endif
}

#ifdef __CUDACC__
// Out of line for the same reason as `exp_out_of_line`.
__device__ __noinline__ inline double pow_out_of_line(double x, double y) { return std::pow(x, y); }
#endif

template <class V>
struct Power {
  V value, slope;
};

// base^gamma and its derivative, for a base from 0 to 1 and gamma > 0. At 0 both are 0.
template <class V, class A>
PYOPS_INLINE Power<V> power(V base, A gamma) {
  if (gamma == 2) return {base * base, base + base};
  const V inverse = divide_by_sum(splat<V>(A(1)), base);
#ifdef __CUDA_ARCH__
  V value;
  if constexpr (std::is_same_v<V, float>) {
    value = __powf(base, gamma);
  } else {
    value = pow_out_of_line(base, gamma);
  }
#else
  // Rounding can leave the base just above 1.
  const V value = Math<V>::exp(-gamma * Math<V>::log(inverse < 1 ? splat<V>(A(1)) : inverse));
#endif
  const auto is_zero = base < std::numeric_limits<A>::min();
  return {is_zero ? V{} : value, is_zero ? V{} : gamma * value * inverse};
}

// What turns a pixel's cross-entropy, and its gradient, into those of the focal loss.
template <class V>
struct FocalFactors {
  V of_loss, of_gradient;
};

template <class V, class A>
PYOPS_INLINE FocalFactors<V> focal_factors(V largest, V sum, V target_logit, A gamma) {
  const V p = divide_by_sum(softmax_exp(target_logit - largest), sum);
  const V loss = Math<V>::log(sum) + (largest - target_logit);
  const Power<V> factor = power(1 - p, gamma);
  return {factor.value, p == 0 ? factor.value : factor.value + factor.slope * p * loss};
}

// The class weights and label smoothing, converted to the type of the arithmetic.
template <class A>
struct Weighting {
  const A* weights;
  A confidence;           // 1 - e.
  A smoothing_per_class;  // e / C.
  A gamma;

  PYOPS_INLINE explicit Weighting(const Problem& problem)
      : weights(static_cast<const A*>(problem.weight)),
        confidence(A(1 - problem.smoothing)),
        smoothing_per_class(A(problem.smoothing / problem.logits.classes())),
        gamma(A(problem.gamma)) {}

  PYOPS_INLINE A of(int c) const { return weights ? weights[c] : A(1); }
};

// A pixel's label and weights.
template <class V>
struct Target {
  V label;  // A class, kIgnored or kWrong.
  V class_weight, pixel_weight;

  PYOPS_INLINE auto is_counted() const { return (label >= 0) & (pixel_weight != 0); }

  // `value` where the pixel counts. Elsewhere 0, whatever the logits, or NaN for a wrong label.
  PYOPS_INLINE V where_counted(V value) const {
    using A = typename Math<V>::Scalar;
    return is_counted() ? value : label == kWrong ? splat<V>(kNaN<A>) : V{};
  }

  // What the pixel adds to the denominator of a weighted mean.
  PYOPS_INLINE V mean_weight() const { return is_counted() ? class_weight * pixel_weight : V{}; }
};

// An online softmax: it takes the classes a group at a time, and rescales its sums whenever the
// running maximum rises.
template <class V>
struct Softmax {
  using A = typename Math<V>::Scalar;

  V largest;  // The running maximum of the logits.
  V sum;      // The sum of exp(logit - largest).
  V target_logit;
  V smoothing_sum;  // With smoothing only: the sum of w[c] * (largest - logit).
  A weight_sum;     // With smoothing only: the sum of w[c].

  PYOPS_INLINE void start() {
    largest = splat<V>(std::numeric_limits<A>::lowest());  // Finite, so that -inf adds 0, not NaN.
    sum = target_logit = smoothing_sum = V{};
    weight_sum = 0;
  }

  // Adds `count` classes from `first` on, where logit(j) is that of class first + j. `weighting` is
  // a Weighting, or anything with its `smoothing_per_class` and `of`.
  template <class Count, class Logit, class AnyWeighting>
  PYOPS_INLINE void add(int first, Count count, Logit logit, V label,
                        const AnyWeighting& weighting) {
    V logits[kGroup] = {}, new_max = largest, new_target_logit = target_logit;
    const V label_in_group = label - A(first);
    PYOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (j >= count) continue;
      logits[j] = logit(j);
      new_max = running_max(new_max, logits[j]);
      new_target_logit = label_in_group == A(j) ? logits[j] : new_target_logit;
    }
    V new_sum = first == 0 ? V{} : sum * softmax_exp(largest - new_max);
    PYOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (j < count) new_sum += softmax_exp(logits[j] - new_max);
    }
    if (weighting.smoothing_per_class != 0) {
      V new_smoothing_sum = first == 0 ? V{} : smoothing_sum + weight_sum * (new_max - largest);
      A new_weight_sum = weight_sum;
      PYOPS_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        if (j >= count) continue;
        const A weight = weighting.of(first + j);
        new_smoothing_sum =
            Math<V>::multiply_add(splat<V>(weight), new_max - logits[j], new_smoothing_sum);
        new_weight_sum += weight;
      }
      smoothing_sum = new_smoothing_sum, weight_sum = new_weight_sum;
    }
    largest = new_max, sum = new_sum, target_logit = new_target_logit;
  }

  // The pixel weights under which the plain loss, and its gradient, are the focal ones.
  PYOPS_INLINE FocalFactors<V> focal_weights(V pixel_weight, A gamma) const {
    const FocalFactors<V> factors = focal_factors(largest, sum, target_logit, gamma);
    return {pixel_weight == 0 ? V{} : pixel_weight * factors.of_loss,
            pixel_weight == 0 ? V{} : pixel_weight * factors.of_gradient};
  }

  PYOPS_INLINE V loss(const Target<V>& target, const Weighting<A>& weighting) const {
    const V log_sum = Math<V>::log(sum);
    V value = weighting.confidence * target.class_weight * (log_sum + (largest - target_logit));
    if (weighting.smoothing_per_class != 0)
      value += weighting.smoothing_per_class * (weight_sum * log_sum + smoothing_sum);
    return target.where_counted(target.pixel_weight * value);
  }
};

// The numerator and denominator of the mean, summed over some pixels in a fixed order.
struct Partial {
  double loss, denominator;
};

// Writes the totals, and the loss if it is reduced.
template <class A>
PYOPS_INLINE void finish(const Problem& problem, Partial sums, double class_weights) {
  double denominator = 1;
  if (problem.reduction == Reduction::kMean) {
    denominator = sums.denominator;
  } else if (problem.reduction == Reduction::kMeanAll) {
    denominator = double(problem.logits.pixels());
  }
  *problem.totals = {denominator, class_weights};
  if (problem.reduction == Reduction::kNone) return;
  // A mean over nothing is 0, unless a wrong label has made the sum NaN.
  *static_cast<A*>(problem.loss) = A(denominator == 0 ? sums.loss * 0 : sums.loss / denominator);
}

// The values from forward's totals that all pixels' gradients share: 1 / denominator, and the sum
// of the class weights.
template <class A>
struct Scaling {
  A factor, class_weights;

  PYOPS_INLINE explicit Scaling(const Totals& totals)
      : factor(totals.denominator == 0 ? A(0) : A(1 / totals.denominator)),
        class_weights(A(totals.class_weights)) {}
};

// The coefficients of one pixel's gradient. For class c it is softmax_scale * exp(logit - largest)
// - smoothing_scale * w[c], less target_scale if c is the target.
template <class V>
struct Gradient {
  using A = typename Math<V>::Scalar;

  V label;  // kIgnored if the pixel does not count.
  V largest, softmax_scale, target_scale, smoothing_scale;

  static PYOPS_INLINE Gradient of(const Target<V>& target, V upstream, V largest, V sum,
                                  const Weighting<A>& weighting, const Scaling<A>& scaling) {
    const V scale = target.where_counted(upstream * scaling.factor * target.pixel_weight);
    const V target_scale = scale * (weighting.confidence * target.class_weight);
    const V smoothing_scale = scale * weighting.smoothing_per_class;
    const auto has_gradient = target.is_counted() | (target.label == kWrong);
    return {has_gradient ? target.label : splat<V>(A(kIgnored)), largest,
            divide_by_sum(target_scale + smoothing_scale * scaling.class_weights, sum),
            target_scale, smoothing_scale};
  }

  // The gradient for class c.
  PYOPS_INLINE V at(int c, V logit, const Weighting<A>& weighting) const {
    return at(splat<V>(A(c)), [&] { return splat<V>(weighting.of(c)); }, logit, weighting);
  }

  // The same, with a different class in each lane. weight() returns their class weights.
  template <class Weight>
  PYOPS_INLINE V at(V c, Weight weight, V logit, const Weighting<A>& weighting) const {
    return from_exponential(c, weight, softmax_exp(logit - largest), weighting);
  }

  // The same, given exp(logit - largest).
  template <class Weight>
  PYOPS_INLINE V from_exponential(V c, Weight weight, V exponential,
                                  const Weighting<A>& weighting) const {
    const V value = combine(label == c, weighting.smoothing_per_class != 0, weight, exponential);
    return label == kIgnored ? V{} : value;
  }

  // `at`, where the pixel is known not to be ignored.
  template <class Mask, class Weight>
  PYOPS_INLINE V at_counted_pixel(Mask is_target, bool smoothed, Weight weight, V logit) const {
    return combine(is_target, smoothed, weight, softmax_exp(logit - largest));
  }

 private:
  template <class Mask, class Weight>
  PYOPS_INLINE V combine(Mask is_target, bool smoothed, Weight weight, V exponential) const {
    V target_term = is_target ? target_scale : V{};
    if (smoothed) target_term = Math<V>::multiply_add(weight(), smoothing_scale, target_term);
    return Math<V>::multiply_add(softmax_scale, exponential, -target_term);
  }
};

}  // namespace pyops::cross_entropy
