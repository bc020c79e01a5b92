// A copy to channels-last. A block transposes a square of channels and pixels through shared
// memory, so that both its loads and its stores coalesce.
#include "common/cuda/kernel.cuh"
#include "roi_align/cuda_layout.cuh"

namespace pyops::roi_align {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kSide = 64;
constexpr int kLinesPerStep = kThreads / kSide;
constexpr int kSteps = kSide / kLinesPerStep;

struct Params {
  View source, target;
  int64_t pixels;       // The pixels in one plane.
  int64_t slabs, runs;  // How many groups of kSide channels, and of kSide pixels, there are.
  int64_t squares;
};

// The padding puts a pixel's channels in different shared-memory banks.
template <class Bits>
using Stage = Bits[kSide][kSide + 1];

template <class Bits>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Params params) {
  const View &source = params.source, &target = params.target;
  Stage<Bits>& stage = *shared_memory<Stage<Bits>>();
  const int column = threadIdx.x % kSide, line = threadIdx.x / kSide;

  for (int64_t square = blockIdx.x; square < params.squares; square += gridDim.x) {
    const int64_t run = square / params.slabs, image = run / params.runs;
    const int64_t first_channel = (square - run * params.slabs) * kSide;
    const int64_t first_pixel = (run - image * params.runs) * kSide;
    const int channels = int(std::min<int64_t>(source.size[1] - first_channel, kSide));
    const int pixels = int(std::min<int64_t>(params.pixels - first_pixel, kSide));

    if (column < pixels) {
      const int64_t pixel = first_pixel + column, y = pixel / source.size[3];
      const Bits* from =
          source.at<Bits>(image, first_channel + line, y, pixel - y * source.size[3]);
      Bits values[kSteps] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i, from += kLinesPerStep * source.stride[1]) {
        if (line + i * kLinesPerStep < channels) values[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kSteps; ++i) stage[line + i * kLinesPerStep][column] = values[i];
    }
    __syncthreads();
    if (first_channel + column < target.size[1]) {
      Bits* to = target.at<Bits>(image, first_channel + column, 0, first_pixel + line);
#pragma unroll
      for (int i = 0; i < kSteps; ++i, to += kLinesPerStep * target.stride[3]) {
        if (line + i * kLinesPerStep < pixels) *to = stage[column][line + i * kLinesPerStep];
      }
    }
    __syncthreads();  // The next square overwrites the stage.
  }
}

template <class Bits>
View copy(const View& source, int vector_size, Context& context) {
  const int64_t images = source.size[0], height = source.size[2], width = source.size[3];
  const int64_t channels = ceil_div(source.size[1], vector_size) * vector_size;
  const int64_t pixels = height * width;
  const View target{context.scratch<Bits>(images * pixels * channels),
                    {images, channels, height, width},
                    {pixels * channels, 1, width * channels, channels},
                    source.dtype};
  const int64_t slabs = ceil_div(channels, kSide), runs = ceil_div(pixels, kSide);
  const Params params{source, target, pixels, slabs, runs, images * runs * slabs};
  launch(context, transpose<Bits>, params.squares, 1, kThreads, sizeof(Stage<Bits>), params);
  return target;
}

}  // namespace

View channels_last_copy(const View& source, int vector_size, Context& context) {
  View target;
  dispatch_float(source.dtype, [&]<class T>() {
    // Values are only moved, so the two 16-bit types share a kernel.
    target = copy<std::conditional_t<sizeof(T) == 2, uint16_t, T>>(source, vector_size, context);
  });
  return target;
}

}  // namespace pyops::roi_align
