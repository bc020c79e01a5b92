// Mask resize on CUDA. A warp takes a tile of an image. Each lane walks down a few of its columns,
// and keeps the mask rows round the current pixel in registers, resized across. The tile goes out
// through shared memory, as 16-byte vectors whatever the image's width.
#include "common/cuda/kernel.cuh"
#include "resize_masks/math.h"

namespace pyops::resize_masks {
namespace {

using namespace cuda;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kColumnsPerLane = 4;
constexpr int kTileRows = kWarp, kTileColumns = kColumnsPerLane * kWarp;
constexpr int kVector = Vector<bool>::kSize;

template <class A>
struct Params {
  Problem problem;
  Axes<A> axes;
  A threshold;
  int tiles;  // Of an image.
  Divisor by_tiles_across;
};

// A warp's shared memory.
template <class A>
struct alignas(16) Tile {
  bool pixels[kTileRows][kTileColumns];  // Each row from its first aligned pixel on.
  Taps<A> rows[kTileRows];
};

// The pixels of a run that whole, aligned vectors cover.
__device__ __forceinline__ Range aligned_part(const bool* run, int count) {
  const int head = std::min(int(-reinterpret_cast<uintptr_t>(run) % kVector), count);
  return {head, head + (count - head) / kVector * kVector};
}

// A lane's columns of one mask.
template <class T, class A = Acc<T>>
class Walker {
 public:
  __device__ __forceinline__ Walker(const Params<A>& params, int64_t n, Range columns)
      : masks_(params.problem.masks), mask_(params.problem.template mask<T>(n)) {
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
      const int x = columns.begin + j * kWarp + lane_index();
      across_[j] = params.axes.across.taps(std::min(x, columns.end - 1));
    }
  }

  // Going down, a tap's mask row is most often its last one, or that of the next tap.
  __device__ __forceinline__ void move_to(const Taps<A>& down) {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      const int row = down.cell[k], next = std::min(k + 1, kTaps - 1);
      if (down.weight[k] == 0 || row == held_[k]) continue;
#pragma unroll
      for (int j = 0; j < kColumnsPerLane; ++j) {
        values_[j][k] = row == held_[next] ? values_[j][next] : stretch(row, across_[j]);
      }
      held_[k] = row;
    }
  }

  __device__ __forceinline__ A logit(const Taps<A>& down, int j) const {
    return weighted_sum<kTaps>(down.weight, [&](int k) { return values_[j][k]; });
  }

 private:
  __device__ __forceinline__ A stretch(int row, const Taps<A>& across) const {
    const T* const cells = mask_ + row * masks_.stride[2];
    return weighted_sum<kTaps>(across.weight, [&](int k) {
      return across.weight[k] == 0 ? A(0) : A(cells[across.cell[k] * masks_.stride[3]]);
    });
  }

  const View& masks_;
  const T* mask_;
  Taps<A> across_[kColumnsPerLane];
  A values_[kColumnsPerLane][kTaps] = {};
  int held_[kTaps] = {-1, -1, -1, -1};
};

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    resize(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const int lane = lane_index();
  const int height = params.axes.down.pixels(), width = params.axes.across.pixels();
  Tile<A>& tile = shared_memory<Tile<A>>()[warp_index()];

  // Where an image has fewer tiles than a block has warps, the others take further images.
  const int shared_by = std::min(params.tiles, int(kWarps)), images = kWarps / shared_by;
  const int own = blockIdx.x * kWarps + warp_index() % shared_by, first = warp_index() / shared_by;
  if (own >= params.tiles || first >= images) return;
  const auto [tile_y, tile_x] = params.by_tiles_across(own);
  const int top = tile_y * kTileRows, left = tile_x * kTileColumns;
  const int rows = std::min(int(kTileRows), height - top);
  const int columns = std::min(int(kTileColumns), width - left);
  tile.rows[lane] = params.axes.down.taps(std::min(top + lane, height - 1));

  for (int64_t n = int64_t(blockIdx.y) * images + first; n < params.problem.count();
       n += int64_t(gridDim.y) * images) {
    __syncwarp();  // The taps have been written, and the last image's pixels read.
    bool* const corner = params.problem.image_row(n, top) + left;
    Walker<T> walker(params, n, {left, left + columns});
    for (int y = 0; y < rows; ++y) {
      const Taps<A> down = tile.rows[y];
      walker.move_to(down);
      bool* const run = corner + y * width;
      const Range aligned = aligned_part(run, columns);
#pragma unroll
      for (int j = 0; j < kColumnsPerLane; ++j) {
        const int x = j * kWarp + lane;
        const bool is_set = walker.logit(down, j) > params.threshold;
        if (aligned.contains(x)) {
          tile.pixels[y][x - aligned.begin] = is_set;
        } else if (x < columns) {
          run[x] = is_set;
        }
      }
    }
    __syncwarp();
    for (int i = lane * kVector; i < rows * kTileColumns; i += kWarp * kVector) {
      const int y = i / kTileColumns, x = i % kTileColumns;
      bool* const run = corner + y * width;
      const Range aligned = aligned_part(run, columns);
      if (x >= aligned.size()) continue;
      store_vector(run + aligned.begin + x, load_vector<kVector>(&tile.pixels[y][x]));
    }
  }
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.masks.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int across = int(ceil_div(problem.images.size[3], kTileColumns));
    const int tiles = int(ceil_div(problem.images.size[2], kTileRows)) * across;
    const int images = kWarps / std::min(tiles, kWarps);
    launch(context, resize<T>, ceil_div(tiles, kWarps), ceil_div(problem.count(), images), kThreads,
           kWarps * sizeof(Tile<A>),
           Params<A>{problem, Axes<A>(problem), A(problem.threshold), tiles, Divisor(across)});
  });
}

}  // namespace pyops::resize_masks
