// RoIAlign backward on CUDA, as a gather. A block owns a tile of one map for a slab of channels.
// It visits the boxes that touch the tile in their order, sums in registers, and writes each
// element once: no floating-point atomics, no pass to zero the gradient, the same bits every run.
//
//   place_boxes   each box's geometry and footprint, and the range of boxes on each map
//   repack_grad   the incoming gradient as [box][bin][channel], unless it is so already
//   gather_tiles  all tiles of all levels
#include "common/cuda/kernel.cuh"
#include "roi_align/math.h"

namespace pyops::roi_align {
namespace {

using namespace cuda;

constexpr int kTile = 8;  // A warp has one row of the tile; a thread, that row for a few channels.
constexpr int kThreads = kTile * kWarp;
constexpr int kThreadChannels = 4;
constexpr int kSlab = kWarp * kThreadChannels;
constexpr int kBatch = kThreads / (2 * kTile);  // Boxes whose weights are worked out together.
constexpr int kWindow = 16;                     // Bins per axis whose weights are held at once.
constexpr int kBinsInFlight = 4;                // Bins loaded before the first is used.
constexpr int kRepackBins = 64;

struct Footprint {
  Range rows, columns;
  int image, level;
};

// The boxes on one map are among [first, box_count - after). Both start at their largest value.
struct BoxRange {
  unsigned first, after;
};

template <class T>
struct Params {
  Problem problem;
  Region<Acc<T>>* regions;  // [K]
  Footprint* footprints;    // [K]
  BoxRange* ranges;         // [levels][N]
  View grad;                // problem.pooled with channel vectors, padded with zeros.
  // Tiles are numbered from the coarsest level, whose tiles meet the most boxes and so start first.
  int64_t first_tile[kMaxLevels];
  int64_t tiles;
};

template <class T>
__global__ void __launch_bounds__(kThreads) place_boxes(const __grid_constant__ Params<T> params) {
  const Problem& problem = params.problem;
  const int k = blockIdx.x * kThreads + threadIdx.x;
  if (k >= problem.box_count()) return;
  const auto region = locate<Acc<T>>(problem, k, [](const WrongValue&) {});
  params.regions[k] = region;
  params.footprints[k] = {region.y.footprint(problem.bins_y()),
                          region.x.footprint(problem.bins_x()), region.image, region.level};
  if (!region.valid()) return;
  BoxRange& range = params.ranges[region.level * problem.images() + region.image];
  atomicMin(&range.first, unsigned(k));
  atomicMin(&range.after, unsigned(problem.box_count() - 1 - k));
}

template <class T>
using RepackStage = T[kWarp][kRepackBins + 1];

template <class T>
__global__ void __launch_bounds__(kThreads) repack_grad(const __grid_constant__ Params<T> params) {
  const Problem& problem = params.problem;
  const int bins_x = problem.bins_x(), bins = problem.bins_y() * bins_x;
  const int padded = int(params.grad.size[1]);
  RepackStage<T>& stage = *shared_memory<RepackStage<T>>();

  for (int64_t slab = int64_t(blockIdx.y) * kWarp; slab < padded;
       slab += int64_t(gridDim.y) * kWarp) {
    for (int first = 0; first < bins; first += kRepackBins) {
      const int count = std::min(bins - first, +kRepackBins);
      for (int bin = lane_index(); bin < count; bin += kWarp) {
        const int i = (first + bin) / bins_x, j = (first + bin) % bins_x;
#pragma unroll
        for (int step = 0; step < kWarp; step += kTile) {
          const int c = step + warp_index();
          stage[c][bin] = slab + c < problem.channels()
                              ? *problem.pooled.at<T>(blockIdx.x, slab + c, i, j)
                              : T(0.0f);
        }
      }
      __syncthreads();
      for (int bin = warp_index(); bin < count && slab + lane_index() < padded; bin += kTile) {
        *params.grad.template at<T>(blockIdx.x, slab + lane_index(), 0, first + bin) =
            stage[lane_index()][bin];
      }
      __syncthreads();  // The next pass overwrites the stage.
    }
  }
}

// One box's weights on the tile, for a window of its bins.
template <class A>
struct Weights {
  Vector<A, kTile> across[kWindow];
  A down[kWindow][kTile];
  Range bin_rows[kTile];  // Each tile row has a window of its own.
  Range bin_columns;
  int box;
};

template <class A>
struct Shared {
  union {
    Weights<A> weights[kBatch];
    A stage[kTile][kWarp][kTile + 1];  // For the final transposition; padded against conflicts.
  };
  int hits[kThreads];
  int hits_by_warp[kTile];
};

struct Tile {
  int level, image, y, x;
};

template <class T>
__device__ __forceinline__ Tile find_tile(const Params<T>& params, int64_t number) {
  int level = 0;
  while (number < params.first_tile[level]) ++level;
  const View& map = params.problem.level[level].map;
  const int across = ceil_div(int(map.size[3]), kTile), down = ceil_div(int(map.size[2]), kTile);
  number -= params.first_tile[level];
  const int64_t row = number / across;
  return {level, int(row / down), int(row % down) * kTile, int(number - row * across) * kTile};
}

// Lists, in order, the boxes among the kThreads from `first` on that touch the tile.
template <class T>
__device__ __forceinline__ int find_hits(const Params<T>& params, const Tile& tile, int first,
                                         int end, Shared<Acc<T>>& shared) {
  const int k = first + threadIdx.x;
  bool hit = false;
  if (k < end) {
    const Footprint box = params.footprints[k];
    hit = box.level == tile.level && box.image == tile.image &&
          !box.rows.intersect({tile.y, tile.y + kTile}).empty() &&
          !box.columns.intersect({tile.x, tile.x + kTile}).empty();
  }
  const unsigned votes = __ballot_sync(kAllLanes, hit);
  if (lane_index() == 0) shared.hits_by_warp[warp_index()] = __popc(votes);
  __syncthreads();
  int before = __popc(votes & ((1u << lane_index()) - 1)), total = 0;
#pragma unroll
  for (int warp = 0; warp < kTile; ++warp) {
    if (warp < warp_index()) before += shared.hits_by_warp[warp];
    total += shared.hits_by_warp[warp];
  }
  if (hit) shared.hits[before] = k;
  __syncthreads();
  return total;
}

template <class A>
using Sums = A[kTile][kThreadChannels];

// Adds one window of one box to this thread's row of the tile. All branches are the same across
// the warp. Zero weights are skipped, so an infinite gradient reaches only the pixels it belongs
// to.
template <class T, class A>
__device__ __forceinline__ void add_window(const View& grad, int channel, const Weights<A>& weights,
                                           Sums<A>& sums) {
  const Range rows = weights.bin_rows[warp_index()], columns = weights.bin_columns;
  for (int i = 0; i < rows.size(); ++i) {
    const A down = weights.down[i][warp_index()];
    if (down == 0) continue;
    const T* const source = grad.at<T>(weights.box, channel, rows.begin + i, columns.begin);
    for (int first = 0; first < columns.size(); first += kBinsInFlight) {
      Vector<T, kThreadChannels> bin[kBinsInFlight];
#pragma unroll
      for (int j = 0; j < kBinsInFlight; ++j) {
        bin[j] = load_vector<kThreadChannels>(source + std::min(first + j, columns.size() - 1) *
                                                           grad.stride[3]);
      }
#pragma unroll
      for (int j = 0; j < kBinsInFlight; ++j) {
        if (first + j >= columns.size()) break;
        const Vector<A, kTile> across = weights.across[first + j];
        A value[kThreadChannels];
#pragma unroll
        for (int c = 0; c < kThreadChannels; ++c) value[c] = down * A(bin[j].item[c]);
#pragma unroll
        for (int x = 0; x < kTile; ++x) {
          if (across.item[x] == 0) continue;
#pragma unroll
          for (int c = 0; c < kThreadChannels; ++c) {
            sums[x][c] = multiply_add(across.item[x], value[c], sums[x][c]);
          }
        }
      }
    }
  }
}

// Adds `count` boxes to the tile. First each thread works out the weights of one box on one row or
// column of the tile; then each warp runs through all the boxes with no barrier between them.
template <class T, class A>
__device__ __forceinline__ void add_batch(const Params<T>& params, const Tile& tile, int channel,
                                          const int* boxes, int count, Shared<A>& shared,
                                          Sums<A>& sums) {
  const int slot = threadIdx.x / (2 * kTile), offset = threadIdx.x % kTile;
  const bool across = threadIdx.x / kTile % 2;
  const int pixel = (across ? tile.x : tile.y) + offset;

  bool more_rows = true;
  for (int row_pass = 0; more_rows; ++row_pass) {
    bool more_columns = true;
    for (int column_pass = 0; more_columns; ++column_pass) {
      bool more = false;
      if (slot < count) {
        const Region<A>& region = params.regions[boxes[slot]];
        const Axis<A> axis = across ? region.x : region.y;
        Range bins =
            axis.bins_touching(across ? Range{tile.x, tile.x + kTile} : Range{pixel, pixel + 1},
                               across ? params.problem.bins_x() : params.problem.bins_y());
        bins.begin = std::min(bins.begin + (across ? column_pass : row_pass) * kWindow, bins.end);
        more = bins.size() > kWindow;
        if (more) bins.end = bins.begin + kWindow;

        Weights<A>& weights = shared.weights[slot];
        for (int i = 0; i < bins.size(); ++i) {
          A found = 0;
          axis.for_each_tap(bins.begin + i, {pixel, pixel + 1},
                            [&](int, A weight) { found = weight; });
          (across ? weights.across[i].item[offset] : weights.down[i][offset]) = found;
        }
        if (!across) {
          weights.bin_rows[offset] = bins;
        } else if (offset == 0) {
          weights.bin_columns = bins;
          weights.box = boxes[slot];
        }
      }
      more_columns = __syncthreads_or(more && across);
      if (channel < params.problem.channels()) {
        for (int i = 0; i < count; ++i)
          add_window<T>(params.grad, channel, shared.weights[i], sums);
      }
      more_rows = __syncthreads_or(more && !across);  // Also frees the weights for the next pass.
    }
  }
}

// Writes this warp's row of the tile for the channels from `slab` on.
template <class T, class A>
__device__ __forceinline__ void write_row(const View& map, const Tile& tile, int slab,
                                          Shared<A>& shared, const Sums<A>& sums) {
  const int y = tile.y + warp_index(), width = int(map.size[3]) - tile.x;
  if (y >= map.size[2]) return;
  const int channels = int(map.size[1]) - slab;
  T* const row = map.at<T>(tile.image, slab, y, tile.x);

  if (map.stride[1] == 1 && map.size[1] % kThreadChannels == 0) {
    const int channel = lane_index() * kThreadChannels;
#pragma unroll
    for (int x = 0; x < kTile; ++x) {
      Vector<T, kThreadChannels> pixel;
#pragma unroll
      for (int c = 0; c < kThreadChannels; ++c) pixel.item[c] = T(sums[x][c]);
      if (x < width && channel < channels) store_vector(row + x * map.stride[3] + channel, pixel);
    }
    return;
  }
  // Transposed, so that neighbouring lanes write neighbouring pixels: whole 32-byte sectors.
  auto& stage = shared.stage[warp_index()];
#pragma unroll
  for (int c = 0; c < kThreadChannels; ++c) {
#pragma unroll
    for (int x = 0; x < kTile; ++x) stage[lane_index()][x] = sums[x][c];
    __syncwarp();
    const int x = lane_index() % kTile;
    for (int owner = lane_index() / kTile; owner < kWarp; owner += kWarp / kTile) {
      const int channel = owner * kThreadChannels + c;
      if (x < width && channel < channels) {
        row[channel * map.stride[1] + x * map.stride[3]] = T(stage[owner][x]);
      }
    }
    __syncwarp();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    gather_tiles(const __grid_constant__ Params<T> params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  Shared<A>& shared = *shared_memory<Shared<A>>();

  for (int64_t number = blockIdx.x; number < params.tiles; number += gridDim.x) {
    const Tile tile = find_tile(params, number);
    const BoxRange range = params.ranges[tile.level * problem.images() + tile.image];
    const bool any = range.first < unsigned(problem.box_count());
    const int begin = any ? range.first : 0, end = any ? problem.box_count() - range.after : 0;

    for (int slab = blockIdx.y * kSlab; slab < problem.channels(); slab += gridDim.y * kSlab) {
      Sums<A> sums = {};
      for (int first = begin; first < end; first += kThreads) {
        const int hits = find_hits(params, tile, first, end, shared);
        for (int i = 0; i < hits; i += kBatch) {
          add_batch(params, tile, slab + lane_index() * kThreadChannels, shared.hits + i,
                    std::min(hits - i, +kBatch), shared, sums);
        }
      }
      write_row<T>(problem.level[tile.level].map, tile, slab, shared, sums);
      __syncthreads();  // The stage shares its memory with the next tile's weights.
    }
  }
}

template <class T>
void spread(const Problem& problem, Context& context) {
  const int boxes = problem.box_count();
  const int64_t maps = problem.levels * problem.images();
  Params<T> params{problem,
                   context.scratch<Region<Acc<T>>>(boxes),
                   context.scratch<Footprint>(boxes),
                   context.scratch<BoxRange>(maps),
                   problem.pooled,
                   {},
                   0};
  for (int level = problem.levels - 1; level >= 0; --level) {
    const View& map = problem.level[level].map;
    params.first_tile[level] = params.tiles;
    params.tiles += map.size[0] * ceil_div(map.size[2], kTile) * ceil_div(map.size[3], kTile);
  }

  fill_bytes(context, params.ranges, 0xff, maps * sizeof(BoxRange));
  launch(context, place_boxes<T>, ceil_div(boxes, kThreads), 1, kThreads, 0, params);
  if (!has_channel_vectors<T, kThreadChannels>(problem.pooled)) {
    const int64_t padded = ceil_div(problem.channels(), kThreadChannels) * kThreadChannels;
    const int64_t row = problem.bins_x() * padded, box = problem.bins_y() * row;
    params.grad = {context.scratch<T>(boxes * box),
                   {boxes, padded, problem.bins_y(), problem.bins_x()},
                   {box, 1, row, padded},
                   problem.pooled.dtype};
    launch(context, repack_grad<T>, boxes, ceil_div(padded, kWarp), kThreads,
           sizeof(RepackStage<T>), params);
  }
  static_assert(sizeof(Shared<Acc<T>>) <= kMaxSharedBytes);
  launch(context, gather_tiles<T>, params.tiles, ceil_div(problem.channels(), kSlab), kThreads,
         sizeof(Shared<Acc<T>>), params);
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.pooled.dtype, [&]<class T>() { spread<T>(problem, context); });
}

}  // namespace pyops::roi_align
