// Vectors of the widest kind that this translation unit is compiled for.
#pragma once

#include <utility>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "common/arithmetic.h"

// Inlines everything that a function calls. Without it, vectors that pass through a lambda are
// spilled to the stack.
#define PYOPS_FLATTEN __attribute__((flatten))

namespace pyops::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

// Signed integers as wide as A, which is also what comparing two vectors gives.
template <class A, int N = kLanes<A>>
using Integers = decltype(Vec<A, N>() < Vec<A, N>());

template <class A>
PYOPS_INLINE Vec<A> broadcast(A value) {
  return splat<Vec<A>>(value);
}

// a * b + c, for vectors of any width up to the widest.
template <class V>
  requires(sizeof(V) >= 16)
PYOPS_INLINE V multiply_add(V a, V b, V c) {
#ifdef __AVX2__
  constexpr bool kSingle = sizeof(a[0]) == 4;
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64 && kSingle) return _mm512_fmadd_ps(a, b, c);
  if constexpr (sizeof(V) == 64 && !kSingle) return _mm512_fmadd_pd(a, b, c);
#endif
  if constexpr (sizeof(V) == 32 && kSingle) return _mm256_fmadd_ps(a, b, c);
  if constexpr (sizeof(V) == 32 && !kSingle) return _mm256_fmadd_pd(a, b, c);
  if constexpr (sizeof(V) == 16) return _mm_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(a[0]) == 4) return vfmaq_f32(c, a, b);
  if constexpr (sizeof(a[0]) == 8) return vfmaq_f64(c, a, b);
#else
  for (int i = 0; i < int(sizeof(V) / sizeof(a[0])); ++i) {
    c[i] = pyops::multiply_add(a[i], b[i], c[i]);
  }
  return c;
#endif
}
using pyops::multiply_add;

template <class V>
PYOPS_INLINE V load_bits(const void* source) {
  V bits;
  memcpy(&bits, source, sizeof(V));
  return bits;
}

template <class V>
PYOPS_INLINE void store_bits(void* target, V bits) {
  memcpy(target, &bits, sizeof(V));
}

// Reads kLanes unsigned 8- or 16-bit integers into 32-bit lanes.
template <class T>
PYOPS_INLINE Vec<int32_t> load_widened(const T* source) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1)
    return Vec<int32_t>(_mm512_cvtepu8_epi32(load_bits<__m128i>(source)));
  if constexpr (sizeof(T) == 2)
    return Vec<int32_t>(_mm512_cvtepu16_epi32(load_bits<__m256i>(source)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1) return Vec<int32_t>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  if constexpr (sizeof(T) == 2)
    return Vec<int32_t>(_mm256_cvtepu16_epi32(load_bits<__m128i>(source)));
#elif defined(__aarch64__)
  static_assert(sizeof(T) == 1, "`load` widens and shifts 16-bit values in one instruction");
  const uint8x8_t bytes = vcreate_u8(load_bits<uint32_t>(source));
  return Vec<int32_t>(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  using Narrow = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  return __builtin_convertvector(load_bits<Vec<Narrow, kLanes<float>>>(source), Vec<int32_t>);
#endif
}

// Reads one vector's worth of elements, at any alignment, as Acc<T>.
template <class T>
PYOPS_INLINE Vec<Acc<T>> load(const T* source) {
  if constexpr (std::is_floating_point_v<T>) {
    return load_bits<Vec<T>>(source);
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return __builtin_convertvector(load_widened(source), Vec<float>);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __aarch64__
    return Vec<float>(vshll_n_u16(load_bits<uint16x4_t>(source), 16));
#else
    return Vec<float>(Vec<uint32_t>(load_widened(source)) << 16);
#endif
  } else {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load_bits<__m256i>(source));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load_bits<__m128i>(source));
#elif defined(__aarch64__)
    return vcvt_f32_f16(load_bits<float16x4_t>(source));
#else
    return Vec<float>{source[0], source[1], source[2], source[3]};
#endif
  }
}

// Writes a vector, at any alignment, rounded to the nearest T.
template <class T>
PYOPS_INLINE void store(T* target, Vec<Acc<T>> value) {
  if constexpr (std::is_floating_point_v<T>) {
    store_bits(target, value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto word = Vec<uint32_t>(value);
    const auto rounded = value == value ? (word + 0x7fff + ((word >> 16) & 1)) >> 16 : 0x7fc0;
    store_bits(target, __builtin_convertvector(rounded, Vec<uint16_t, kLanes<float>>));
  } else {
#if defined(__AVX512F__)
    store_bits(target, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store_bits(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    store_bits(target, vcvt_f16_f32(value));
#else
    for (int i = 0; i < kLanes<float>; ++i) target[i] = Half(value[i]);
#endif
  }
}

// Reads up to a vector of elements. The lanes from `count` on get `fill`.
template <class T>
PYOPS_INLINE Vec<Acc<T>> load_up_to(const T* source, int64_t count, Acc<T> fill = 0) {
  using A = Acc<T>;
  if (count >= kLanes<A>) return load(source);
#ifdef __AVX512F__
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t(1) << count * sizeof(T)) - 1, source);
  const __m512i values = __m512i(load(reinterpret_cast<const T*>(&bytes)));
  const __mmask16 words = (1u << count * (sizeof(A) / 4)) - 1;
  return Vec<A>(_mm512_mask_blend_epi32(words, __m512i(broadcast(fill)), values));
#elif defined(__aarch64__)
  // Unrolled, this loads straight into the lanes. A loop would become a call of memcpy.
  Vec<A> values = broadcast(fill);
  PYOPS_UNROLL
  for (int i = 0; i < kLanes<A> - 1; ++i) {
    if (i < count) values[i] = A(source[i]);
  }
  return values;
#else
#ifdef __AVX2__
  if constexpr (std::is_floating_point_v<T>) {
    const auto active_lanes = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * (sizeof(T) / 4));
    const __m256 values =
        _mm256_maskload_ps(reinterpret_cast<const float*>(source), __m256i(active_lanes));
    return Vec<A>(_mm256_blendv_ps(__m256(broadcast(fill)), values, __m256(active_lanes)));
  }
#endif
  Vec<A> values = broadcast(fill);
  for (int i = 0; i < count; ++i) values[i] = A(source[i]);
  return values;
#endif
}

template <class T>
PYOPS_INLINE void store_up_to(T* target, int64_t count, Vec<Acc<T>> values) {
  if (count >= kLanes<Acc<T>>) return store(target, values);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 2) {
    __m256i halves;
    store(reinterpret_cast<T*>(&halves), values);
    _mm256_mask_storeu_epi16(target, (1u << count) - 1, halves);
  } else {
    _mm512_mask_storeu_epi32(target, (1u << count * (sizeof(T) / 4)) - 1, __m512i(values));
  }
#elif defined(__aarch64__)
  PYOPS_UNROLL
  for (int i = 0; i < kLanes<Acc<T>> - 1; ++i) {
    if (i < count) target[i] = T(values[i]);
  }
#else
  T rounded[kLanes<Acc<T>>];
  store(rounded, values);
  for (int i = 0; i < count; ++i) target[i] = rounded[i];
#endif
}

// The same as `store`, bypassing the caches where that is possible, for results too large to stay
// in them. A thread must call `finish_streams` before another reads what it wrote.
template <class T>
PYOPS_INLINE void stream(T* target, Vec<Acc<T>> value) {
  if constexpr (std::is_floating_point_v<T>) {
    [[maybe_unused]] const bool aligned = reinterpret_cast<uintptr_t>(target) % kVectorBytes == 0;
#if defined(__AVX512F__)
    if (aligned) return _mm512_stream_si512(reinterpret_cast<__m512i*>(target), __m512i(value));
#elif defined(__AVX2__)
    if (aligned) return _mm256_stream_si256(reinterpret_cast<__m256i*>(target), __m256i(value));
#endif
  }
  store(target, value);
}

PYOPS_INLINE void finish_streams() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Prefetches the cache line `elements` after `base`. The address need not be valid.
template <class T>
PYOPS_INLINE void prefetch(const T* base, int64_t elements) {
  __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(base) + uintptr_t(elements) * sizeof(T)), 0,
                     2);
}

// Lane i of the result is lane kPick(i) of a and b laid end to end.
template <auto kPick, class V>
PYOPS_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kPick(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kPick(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Gathers table[indices[i]] into each lane i. All indices are below `count`; a small table takes a
// shuffle in place of a gather. Two whole vectors of the table must be readable.
template <class A>
PYOPS_INLINE Vec<A> look_up(const A* table, Integers<A> indices, [[maybe_unused]] int count) {
#if defined(__AVX2__) && !defined(__clang__)
  if (count <= kLanes<A>) return __builtin_shuffle(load(table), indices);
  if (count <= 2 * kLanes<A>)
    return __builtin_shuffle(load(table), load(table + kLanes<A>), indices);
#elif defined(__aarch64__)
  // NEON looks up bytes, so each index becomes the offsets of its value's bytes.
  const uint8x16_t byte_numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const uint8x16_t in_lane = byte_numbers % uint8_t(sizeof(A));
  const uint8x16_t first_offsets = uint8x16_t(indices) * uint8_t(sizeof(A));
  const uint8x16_t offsets = vqtbl1q_u8(first_offsets, byte_numbers - in_lane) + in_lane;
  const auto bytes = reinterpret_cast<const uint8_t*>(table);
  if (count <= kLanes<A>) return Vec<A>(vqtbl1q_u8(vld1q_u8(bytes), offsets));
  if (count <= 2 * kLanes<A>) return Vec<A>(vqtbl2q_u8(vld1q_u8_x2(bytes), offsets));
#endif
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Vec<A>{table[indices[I]]...};
  }(std::make_integer_sequence<int, kLanes<A>>{});
}

namespace detail {

// Interleaves the low (0) or high (1) halves of each group of four lanes.
template <int N, int kHalf>
constexpr int interleave(int i) {
  return (i & ~3) + 2 * kHalf + (i & 3) / 2 + (i & 1) * N;
}

// Takes the even (0) or odd (1) runs of kRun lanes from the two vectors in turn.
template <int N, int kRun, int kOdd>
constexpr int alternate(int i) {
  return (i & ~kRun) + kOdd * kRun + (i & kRun ? N : 0);
}

template <int kRun, class V, int N>
PYOPS_INLINE void swap_runs(V (&rows)[N]) {
  if constexpr (kRun < N) {
    PYOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i & kRun) continue;
      const V a = rows[i], b = rows[i + kRun];
      rows[i] = shuffle<alternate<N, kRun, 0>>(a, b);
      rows[i + kRun] = shuffle<alternate<N, kRun, 1>>(a, b);
    }
    swap_runs<2 * kRun>(rows);
  }
}

}  // namespace detail

// Transposes a square of vectors. Each shuffle is one instruction on every instruction set.
template <class V, int N>
PYOPS_INLINE void transpose(V (&rows)[N]) {
  if constexpr (sizeof(rows[0][0]) == 8) {
    detail::swap_runs<1>(rows);
  } else {
    PYOPS_UNROLL
    for (int step = 0; step < 2 * N; step += 4) {
      V* four = rows + step % N;
      const V a = four[0], b = four[1], c = four[2], d = four[3];
      four[0] = shuffle<detail::interleave<N, 0>>(a, c);
      four[1] = shuffle<detail::interleave<N, 1>>(a, c);
      four[2] = shuffle<detail::interleave<N, 0>>(b, d);
      four[3] = shuffle<detail::interleave<N, 1>>(b, d);
    }
    detail::swap_runs<4>(rows);
  }
}

}  // namespace pyops::cpu
