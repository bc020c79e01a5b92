// Reads and writes rows. A row is the channels of one head, at one cell or query.
//
// Kernels always read rows as aligned vectors, so each is compiled only once for each type. A
// tensor that cannot be read that way is copied first, which no usual model needs.
#pragma once

#include "common/cuda/byte_offset.cuh"
#include "deformable_attention/cuda_heads.cuh"

namespace pyops::deformable_attention {

constexpr int kLaneChannels = 4;
constexpr int kNoRow = -1;

// What one lane holds of a row.
template <class T>
using Channels = cuda::Vector<T, kLaneChannels>;

// A lane's channels as they come from memory. Sixteen-bit ones stay in pairs until they are used.
// Otherwise the compiler unpacks them beside each load, and then only one load is in flight.
template <class T>
struct LoadedChannels {
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  static constexpr int kWords = sizeof(Channels<T>) / sizeof(Word);

  cuda::Vector<Word, kWords> words;

  __device__ __forceinline__ Acc<T> operator[](int channel) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t pair = words.item[channel / 2];
      return bit_cast<float>(channel % 2 ? pair & 0xffff0000 : pair << 16);
    } else if constexpr (std::is_same_v<T, Half>) {
      return bit_cast<Half>(uint16_t(words.item[channel / 2] >> channel % 2 * 16));
    } else {
      return words.item[channel];
    }
  }
};

PYOPS_INLINE int pad_channels(int channels) {
  return ceil_div(channels, kLaneChannels) * kLaneChannels;
}

// Returns a [N, rows, heads, channels] view if `Rows` can read it. Otherwise it returns a copy in
// scratch memory, whose rows are padded with zeros.
View with_vector_rows(const View& view, Context& context);

// One lane's channels of evenly spaced rows.
template <class T>
class Rows {
 public:
  // A lane whose `channel` is past the rows' end reads nothing.
  __device__ __forceinline__ Rows(const T* first_row, int64_t stride, int channel, int channels)
      : first_(first_row + channel),
        stride_bytes_(unsigned(stride) * unsigned(sizeof(T))),
        has_channels_(channel < channels) {}

  __device__ __forceinline__ Rows(const View& view, Head head, int channel)
      : Rows(view.at<T>(head.image, 0, head.head), view.stride[1], channel, int(view.size[3])) {}

  // kNoRow is not read, and gives zeros.
  __device__ __forceinline__ LoadedChannels<T> operator[](int row) const {
    if (row == kNoRow || !has_channels_) return {};
    return *cuda::aligned_cast<const LoadedChannels<T>>(cuda::add_bytes(first_, offset_of(row)));
  }

 private:
  // In PTX, an address takes one instruction. Left to itself, nvcc spends four on it.
  __device__ __forceinline__ uint64_t offset_of(unsigned row) const {
#ifdef __CUDA_ARCH__
    uint64_t offset;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(stride_bytes_));
    return offset;
#else
    return uint64_t(row) * stride_bytes_;
#endif
  }

  const T* first_;
  unsigned stride_bytes_;
  bool has_channels_;
};

template <class A, class T>
__device__ __forceinline__ void add_row(Channels<A>& sums, A weight, const LoadedChannels<T>& row) {
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
    sums.item[c] = multiply_add(weight, row[c], sums.item[c]);
  }
}

// Writes `sums` from `channel` on, as far as a row of `channels` goes. The row may be unaligned.
template <class T, class A>
__device__ __forceinline__ void store_row(T* row, int channel, int channels,
                                          const Channels<A>& sums) {
  Channels<T> rounded;
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) rounded.item[c] = T(sums.item[c]);
  T* const target = row + channel;
  const int count = channels - channel;
  if (count >= kLaneChannels && reinterpret_cast<uintptr_t>(target) % alignof(Channels<T>) == 0) {
    cuda::store_vector(target, rounded);
  } else {
    cuda::unrolled<kLaneChannels>(count, [&](int c) { target[c] = rounded.item[c]; });
  }
}

}  // namespace pyops::deformable_attention
