// Copies a tensor whose rows cannot be read as vectors.
#include "deformable_attention/cuda_rows.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

struct Params {
  View source, target;
};

// The grid's y is on the images and heads, and its x on the vectors of one head.
template <class T>
__global__ void __launch_bounds__(kThreads) pad_rows(const __grid_constant__ Params params) {
  const View &source = params.source, &target = params.target;
  const int64_t heads = source.size[2], padded = target.stride[1];
  for (int64_t index = blockIdx.y; index < source.size[0] * heads; index += gridDim.y) {
    const int64_t image = index / heads, head = index % heads;
    for (int64_t offset = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kLaneChannels;
         offset < target.stride[2]; offset += int64_t(gridDim.x) * kThreads * kLaneChannels) {
      const int64_t row = offset / padded, channel = offset % padded;
      const T* const elements = source.at<T>(image, row, head) + channel;
      Channels<T> vector = {};
      unrolled<kLaneChannels>(int(source.size[3] - channel),
                              [&](int c) { vector.item[c] = elements[c]; });
      store_vector(target.at<T>(image, 0, head) + offset, vector);
    }
  }
}

template <class T>
bool has_vector_rows(View view) {
  const bool has_short_stride = view.stride[1] * sizeof(T) <= UINT32_MAX;
  std::swap(view.size[1], view.size[3]);
  std::swap(view.stride[1], view.stride[3]);
  return has_short_stride && has_channel_vectors<T, kLaneChannels>(view);
}

}  // namespace

View with_vector_rows(const View& view, Context& context) {
  View result = view;
  dispatch_float(view.dtype, [&]<class T>() {
    if (has_vector_rows<T>(view)) return;
    // A head's rows are adjacent in the copy, which keeps their stride short.
    const auto [images, rows, heads, channels] = view.size;
    const int64_t padded = pad_channels(int(channels)), head_size = rows * padded;
    result = {context.scratch<T>(images * heads * head_size),
              {images, rows, heads, channels},
              {heads * head_size, padded, head_size, 1},
              view.dtype};
    launch(context, pad_rows<T>, ceil_div(head_size, kThreads * kLaneChannels), images * heads,
           kThreads, 0, Params{view, result});
  });
  return result;
}

}  // namespace pyops::deformable_attention
