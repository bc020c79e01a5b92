// Resized and thresholded masks on CUDA. A block writes a tile of one image.
#include "resize_masks/cuda_tile.cuh"

namespace pyops::resize_masks {
namespace {

template <class A>
struct Params {
  Tiling<A> tiling;
  bool* images;
};

// Writes the first `count` of a warp's pixels as aligned words, wherever `run` starts. Each lane
// has four pixels, a byte each.
__device__ __forceinline__ void store_run(bool* run, int count, unsigned pixels) {
  const int lane = lane_index();
  const int skew = int(-reinterpret_cast<uintptr_t>(run) % kPixelsPerLane);
  if ((skew | count % kPixelsPerLane) == 0) {
    if (lane * kPixelsPerLane < count) aligned_cast<unsigned>(run)[lane] = pixels;
    return;
  }
  const int head = std::min(skew, count), in_words = (count - head) & -kPixelsPerLane;
  const unsigned word = __funnelshift_r(pixels, __shfl_down_sync(kAllLanes, pixels, 1), 8 * head);
  if (lane * kPixelsPerLane < in_words) aligned_cast<unsigned>(run + head)[lane] = word;
  // The first lanes write the few pixels before and after the words.
  const unsigned x = lane < head ? lane : lane + in_words;
  const unsigned holder = __shfl_sync(kAllLanes, pixels, x / kPixelsPerLane);
  if (int(x) < count) run[x] = holder >> 8 * (x % kPixelsPerLane) & 1;
}

// Zeros `window` of an image that is `width` wide. Most of an image is outside its box.
__device__ __forceinline__ void clear(bool* image, int width, const Window& window) {
  using Zeros = Vector<unsigned>;
  constexpr int kBytes = sizeof(Zeros), kThreadsPerRow = kTileColumns / kBytes;
  bool* const first_column = image + window.columns.begin;
  const int columns = window.columns.size();
  if ((reinterpret_cast<uintptr_t>(first_column) | width) % kBytes == 0) {
    const int x = threadIdx.x % kThreadsPerRow * kBytes;
#pragma unroll 1
    for (int y = window.rows.begin + threadIdx.x / kThreadsPerRow; y < window.rows.end;
         y += kThreads / kThreadsPerRow) {
      if (x < columns) *aligned_cast<Zeros>(first_column + (y * width + x)) = {};
    }
    return;
  }
#pragma unroll 1
  for (int y = window.rows.begin + warp_index(); y < window.rows.end; y += kWarps) {
    store_run(first_column + y * width, columns, 0);
  }
}

template <class A, int K>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 8 ? 4 : 6)
    threshold_tiles(const __grid_constant__ Params<A> params) {
  const Tiling<A>& tiling = params.tiling;
  const Window tile = tiling.tile(blockIdx.x);
  const int width = tiling.problem.width;
  for (int n = blockIdx.y; n < tiling.problem.count(); n += gridDim.y) {
    bool* const image = params.images + n * tiling.problem.pixels();
    const bool has_box = tiling.problem.boxes.data;
    Window pixels = tile;
    if (has_box) {
      pixels = tile.intersect(tiling.window(n));
      if (pixels.empty()) {
        clear(image, width, tile);
        continue;
      }
      clear(image, width, {{tile.rows.begin, pixels.rows.begin}, tile.columns});
      clear(image, width, {{pixels.rows.end, tile.rows.end}, tile.columns});
    }
    if (n != int(blockIdx.y)) __syncthreads();  // The last mask's rows may still be being read.
    const TileResizer<A, K> resizer(tiling, *shared_memory<TileMemory<A, K>>(), tile.columns.begin,
                                    pixels);
    if (has_box) resizer.blank_other_columns();
    resizer.stage(n);

    bool* run = image + ((pixels.rows.begin + warp_index()) * width + tile.columns.begin);
#pragma unroll 2
    for (int row = warp_index(); row < pixels.rows.size(); row += kWarps, run += kWarps * width) {
      const auto logits = resizer.logits(row);
      unsigned bytes = 0;
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
        if (logits.item[i] > tiling.threshold) bytes |= 1 << 8 * i;
      });
      store_run(run, tile.columns.size(), bytes);
    }
  }
}

}  // namespace

void threshold_masks(const Problem& problem, bool* images, Context& context) {
  dispatch_tile(problem, [&]<class A, int K>() {
    const Tiling<A> tiling(problem, problem.count());
    launch(context, threshold_tiles<A, K>, tiling.tiles(), problem.count(), kThreads,
           sizeof(TileMemory<A, K>), Params<A>{tiling, images});
  });
}

}  // namespace pyops::resize_masks
