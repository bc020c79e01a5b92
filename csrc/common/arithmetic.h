// Arithmetic that several ops share, for host and device.
#pragma once

#include "common/types.h"

namespace pyops {

// a * b + c, fused where the hardware can. The build turns automatic fusing off, so that
// coordinates round as they do in torchvision. Sums call this to get the fused instruction.
template <class A>
  requires std::is_floating_point_v<A>
PYOPS_INLINE A multiply_add(A a, A b, A c) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__)
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// `value` in every lane of V, which may be a scalar.
template <class V, class A>
PYOPS_INLINE V splat(A value) {
  return value - V{};
}

#ifdef __CUDACC__
// The double exp is a long routine. Inlining it for each logit that a thread holds would double the
// build time and spill registers.
__device__ __noinline__ inline double exp_out_of_line(double x) { return std::exp(x); }
#endif

// Math functions with one spelling for scalars and CPU vectors, so that an op's arithmetic is
// written once for both. This is the scalar version; common/cpu/vector_math.h specializes it for
// vectors.
template <class V>
struct Math {
  using Scalar = V;

  static PYOPS_INLINE V multiply_add(V a, V b, V c) { return pyops::multiply_add(a, b, c); }

  // For x <= 0, or NaN.
  static PYOPS_INLINE V exp(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(V) == 4) return __expf(x);
    return exp_out_of_line(x);
#else
    return std::exp(x);
#endif
  }

  // For x >= 1. For 0 and NaN the result is not finite.
  static PYOPS_INLINE V log(V x) { return std::log(x); }

#ifdef __aarch64__
  // Each is one instruction on ARM, where comparing and selecting take two. NaN loses to a number.
  static PYOPS_INLINE V fmax(V a, V b) { return std::fmax(a, b); }
  static PYOPS_INLINE V fmin(V a, V b) { return std::fmin(a, b); }
#endif
};

// A position between cells `cell` and `cell + 1`.
template <class A>
struct Sample {
  int cell;
  A fraction;

  PYOPS_INLINE A weight_on(int index) const {
    return index == cell ? 1 - fraction : index == cell + 1 ? fraction : A(0);
  }
};

// Linear interpolation: (1 - fraction) * first + fraction * second.
template <class V, class A>
PYOPS_INLINE V blend(V first, V second, A fraction) {
  return Math<V>::multiply_add(splat<V>(fraction), second, (1 - fraction) * first);
}

// Like `blend`, but returns `first` exactly when `fraction` is 0. Otherwise an infinite `second`
// would give 0 * inf = NaN.
template <class V, class A>
PYOPS_INLINE V interpolate(V first, V second, A fraction) {
  return fraction == 0 ? first : blend(first, second, fraction);
}

// sum + weight * value. A weight of 0 adds nothing, even if `value` is infinite or NaN.
template <class V, class A>
PYOPS_INLINE V add_weighted(V sum, A weight, V value) {
  return weight == 0 ? sum : Math<V>::multiply_add(splat<V>(weight), value, sum);
}

// A running argmax with torch's rules: the first of equal values wins, and NaN is larger than any
// number. Values must be offered in the order of their indices.
template <class V, class I = V>
struct Best {
  V value;
  I index;

  PYOPS_INLINE void offer(V candidate, I candidate_index) {
    const auto wins = (!(candidate <= value)) & (value == value);
    value = wins ? candidate : value;
    index = wins ? candidate_index : index;
  }

  // Combines two partial results, whichever has the lower index. For scalars only.
  PYOPS_INLINE void merge(const Best& other) {
    Best first = other.index < index ? other : *this;
    const Best second = other.index < index ? *this : other;
    first.offer(second.value, second.index);
    *this = first;
  }
};

}  // namespace pyops
