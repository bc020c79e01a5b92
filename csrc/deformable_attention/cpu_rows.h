// One head's rows of a tensor, and their copies to and from a worker's own memory. All the kernels'
// arithmetic is on such copies, so it is compiled only for float and double.
#pragma once

#include "common/cpu/simd.h"

namespace pyops::deformable_attention {

// Calls f.operator()<T>() with the type that `dtype` names, for which Acc<T> must be A.
template <class A, class F>
void dispatch_storage(DType dtype, F f) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == DType::Float16) return f.template operator()<Half>();
    if (dtype == DType::BFloat16) return f.template operator()<BFloat16>();
  }
  f.template operator()<A>();
}

// `count` rounded up to whole vectors.
template <class A>
constexpr int64_t padded(int64_t count) {
  return ceil_div(count, cpu::kLanes<A>) * cpu::kLanes<A>;
}

// tensor[image, :, head, first : first + width], of a view whose last axis is contiguous.
template <class A>
class HeadRows {
 public:
  HeadRows(const View& tensor, int64_t image, int head, int64_t first, int64_t width)
      : data_(tensor.data),
        offset_(image * tensor.stride[0] + head * tensor.stride[2] + first),
        stride_(tensor.stride[1]),
        width_(width),
        dtype_(tensor.dtype) {}

  HeadRows(const View& tensor, int64_t image, int head)
      : HeadRows(tensor, image, head, 0, tensor.size[3]) {}

  // Copies rows to `target`, each followed by zeros up to a whole vector.
  [[gnu::noinline]] void read(int64_t first, int64_t count, A* target,
                              int64_t target_stride) const {
    for_each_vector(first, count, target, target_stride, [](auto* element, A* local, int64_t left) {
      cpu::store(local, cpu::load_up_to(element, left));
    });
  }

  // Copies rows from `source`, which it reads in whole vectors.
  [[gnu::noinline]] void write(int64_t first, int64_t count, const A* source,
                               int64_t source_stride) const {
    for_each_vector(first, count, source, source_stride,
                    [](auto* element, const A* local, int64_t left) {
                      cpu::store_up_to(element, left, cpu::load(local));
                    });
  }

 private:
  // A head's rows are so far apart that the processor does not see the next ones coming.
  static constexpr int kRowsAhead = 16;

  template <class Local, class Copy>
  PYOPS_INLINE void for_each_vector(int64_t first, int64_t count, Local* local,
                                    int64_t local_stride, Copy copy) const {
    constexpr int L = cpu::kLanes<A>;
    int64_t width = width_;
    if (stride_ == width && local_stride == width)
      width *= std::exchange(count, 1);  // One long row.
    dispatch_storage<A>(dtype_, [&, stride = stride_, width]<class T>() PYOPS_FLATTEN {
      T* row = static_cast<T*>(data_) + offset_ + first * stride;
      for (int64_t i = 0; i < count; ++i) {
        T* elements = row + i * stride;
        Local* local_row = local + i * local_stride;
        int64_t at = 0;
        for (; at + L <= width; at += L) {
          cpu::prefetch(elements, kRowsAhead * stride + at);
          copy(elements + at, local_row + at, L);
        }
        if (at < width) {
          cpu::prefetch(elements, kRowsAhead * stride + at);
          cpu::prefetch(elements, kRowsAhead * stride + width - 1);
          copy(elements + at, local_row + at, width - at);
        }
      }
    });
  }

  void* data_;
  int64_t offset_, stride_, width_;
  DType dtype_;
};

// The most vectors of channels that a kernel holds in registers at once.
constexpr int kMaxVectors = 4;

// Calls f.operator()<kVectors>(channel) for runs of 1 to kMaxVectors vectors that cover
// `channels`.
template <class A, class F>
PYOPS_INLINE void for_each_channel_run(int channels, F f) {
  for (int channel = 0; channel < channels; channel += kMaxVectors * cpu::kLanes<A>) {
    switch (ceil_div(channels - channel, cpu::kLanes<A>)) {
      case 1:
        return f.template operator()<1>(channel);
      case 2:
        return f.template operator()<2>(channel);
      case 3:
        return f.template operator()<3>(channel);
      default:
        f.template operator()<kMaxVectors>(channel);
    }
  }
}

}  // namespace pyops::deformable_attention
