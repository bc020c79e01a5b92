// Blocks of channels, and copies between them and tensors of any layout. CPU kernels put a block's
// channels on the vector lanes.
#pragma once

#include "common/cpu/copy.h"

namespace pyops::cpu {

// The block size for maps with two to four channels, such as photos.
constexpr int kNarrowBlock = 4;

// Calls f.operator()<N>() with the block size that suits `channels`: 1, kNarrowBlock or kMaxBlock.
template <int kMaxBlock, class F>
void dispatch_block(int64_t channels, F f) {
  if (channels == 1) return f.template operator()<1>();
  if (channels <= kNarrowBlock) return f.template operator()<std::min(kNarrowBlock, kMaxBlock)>();
  f.template operator()<kMaxBlock>();
}

// N consecutive values, held in registers. N is 1, kNarrowBlock or a multiple of the lanes.
template <class A, int N>
struct Block {
  static constexpr int kStep = std::min(N, kLanes<A>), kParts = N / kStep;
  using Part = std::conditional_t<N == 1, A, Vec<A, kStep>>;
  Part part[kParts];

  // If the block has several values but does not fill a vector, T must be A.
  template <class T>
  static PYOPS_INLINE Block read(const T* source) {
    Block block;
    PYOPS_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if constexpr (std::is_same_v<T, A>) {
        block.part[i] = load_bits<Part>(source + i * kStep);
      } else if constexpr (N == 1) {
        block.part[i] = A(*source);
      } else {
        block.part[i] = load(source + i * kStep);
      }
    }
    return block;
  }

  PYOPS_INLINE void write(A* target) const {
    PYOPS_UNROLL
    for (int i = 0; i < kParts; ++i) store_bits(target + i * kStep, part[i]);
  }

  PYOPS_INLINE void add(A weight, const Block& other) {
    PYOPS_UNROLL
    for (int i = 0; i < kParts; ++i) {
      part[i] = multiply_add(splat<Part>(weight), other.part[i], part[i]);
    }
  }
};

// Up to N channels of a run of pixels in a tensor.
template <class T>
struct Strip {
  T* data;
  int64_t channel_stride, pixel_stride;
  int channels;
  int64_t pixels;
};

// Copies a strip to blocks[pixel][N]. Lanes past the strip's channels are zero.
template <int N, class T>
PYOPS_INLINE void pack(const Strip<const T> strip, Acc<T>* blocks) {
  copy_matrix<T, Acc<T>>({strip.data, strip.pixel_stride, strip.channel_stride}, {blocks, N, 1},
                         strip.pixels, strip.channels, N);
}

// Copies blocks[pixel][N] to a strip.
template <int N, class T>
PYOPS_INLINE void unpack(const Acc<T>* blocks, const Strip<T> strip) {
  if (N == 1 && strip.pixels == 1) return void(*strip.data = T(*blocks));
  copy_matrix<Acc<T>, T>({blocks, N, 1}, {strip.data, strip.pixel_stride, strip.channel_stride},
                         strip.pixels, strip.channels, strip.channels);
}

// Up to N channels of `pixels` pixels from (item, channel, y, x) on, in a [*, C, H, W] view.
template <int N, class T>
Strip<T> strip_of(const View& view, int64_t item, int64_t channel, int y, int x, int64_t pixels) {
  return {view.at<T>(item, channel, y, x), view.stride[1], view.stride[3],
          int(std::min<int64_t>(N, view.size[1] - channel)), pixels};
}

// Prefetches a range of memory a few cache lines at each `step`. Asking for it all at once would
// fill the processor's queue of cache misses and stall.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* data, int64_t bytes, int steps)
      : next_(static_cast<const char*>(data)),
        end_(next_ + bytes),
        lines_(ceil_div(bytes, 64 * int64_t(std::max(steps, 1)))) {}

  PYOPS_INLINE void step() {
    for (int64_t i = 0; i < lines_ && end_ - next_ >= 64; ++i, next_ += 64) {
      __builtin_prefetch(next_ + 63, 0, 2);
    }
  }

 private:
  const char *next_ = nullptr, *end_ = nullptr;
  int64_t lines_ = 0;
};

// A prefetcher for N channels of one box of a contiguous pooled tensor. Boxes are visited out of
// order, or a few channels at a time, so the hardware prefetcher cannot predict these accesses.
template <int N, class T>
Prefetcher prefetch_bins(const View& pooled, int64_t box, int64_t channel, int steps) {
  const int64_t bins = pooled.size[2] * pooled.size[3];
  if (pooled.stride[1] != bins || pooled.stride[3] != 1 || bins == 1 || bins > 256) return {};
  const auto strip = strip_of<N, T>(pooled, box, channel, 0, 0, bins);
  return {strip.data, int64_t(strip.channels * bins * sizeof(T)), steps};
}

// Zeroes a strip whose pixels or channels are adjacent.
template <class T>
void clear(const Strip<T> strip) {
  const bool planar = strip.pixel_stride == 1;
  const int64_t runs = planar ? strip.channels : strip.pixels;
  const int64_t length = planar ? strip.pixels : strip.channels;
  const int64_t stride = planar ? strip.channel_stride : strip.pixel_stride;
  if (length == 0) return;
  if (length == stride) return void(memset(strip.data, 0, runs * length * sizeof(T)));
  for (int64_t i = 0; i < runs; ++i) memset(strip.data + i * stride, 0, length * sizeof(T));
}

}  // namespace pyops::cpu
