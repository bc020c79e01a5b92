// Mask resize on CUDA. A block takes a tile of an image. It first resizes the tile's mask rows
// across, into shared memory. Then a warp mixes those into a row of pixels, four to a lane.
#include "common/cuda/kernel.cuh"
#include "resize_masks/math.h"

namespace pyops::resize_masks {
namespace {

using namespace cuda;

constexpr int kPixelsPerLane = sizeof(unsigned);
constexpr int kTileColumns = kPixelsPerLane * kWarp;
constexpr int kThreads = kTileColumns, kWarps = kThreads / kWarp;
constexpr int kMinTileRows = 8, kMaxTileRows = 64;
constexpr int kStagedRows = 32;
constexpr int kLoadsInFlight = 16;  // For each thread.
// Tiles are made shorter until there are this many, so that every SM has several.
constexpr int kEnoughTiles = 1024;
// A single resize has weight only on the first two taps.
constexpr int kSingleTaps = 2;

template <class A>
struct Params {
  Problem problem;
  Axes<A> axes;
  A threshold;
  int tile_rows;
  Divisor by_tiles_across;
};

// The first K taps of a pixel, aligned so that shared memory gives them in 16-byte loads.
template <class A, int K>
struct alignas(16) FirstTaps {
  int cell[K];
  A weight[K];

  static __device__ __forceinline__ FirstTaps of(const Taps<A>& taps) {
    FirstTaps first;
    unrolled<K>(K, [&](int k) { first.cell[k] = taps.cell[k], first.weight[k] = taps.weight[k]; });
    return first;
  }

  __device__ __forceinline__ int last_cell() const {
    int last = 0;
    unrolled<K>(K, [&](int k) { last = std::max(last, cell[k]); });
    return last;
  }
};

// A block's shared memory.
template <class A, int K>
struct Tile {
  FirstTaps<A, K> down[kMaxTileRows];
  A staged[kStagedRows * kTileColumns];
};

// One column of pixels, for every row of a mask. Its addresses are in bytes, so that each load
// costs one 64-bit addition.
template <class T, int K>
class Column {
  using A = Acc<T>;

 public:
  __device__ __forceinline__ Column(const Problem& problem, int64_t n, FirstTaps<A, K> across)
      : across_(across), row_bytes_(problem.masks.stride[2] * sizeof(T)) {
    const char* const mask = reinterpret_cast<const char*>(problem.mask<T>(n));
    const size_t cell_bytes = problem.masks.stride[3] * sizeof(T);
    unrolled<K>(K, [&](int k) { cells_[k] = mask + unsigned(across.cell[k]) * cell_bytes; });
  }

  // Mask row `row`, resized across.
  __device__ __forceinline__ A operator[](unsigned row) const {
    A values[K];
    unrolled<K>(K, [&](int k) {
      values[k] = A(*reinterpret_cast<const T*>(cells_[k] + row * row_bytes_));
    });
    return weighted_sum<K>(across_.weight, [&](int k) { return values[k]; });
  }

 private:
  FirstTaps<A, K> across_;
  size_t row_bytes_;
  const char* cells_[K];
};

// Each thread fills its column of `tile.staged`. A batch of rows is loaded before any is stored, so
// that the loads wait for memory together.
template <class T, int K, class A>
__device__ __forceinline__ void stage(const Column<T, K>& column, Range rows, Tile<A, K>& tile) {
  constexpr int kBatch = kLoadsInFlight / K;
  static_assert(kStagedRows % kBatch == 0);
#pragma unroll 1
  for (int first = 0; first < rows.size(); first += kBatch) {
    A values[kBatch];
    unrolled<kBatch>(
        kBatch, [&](int i) { values[i] = column[std::min(rows.begin + first + i, rows.end - 1)]; });
    unrolled<kBatch>(
        kBatch, [&](int i) { tile.staged[(first + i) * kTileColumns + threadIdx.x] = values[i]; });
  }
}

// The lane's pixels of the tile's row y, a byte each. The staged rows start at `first_row`.
template <class A, int K>
__device__ __forceinline__ unsigned mix(const Tile<A, K>& tile, int first_row, int y, A threshold) {
  const FirstTaps<A, K> down = tile.down[y];
  const int origin = lane_index() * kPixelsPerLane - first_row * kTileColumns;
  A logits[kPixelsPerLane] = {};
  unrolled<K>(K, [&](int k) {
    // This is `weighted_sum`, but a row without weight is not even read.
    const A weight = down.weight[k];
    if (k > 0 && weight == 0) return;
    const auto row =
        load_vector<kPixelsPerLane>(tile.staged + (origin + down.cell[k] * kTileColumns));
    unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
      logits[i] = k == 0 ? weight * row.item[i] : multiply_add(weight, row.item[i], logits[i]);
    });
  });
  unsigned pixels = 0;
  unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
    if (logits[i] > threshold) pixels |= 1 << 8 * i;
  });
  return pixels;
}

// Writes the first `count` of a warp's pixels as aligned words, wherever `run` starts.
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

template <class T, int K>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 4 : 6)
    resize(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  Tile<A, K>& tile = *shared_memory<Tile<A, K>>();
  const int width = params.axes.across.pixels(), thread = threadIdx.x;
  const auto [tile_y, tile_x] = params.by_tiles_across(blockIdx.x);
  const int top = tile_y * params.tile_rows, left = tile_x * kTileColumns;
  const int rows = std::min(params.tile_rows, params.axes.down.pixels() - top);
  const int columns = std::min(+kTileColumns, width - left);

  if (thread < rows) tile.down[thread] = FirstTaps<A, K>::of(params.axes.down.taps(top + thread));
  const auto across =
      FirstTaps<A, K>::of(params.axes.across.taps(std::min(left + thread, width - 1)));
  __syncthreads();
  const Range mask_rows{tile.down[0].cell[0], tile.down[rows - 1].last_cell() + 1};

  for (int64_t n = blockIdx.y; n < params.problem.count(); n += gridDim.y) {
    const Column<T, K> column(params.problem, n, across);
    bool* const corner = params.problem.image_row(n, top) + left;
    if (mask_rows.size() > kStagedRows) {
      // The mask shrinks so much that its rows are not shared, so each pixel reads its own cells.
#pragma unroll 2
      for (int y = 0; y < rows && thread < columns; ++y) {
        const FirstTaps<A, K> down = tile.down[y];
        A values[K];
        unrolled<K>(K, [&](int k) { values[k] = column[down.cell[k]]; });
        corner[y * width + thread] =
            weighted_sum<K>(down.weight, [&](int k) { return values[k]; }) > params.threshold;
      }
      continue;
    }
    if (n != blockIdx.y) __syncthreads();  // The last mask's rows may still be being read.
    if (thread < columns) stage(column, mask_rows, tile);
    __syncthreads();
    bool* run = corner + warp_index() * width;
#pragma unroll 2
    for (int y = warp_index(); y < rows; y += kWarps, run += kWarps * width) {
      store_run(run, columns, mix(tile, mask_rows.begin, y, params.threshold));
    }
  }
}

// The height of a tile. The kernel is right with any, and quickest if the mask rows can be staged.
int choose_tile_rows(const Problem& problem, int64_t tiles_across) {
  const int64_t height = problem.images.size[2];
  const double first_scale = double(problem.masks.size[2]) / problem.down.padded;
  const double scale = first_scale * problem.down.kept / double(height);
  // Beyond a tile's first and last rows, each resize reaches up to one more row of its input.
  const double reach = 2 + (problem.down.kept == height ? 0 : 2 * first_scale);
  const double staged = (kStagedRows - reach) / scale;
  const double spread = double(problem.count() * tiles_across * height) / kEnoughTiles;
  const int most = clamp_to_int(std::min(staged, spread), kMinTileRows, kMaxTileRows);
  return int(ceil_div(height, ceil_div(height, most)));
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  const int64_t height = problem.images.size[2], width = problem.images.size[3];
  const int64_t tiles_across = ceil_div(width, kTileColumns);
  const int tile_rows = choose_tile_rows(problem, tiles_across);
  const auto start = [&]<class T, int K>() {
    using A = Acc<T>;
    launch(context, resize<T, K>, ceil_div(height, tile_rows) * tiles_across, problem.count(),
           kThreads, sizeof(Tile<A, K>),
           Params<A>{problem, Axes<A>(problem), A(problem.threshold), tile_rows,
                     Divisor(tiles_across)});
  };
  const bool is_single = problem.down.kept == height && problem.across.kept == width;
  dispatch_float(problem.masks.dtype, [&]<class T>() {
    if (is_single) return start.template operator()<T, kSingleTaps>();
    start.template operator()<T, kTaps>();
  });
}

}  // namespace pyops::resize_masks
