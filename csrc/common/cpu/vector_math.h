// Math functions for CPU vectors, and reductions across their lanes.
#pragma once

#include <bit>
#include <numbers>

#include "common/cpu/simd.h"

namespace pyops {

template <class V>
  requires(sizeof(V) == cpu::kVectorBytes)
struct Math<V> {
  using Scalar = std::remove_cvref_t<decltype(V()[0])>;

  static PYOPS_INLINE V multiply_add(V a, V b, V c) { return cpu::multiply_add(a, b, c); }

  // Computes exp(x) as 2^n exp(r), where |r| <= ln(2) / 2, with a Taylor series for exp(r). Results
  // that would be subnormal are 0.
  static PYOPS_INLINE V exp(V x) {
    // Adding kShift rounds to an integer, because a float that large has no fractional bits. The
    // low bits of the sum are then n plus the exponent's bias.
    constexpr A kShift = A(Word(3) << (kMantissaBits - 1)) + kBias;
    const V shifted = multiply_add(x, splat<V>(std::numbers::log2e_v<A>), splat<V>(kShift));
    const V r = multiply_add(shifted - kShift, splat<V>(-kLn2), x);
    constexpr auto kTerm = [](int k) {
      double term = 1;
      while (k > 1) term /= k--;
      return term;
    };
    const V result = series<kSingle ? 7 : 13, kTerm>(r) * V(Bits(shifted) << kMantissaBits);
    return x < (1.5f - kBias) * kLn2 ? V{} : result;
  }

  // Computes log(x) as e ln(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^e m and m is within a
  // factor sqrt(2) of 1.
  static PYOPS_INLINE V log(V x) {
    const Bits e = (Bits(x) - Bits(splat<V>(std::numbers::sqrt2_v<A> / 2))) >> kMantissaBits;
    const V m = V(Bits(x) - (e << kMantissaBits)), s = (m - 1) / (m + 1);
    constexpr auto kTerm = [](int k) { return 2.0 / (2 * k + 1); };
    const V exponent = __builtin_convertvector(decltype(x < x)(e), V);
    const V result =
        multiply_add(exponent, splat<V>(kLn2), s * series<kSingle ? 5 : 11, kTerm>(s * s));
    return x >= 1 ? result : splat<V>(kNaN<A>);
  }

#ifdef __aarch64__
  static PYOPS_INLINE V fmax(V a, V b) {
    if constexpr (kSingle) return vmaxnmq_f32(a, b);
    if constexpr (!kSingle) return vmaxnmq_f64(a, b);
  }

  static PYOPS_INLINE V fmin(V a, V b) {
    if constexpr (kSingle) return vminnmq_f32(a, b);
    if constexpr (!kSingle) return vminnmq_f64(a, b);
  }
#endif

 private:
  using A = Scalar;
  static constexpr bool kSingle = sizeof(A) == 4;
  using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
  using Bits = cpu::Vec<Word>;
  static constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  static constexpr int kBias = std::numeric_limits<A>::max_exponent - 1;
  static constexpr A kLn2 = std::numbers::ln2_v<A>;

  // The sum of kTerm(k) x^(k - kFirst) for k from kFirst up to kEnd.
  template <int kEnd, auto kTerm, int kFirst = 0>
  static PYOPS_INLINE V series(V x) {
    constexpr A kCoefficient = A(kTerm(kFirst));
    if constexpr (kFirst + 1 == kEnd) {
      return splat<V>(kCoefficient);
    } else {
      return multiply_add(series<kEnd, kTerm, kFirst + 1>(x), x, splat<V>(kCoefficient));
    }
  }
};

namespace cpu {

// The vector {0, 1, 2, ...}.
template <class A>
PYOPS_INLINE Vec<A> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<A>{A(I)...};
  }(std::make_integer_sequence<int, kLanes<A>>{});
}

// Combines the lanes in a fixed order.
template <int kDistance = 1, class V, class Combine>
PYOPS_INLINE auto reduce(V values, Combine combine) {
  if constexpr (kDistance * sizeof(values[0]) == sizeof(V)) {
    return +values[0];
  } else {
    const V partners = shuffle<[](int i) { return i ^ kDistance; }>(values, values);
    return reduce<2 * kDistance>(combine(values, partners), combine);
  }
}

template <class V>
PYOPS_INLINE auto lane_sum(V values) {
  return reduce(values, [](V a, V b) { return a + b; });
}

template <class V>
PYOPS_INLINE auto lane_max(V values) {
  return reduce(values, [](V a, V b) { return a < b ? b : a; });
}

// Whether a comparison held in any lane.
template <class Mask>
PYOPS_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#elif defined(__aarch64__)
  return Vec<uint64_t>(vpmaxq_u32(uint32x4_t(mask), uint32x4_t(mask)))[0];
#else
  const auto halves = Vec<uint64_t>(mask);
  return halves[0] | halves[1];
#endif
}

// The maximum of `count` values, or NaN if any is NaN. Several accumulators hide the latency of the
// comparison.
template <class T, class A = Acc<T>>
A largest_of(const T* values, int count) {
  using V = Vec<A>;
  constexpr int L = kLanes<A>, kAccumulators = 4;
  V largest[kAccumulators];
  for (V& accumulator : largest) accumulator = broadcast(-kInfinity<A>);
  decltype(V() < V()) has_nan{};
  const auto take = [&](int accumulator, V value) {
    largest[accumulator] = value > largest[accumulator] ? value : largest[accumulator];
    has_nan |= value != value;
  };
  int i = 0;
  for (; i + kAccumulators * L <= count; i += kAccumulators * L) {
    PYOPS_UNROLL
    for (int accumulator = 0; accumulator < kAccumulators; ++accumulator)
      take(accumulator, load(values + i + accumulator * L));
  }
  for (; i < count; i += L) take(0, load_up_to(values + i, count - i, -kInfinity<A>));
  PYOPS_UNROLL
  for (int accumulator = 1; accumulator < kAccumulators; ++accumulator)
    take(0, largest[accumulator]);
  return any(has_nan) ? kNaN<A> : lane_max(largest[0]);
}

// A bit for each lane of a comparison of floating values.
template <class Mask>
PYOPS_INLINE unsigned lane_bits(Mask mask) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(mask[0]) == 4;
#if defined(__AVX512F__)
  return kSingle ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return kSingle ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif defined(__aarch64__)
  return kSingle ? vaddvq_u32(uint32x4_t(mask) & uint32x4_t{1, 2, 4, 8})
                 : vaddvq_u64(uint64x2_t(mask) & uint64x2_t{1, 2});
#else
  unsigned bits = 0;
  for (size_t i = 0; i < sizeof(Mask) / sizeof(mask[0]); ++i) bits |= mask[i] & 1 << i;
  return bits;
#endif
}

// How many lanes are set in a result of `lane_bits`.
PYOPS_INLINE int count_lanes(unsigned bits) {
#ifdef __aarch64__
  // ARM counts bits only in vector registers. Digit i of this number is the count for i.
  return 0x4332'3221'3221'2110 >> 4 * bits & 15;
#else
  return std::popcount(bits);
#endif
}

// Stores a bool for each lane of a comparison of floating values.
template <class Mask>
PYOPS_INLINE void store_bools(bool* target, Mask mask) {
  constexpr int kCount = sizeof(Mask) / sizeof(mask[0]);
#ifdef __AVX512F__
  const __m128i bytes = _mm_maskz_set1_epi8(lane_bits(mask), 1);
#elif defined(__aarch64__)
  constexpr uint8x8_t kFirstBytes = kCount == 4 ? uint8x8_t{0, 4, 8, 12} : uint8x8_t{0, 8};
  const uint8x8_t bytes = vqtbl1_u8(uint8x16_t(mask), kFirstBytes) & 1;
#else
  // The product puts bit i in byte i, and the sum carries it to that byte's top.
  const uint64_t spread = lane_bits(mask) * 0x0101010101010101u & 0x8040201008040201;
  const uint64_t bytes = (spread + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101;
#endif
  memcpy(target, &bytes, kCount);
}

#ifdef __aarch64__
// A bit for each lane of four comparisons of bytes. Each lane keeps one bit, and three rounds of
// pairwise sums join eight lanes into a byte.
PYOPS_INLINE uint64_t byte_bits(uint8x16_t a, uint8x16_t b, uint8x16_t c, uint8x16_t d) {
  const uint8x16_t bit{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const uint8x16_t fours = vpaddq_u8(vpaddq_u8(a & bit, b & bit), vpaddq_u8(c & bit, d & bit));
  return uint64x2_t(vpaddq_u8(fours, fours))[0];
}
#endif

// A bit for each lane of a comparison of bytes.
template <class Mask>
PYOPS_INLINE uint64_t byte_bits(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi8_mask(__m512i(mask));
#elif defined(__AVX2__)
  return uint32_t(_mm256_movemask_epi8(__m256i(mask)));
#elif defined(__aarch64__)
  const auto bytes = uint8x16_t(mask);
  return uint16_t(byte_bits(bytes, bytes, bytes, bytes));
#else
  // The product gathers one bit of each byte in the top byte.
  const auto halves = (Vec<uint64_t>(mask) & 0x8040201008040201) * 0x0101010101010101 >> 56;
  return halves[0] | halves[1] << 8;
#endif
}

}  // namespace cpu
}  // namespace pyops
