// Element types and strided views: the vocabulary shared by host code and both kinds of kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#ifdef __F16C__
// GCC 12 warns about the deliberately undefined operands in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// ARM's own half-precision type, which converts in one instruction. Only host compilers need it.
#if defined(__aarch64__) && !defined(__CUDACC__)
#define PYOPS_ARM_HALF
#endif

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define PYOPS_INLINE __host__ __device__ __forceinline__
#else
#define PYOPS_INLINE inline __attribute__((always_inline))
#endif

// Loops over registers must be unrolled, or their arrays end up in memory.
#if defined(__CUDA_ARCH__)
#define PYOPS_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define PYOPS_UNROLL
#else
#define PYOPS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace pyops {

template <class To, class From>
PYOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The 16-bit floats are storage only: all arithmetic happens in float.
struct Half {
  uint16_t bits;

  Half() = default;

  PYOPS_INLINE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#elif defined(__F16C__)
    bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PYOPS_ARM_HALF)
    bits = bit_cast<uint16_t>(__fp16(value));
#else
    const float magnitude = std::fabs(value);
    const uint32_t word = bit_cast<uint32_t>(magnitude);
    if (!(magnitude < 0x1p16f)) {
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x1p-14f) {
      // One ulp of 0.5f is one subnormal step, so the addition does the rounding.
      bits = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    } else {
      // Changes the exponent's bias from 127 to 15, and rounds the mantissa to the nearest even.
      bits = (word - (112u << 23) + 0xfff + ((word >> 13) & 1)) >> 13;
    }
    bits |= (bit_cast<uint32_t>(value) >> 16) & 0x8000;
#endif
  }

  PYOPS_INLINE operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#elif defined(__F16C__)
    return _cvtsh_ss(bits);
#elif defined(PYOPS_ARM_HALF)
    return bit_cast<__fp16>(bits);
#else
    const uint32_t shifted = uint32_t(bits & 0x7fff) << 13;
    const uint32_t word = (bits & 0x7c00) == 0x7c00
                              ? shifted | 0x7f800000
                              : bit_cast<uint32_t>(bit_cast<float>(shifted) * 0x1p112f);
    return bit_cast<float>(word | uint32_t(bits & 0x8000) << 16);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  PYOPS_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
#endif
  }

  PYOPS_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

// The type in which coordinates and sums are held for elements of type T.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A>
constexpr A kNaN = std::numeric_limits<A>::quiet_NaN();

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

enum class DType {
  Float32,
  Float64,
  Float16,
  BFloat16,
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt16,
  UInt32,
  UInt64
};

// The dtype of Acc<T>.
inline DType acc_dtype(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

// Calls f.operator()<T>() with the floating type that `dtype` names.
template <class F>
void dispatch_float(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Float32:
      return f.template operator()<float>();
    case DType::Float64:
      return f.template operator()<double>();
    case DType::Float16:
      return f.template operator()<Half>();
    case DType::BFloat16:
      return f.template operator()<BFloat16>();
    default:
      throw std::logic_error("pyops: a kernel was given a dtype that its op should have refused");
  }
}

// Returns f(zero), where zero has the integer type that `dtype` names. A bool is read as a byte.
template <class F>
PYOPS_INLINE auto dispatch_integer(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Int64:
      return f(int64_t());
    case DType::Int32:
      return f(int32_t());
    case DType::Int16:
      return f(int16_t());
    case DType::Int8:
      return f(int8_t());
    case DType::UInt64:
      return f(uint64_t());
    case DType::UInt32:
      return f(uint32_t());
    case DType::UInt16:
      return f(uint16_t());
    default:
      return f(uint8_t());
  }
}

// A tensor of up to four dimensions, with strides in elements. `data` is null for an absent one.
struct View {
  void* data;
  int64_t size[4];
  int64_t stride[4];
  DType dtype;

  template <class T>
  PYOPS_INLINE T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return static_cast<T*>(data) + (i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }

  // Reads one element of any dtype, and converts it to R. It is meant for boxes and indices, where
  // a branch costs less than casting the whole tensor or instantiating the kernel for each dtype.
  template <class R>
  PYOPS_INLINE R read(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    switch (dtype) {
      case DType::Float32:
        return R(*at<float>(i, j, k, l));
      case DType::Float64:
        return R(*at<double>(i, j, k, l));
      case DType::Float16:
        return R(*at<Half>(i, j, k, l));
      case DType::BFloat16:
        return R(*at<BFloat16>(i, j, k, l));
      default:
        return dispatch_integer(dtype,
                                [&](auto zero) { return R(*at<decltype(zero)>(i, j, k, l)); });
    }
  }
};

// Whether each plane of a [*, C, H, W] view can be indexed as one row of H * W pixels.
PYOPS_INLINE bool has_flat_planes(const View& maps) {
  return maps.size[2] == 1 || maps.stride[2] == maps.size[3] * maps.stride[3];
}

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  bool operator==(const Range&) const = default;
  PYOPS_INLINE int size() const { return end - begin; }
  PYOPS_INLINE bool empty() const { return end <= begin; }
  PYOPS_INLINE bool contains(int i) const { return begin <= i && i < end; }
  PYOPS_INLINE Range intersect(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The smallest range that contains both.
  PYOPS_INLINE Range hull(Range other) const {
    if (empty() || other.empty()) return other.empty() ? *this : other;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

template <class I, class J>
PYOPS_INLINE constexpr I ceil_div(I a, J b) {
  return (a + I(b) - 1) / I(b);
}

template <class A>
PYOPS_INLINE bool is_finite(A value) {
  return std::fabs(value) < kInfinity<A>;
}

// Converts to an int in [low, high]. Unlike a cast, it is defined for huge values and NaN (low).
template <class A>
PYOPS_INLINE int clamp_to_int(A value, int low, int high) {
  return value > A(low) ? (value < A(high) ? int(value) : high) : low;
}

// Binary search: the first index of `range` where `reached` is true, or the range's end. `reached`
// must be false up to some index and true from there on.
template <class F>
PYOPS_INLINE int first_where(Range range, F reached) {
  while (!range.empty()) {
    const int middle = range.begin + range.size() / 2;
    if (reached(middle)) {
      range.end = middle;
    } else {
      range.begin = middle + 1;
    }
  }
  return range.begin;
}

}  // namespace pyops
