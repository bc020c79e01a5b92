// Blocks of channels, the form in which CPU kernels put channels on the vector lanes, and the
// copies between them and tensors of any layout.
#pragma once

#include "common/cpu/simd.h"

namespace pyops::cpu {

// N consecutive values, held in registers. N is 1 or a multiple of the lanes.
template <class A, int N>
struct Block {
  static constexpr int kStep = N == 1 ? 1 : kLanes<A>;
  static constexpr int kParts = N / kStep;
  std::conditional_t<N == 1, A, Vec<A>> part[kParts];

  template <class T>
  static PYOPS_INLINE Block read(const T* source) {
    Block block;
    if constexpr (N == 1) {
      block.part[0] = A(*source);
    } else {
      PYOPS_UNROLL
      for (int i = 0; i < kParts; ++i) block.part[i] = load(source + i * kStep);
    }
    return block;
  }

  template <class T>
  PYOPS_INLINE void write(T* target) const {
    if constexpr (N == 1) {
      *target = T(part[0]);
    } else {
      PYOPS_UNROLL
      for (int i = 0; i < kParts; ++i) store(target + i * kStep, part[i]);
    }
  }

  PYOPS_INLINE void add(A weight, const Block& other) {
    if constexpr (N == 1) {
      part[0] = multiply_add(weight, other.part[0], part[0]);
    } else {
      PYOPS_UNROLL
      for (int i = 0; i < kParts; ++i) {
        part[i] = multiply_add(broadcast(weight), other.part[i], part[i]);
      }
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

namespace detail {

// Calls square(channel, pixel) for the squares of kSide x kSide that cover as much of a planar
// strip as is worthwhile, the last overlapping its neighbour. Returns the pixels covered.
template <int kSide, class T, class F>
PYOPS_INLINE int64_t for_each_square(const Strip<T>& strip, F square) {
  if (strip.pixel_stride != 1 || strip.pixels < kSide) return 0;
  const int64_t rest = strip.pixels % kSide;
  const int64_t covered = rest <= kSide / 8 ? strip.pixels - rest : strip.pixels;
  for (int channel = 0; channel < strip.channels; channel += kSide) {
    for (int64_t pixel = 0; pixel < covered; pixel += kSide) {
      square(channel, std::min(pixel, covered - kSide));
    }
  }
  return covered;
}

}  // namespace detail

// Copies a strip to blocks[pixel][N]. Lanes past the strip's channels are zero.
template <int N, class T>
[[gnu::noinline]] void pack(const Strip<const T> strip, Acc<T>* blocks) {
  using A = Acc<T>;
  if (strip.channels < N) std::fill_n(blocks, strip.pixels * N, A(0));
  int64_t done = 0;
  if (strip.channels == N && (strip.channel_stride == 1 || N == 1)) {
    for (; done < strip.pixels; ++done) {
      Block<A, N>::read(strip.data + done * strip.pixel_stride).write(blocks + done * N);
    }
  } else if constexpr (N > 1) {
    done = detail::for_each_square<kLanes<A>>(strip, [&](int channel, int64_t pixel) {
      Vec<A> rows[kLanes<A>];
      const T* source = strip.data + channel * strip.channel_stride + pixel;
      PYOPS_UNROLL
      for (int i = 0; i < kLanes<A>; ++i) {
        rows[i] = channel + i < strip.channels ? load(source + i * strip.channel_stride) : Vec<A>{};
      }
      transpose(rows);
      PYOPS_UNROLL
      for (int i = 0; i < kLanes<A>; ++i) store(blocks + (pixel + i) * N + channel, rows[i]);
    });
  }
  for (; done < strip.pixels; ++done) {
    const T* source = strip.data + done * strip.pixel_stride;
    PYOPS_UNROLL
    for (int c = 0; c < strip.channels; ++c)
      blocks[done * N + c] = A(source[c * strip.channel_stride]);
  }
}

// Copies blocks[pixel][N] to a strip.
template <int N, class T>
[[gnu::noinline]] void unpack(const Acc<T>* blocks, const Strip<T> strip) {
  using A = Acc<T>;
  int64_t done = 0;
  if (strip.channels == N && (strip.channel_stride == 1 || N == 1)) {
    for (; done < strip.pixels; ++done) {
      Block<A, N>::read(blocks + done * N).write(strip.data + done * strip.pixel_stride);
    }
  } else if constexpr (N > 1) {
    done = detail::for_each_square<kLanes<A>>(strip, [&](int channel, int64_t pixel) {
      Vec<A> rows[kLanes<A>];
      PYOPS_UNROLL
      for (int i = 0; i < kLanes<A>; ++i) rows[i] = load(blocks + (pixel + i) * N + channel);
      transpose(rows);
      T* target = strip.data + channel * strip.channel_stride + pixel;
      PYOPS_UNROLL
      for (int i = 0; i < kLanes<A>; ++i) {
        if (channel + i < strip.channels) store(target + i * strip.channel_stride, rows[i]);
      }
    });
  }
  for (; done < strip.pixels; ++done) {
    for (int c = 0; c < strip.channels; ++c) {
      strip.data[c * strip.channel_stride + done * strip.pixel_stride] = T(blocks[done * N + c]);
    }
  }
}

// Asks for a run of memory a few cache lines at a time, so that the wait for it is spread over
// other work and does not fill the processor's queue of misses.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* data, int64_t bytes, int steps)
      : next_(static_cast<const char*>(data)),
        end_(next_ + bytes),
        lines_(ceil_div(bytes, 64 * std::max(steps, 1))) {}

  PYOPS_INLINE void step() {
    for (int64_t i = 0; i < lines_ && end_ - next_ >= 64; ++i, next_ += 64) {
      __builtin_prefetch(next_ + 63, 0, 2);
    }
  }

 private:
  const char *next_ = nullptr, *end_ = nullptr;
  int64_t lines_ = 0;
};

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
