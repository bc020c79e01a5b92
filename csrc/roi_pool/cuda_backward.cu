// RoIPool's backward pass on CUDA. A block owns one tile for one slab of channels, and splits the
// bins that touch the tile between its threads. Each thread accumulates into a private copy of the
// tile in shared memory. The copies are then summed in a fixed order, so there are no atomics.
#include <bit>
#include <climits>

#include "common/cuda/byte_offset.cuh"
#include "common/cuda/scan.cuh"
#include "roi_pool/cuda_sources.cuh"
#include "roi_pool/math.h"

namespace pyops::roi_pool {
namespace {

using namespace cuda;

constexpr int kTileHeight = 8, kTileWidth = 8, kTilePixels = kTileHeight * kTileWidth;
constexpr int kBinsInFlight = 16, kBinsPerTest = 4;
constexpr int kPlaceThreads = 128;
constexpr int kWantedBlocks = 2048, kManyBinsPerTile = 64, kMinNarrowedSlab = 4;

// The warps in a block: as many as have room for their copies of the tile in shared memory.
template <class A>
constexpr int kWarps = 16 / sizeof(A);

// Maps pixels back to bins, along one axis of a box.
struct InverseAxis {
  int start;
  float bins_per_pixel;

  // The bins that touch `pixels`, and sometimes one more. The slack covers the rounding errors here
  // and in Axis.
  __device__ __forceinline__ Range bins_near(Range pixels, int bins) const {
    constexpr float kSlack = 0x1p-20f;
    const float low = float(pixels.begin - start) * bins_per_pixel * (1 - kSlack);
    const float high = float(pixels.end - start) * bins_per_pixel * (1 + kSlack);
    const auto limit = [&](float bin) { return fminf(fmaxf(bin, 0), float(bins)); };
    return {int(std::floor(limit(low))), int(std::ceil(limit(high)))};
  }
};

struct alignas(16) Placement {
  InverseAxis y, x;
};

struct Params {
  Problem problem;
  Placement* placements;  // For each box.
  int* images;            // For each box. Negative if it has no gradient.
  int slab_shift;         // A slab has 2^slab_shift channels.
  int boxes_per_round;    // The boxes that a warp takes at once.
  int64_t slabs;
  Divisor by_width, by_tiles_across;
};

template <class A>
__global__ void __launch_bounds__(kPlaceThreads)
    place_boxes(const __grid_constant__ Params params) {
  const int k = blockIdx.x * kPlaceThreads + threadIdx.x;
  if (k >= params.problem.boxes.size[0]) return;
  const Region<A> region = locate<A>(params.problem, k, [](const WrongValue&) {});
  params.placements[k] = {{region.y.start, 1 / float(region.y.step)},
                          {region.x.start, 1 / float(region.x.step)}};
  params.images[k] = region.image;
}

struct Tile {
  int64_t first_channel;
  int image, channels;
  Range rows, columns;
};

// The byte offsets of a bin's first channel in `sources` and in the pooled gradient.
struct alignas(16) BinOffsets {
  uint64_t source, gradient;
};

template <class A>
struct alignas(16) WarpMemory {
  A sums[kTilePixels][kWarp];  // Each lane's sums are in one bank, so lanes never conflict.
  BinOffsets bins[kWarp];
};

// The bins of up to 32 boxes that meet a tile, numbered box by box. Each lane holds one box.
struct BinList {
  Range rows, columns;  // The bins of this lane's box.
  int end;              // One past the number of this lane's last bin: an inclusive scan.

  __device__ __forceinline__ BinList(Range bin_rows, Range bin_columns)
      : rows(bin_rows),
        columns(bin_columns),
        end(warp_inclusive_sum(rows.size() * columns.size())) {}

  __device__ __forceinline__ int size() const { return __shfl_sync(kAllLanes, end, kWarp - 1); }

  struct Entry {
    int lane, i, j;
  };

  // Finds bin `number` by binary search over the lanes. The whole warp must call it.
  __device__ __forceinline__ Entry operator[](int number) const {
    int lane = 0;
    for (int step = kWarp / 2; step > 0; step /= 2) {
      if (__shfl_sync(kAllLanes, end, lane + step - 1) <= number) lane += step;
    }
    const auto from_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    const unsigned within = number - from_lane(end - rows.size() * columns.size());
    const unsigned width = from_lane(columns.size());
    return {lane, from_lane(rows.begin) + int(within / width),
            from_lane(columns.begin) + int(within % width)};
  }
};

// Adds the gradients of the first `count` of `memory.bins`, where their sources lie in the tile. If
// the slab is narrower than a warp, each group of lanes takes other bins.
template <class T, class A>
__device__ __forceinline__ void add_bins(const Params& params, const Tile& tile, int count,
                                         WarpMemory<A>& memory) {
  const Problem& problem = params.problem;
  const int group = lane_index() >> params.slab_shift, groups = kWarp >> params.slab_shift;
  const int channel = lane_index() - (group << params.slab_shift);
  if (channel >= tile.channels) return;
  const int* const sources = problem.sources + tile.first_channel + channel;
  const T* const gradients = problem.pooled.at<T>(0, tile.first_channel + channel);
  const int width = int(problem.map.size[3]);
  const unsigned corner = tile.rows.begin * width + tile.columns.begin;
  const unsigned end_offset = kTileHeight * width;
  A* const sums = &memory.sums[0][lane_index()];
  for (int done = 0; done < count; done += kBinsInFlight * groups) {
    // Calls f(b) for each bin in flight. The count is tested once for every kBinsPerTest bins, so a
    // short batch ends early without a branch for each.
    const auto for_batch = [&](auto f) {
      unrolled<kBinsInFlight / kBinsPerTest>(kBinsInFlight, [&](int part) {
        if (part > 0 && done + part * kBinsPerTest * groups >= count) return;
        unrolled<kBinsPerTest>(kBinsPerTest, [&](int b) { f(part * kBinsPerTest + b); });
      });
    };
    int source[kBinsInFlight];
    T gradient[kBinsInFlight];
    for_batch([&](int b) {
      source[b] = -1, gradient[b] = {};
      if (const int number = done + b * groups + group; number < count) {
        const BinOffsets offsets = memory.bins[number];
        source[b] = *add_bytes(sources, offsets.source);
        gradient[b] = *add_bytes(gradients, offsets.gradient);
      }
    });
    for_batch([&](int b) {
      // The subtraction is unsigned, so a source before the tile wraps round and fails the same
      // test as one after it.
      const unsigned offset = source[b] - corner;
      const auto [y, x] = params.by_width(int(offset & INT_MAX));
      const unsigned slot = (unsigned(y) * kTileWidth + x) * kWarp;
      if (offset < end_offset && x < kTileWidth) sums[slot] += A(gradient[b]);
    });
  }
}

// Accumulates this warp's share of the boxes. Consecutive boxes often overlap the same tiles, so
// they go to different warps to balance the load.
template <class T, class A>
__device__ __forceinline__ void add_boxes(const Params& params, const Tile& tile,
                                          WarpMemory<A>& memory) {
  const Problem& problem = params.problem;
  const View& pooled = problem.pooled;
  const int boxes = int(problem.boxes.size[0]);
  for (int first = warp_index(); first < boxes; first += params.boxes_per_round * kWarps<A>) {
    const int k = first + lane_index() * kWarps<A>;
    // Both loads are unconditional, so that they overlap.
    const Placement placement = params.placements[std::min(k, boxes - 1)];
    const int image = params.images[std::min(k, boxes - 1)];
    const bool is_in_image =
        (image == tile.image) & (lane_index() < params.boxes_per_round) & (k < boxes);
    if (!__any_sync(kAllLanes, is_in_image)) continue;
    const Range rows = placement.y.bins_near(tile.rows, int(pooled.size[2]));
    const BinList list(is_in_image ? rows : Range{},
                       placement.x.bins_near(tile.columns, int(pooled.size[3])));
    const int size = list.size();
    for (int done = 0; done < size; done += kWarp) {
      const auto [lane, i, j] = list[std::min(done + lane_index(), size - 1)];
      const int box = first + lane * kWarps<A>;
      memory.bins[lane_index()] = {
          source_offset(problem, box, i * int(pooled.size[3]) + j) * sizeof(int),
          (box * pooled.stride[0] + i * pooled.stride[2] + j * pooled.stride[3]) * sizeof(T)};
      __syncwarp();
      add_bins<T>(params, tile, std::min(size - done, +kWarp), memory);
      __syncwarp();
    }
  }
}

// Adds up the copies of the tile, and writes it. The whole block calls it.
template <class T, class A>
__device__ __forceinline__ void write_tile(const Params& params, const Tile& tile,
                                           const WarpMemory<A>* warps) {
  constexpr int kRows = kTileHeight / kWarps<A>, kWarpPixels = kRows * kTileWidth;
  const View& map = params.problem.map;
  Vector<A, kWarpPixels> totals;
  unrolled<kWarpPixels>(kWarpPixels, [&](int i) {
    const int pixel = warp_index() * kWarpPixels + i;
    totals.item[i] = warps[0].sums[pixel][lane_index()];
    for (int warp = 1; warp < kWarps<A>; ++warp)
      totals.item[i] += warps[warp].sums[pixel][lane_index()];
  });
  for (int distance = 1 << params.slab_shift; distance < kWarp; distance *= 2) {
    for (A& total : totals.item) total += __shfl_xor_sync(kAllLanes, total, distance);
  }

  T* const corner = map.at<T>(tile.image, tile.first_channel, tile.rows.begin, tile.columns.begin);
  if (map.stride[1] == 1) {
    const int top = warp_index() * kRows;
    unrolled<kRows>(lane_index() < tile.channels ? tile.rows.size() - top : 0, [&](int y) {
      T* const row = corner + (top + y) * map.stride[2] + lane_index();
      unrolled<kTileWidth>(tile.columns.size(), [&](int x) {
        row[x * map.stride[3]] = T(totals.item[y * kTileWidth + x]);
      });
    });
    return;
  }

  // Transpose through shared memory, so that neighbouring lanes store neighbouring pixels. The
  // padding avoids bank conflicts.
  constexpr int kPitch = kTilePixels + Vector<A>::kSize,
                kChannelsPerStep = kWarps<A> * kWarp / kTilePixels;
  A* const planes = shared_memory<A>();
  __syncthreads();
  *aligned_cast<Vector<A, kWarpPixels>>(planes + lane_index() * kPitch +
                                        warp_index() * kWarpPixels) = totals;
  __syncthreads();
  const int pixel = threadIdx.x % kTilePixels, y = pixel / kTileWidth, x = pixel % kTileWidth;
  if (y >= tile.rows.size() || x >= tile.columns.size()) return;
  const int first = threadIdx.x / kTilePixels;
  T* target = corner + first * map.stride[1] + y * map.stride[2] + x * map.stride[3];
#pragma unroll 4
  for (int c = first; c < tile.channels;
       c += kChannelsPerStep, target += kChannelsPerStep * map.stride[1]) {
    *target = T(planes[c * kPitch + pixel]);
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps<Acc<T>>* kWarp, 6)
    gather_tiles(const __grid_constant__ Params params) {
  using A = Acc<T>;
  const View& map = params.problem.map;
  WarpMemory<A>* const warps = shared_memory<WarpMemory<A>>();
  WarpMemory<A>& memory = warps[warp_index()];
  const auto [down, across] = params.by_tiles_across(blockIdx.x);
  const int top = down * kTileHeight, left = across * kTileWidth;
  for (int64_t index = blockIdx.y; index < map.size[0] * params.slabs; index += gridDim.y) {
    const int64_t first_channel = index % params.slabs << params.slab_shift;
    const Tile tile{first_channel,
                    int(index / params.slabs),
                    int(std::min<int64_t>(map.size[1] - first_channel, 1 << params.slab_shift)),
                    {top, std::min(top + kTileHeight, int(map.size[2]))},
                    {left, std::min(left + kTileWidth, int(map.size[3]))}};
    using Zeros = Vector<A>;
    for (int i = lane_index(); i < int(sizeof(memory.sums) / sizeof(Zeros)); i += kWarp) {
      aligned_cast<Zeros>(&memory.sums[0][0])[i] = {};
    }
    __syncwarp();
    add_boxes<T>(params, tile, memory);
    __syncthreads();
    write_tile<T>(params, tile, warps);
    __syncthreads();
  }
}

// A slab is as wide as a warp, unless there are fewer channels. Where a few tiles each have many
// bins, narrower slabs make more blocks, and each works on more bins at once.
int choose_slab_shift(const Problem& problem, int plane_tiles) {
  const int64_t channels = problem.map.size[1], tiles = problem.map.size[0] * plane_tiles;
  const bool is_crowded = problem.boxes.size[0] * problem.bins() >= kManyBinsPerTile * tiles;
  int slab = kWarp;
  while (slab / 2 >= channels) slab /= 2;
  while (is_crowded && slab > kMinNarrowedSlab && tiles * ceil_div(channels, slab) < kWantedBlocks)
    slab /= 2;
  return std::countr_zero(unsigned(slab));
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  const View& map = problem.map;
  const int64_t boxes = problem.boxes.size[0], across = ceil_div(map.size[3], kTileWidth);
  const int tiles = int(across * ceil_div(map.size[2], kTileHeight));
  const int slab_shift = choose_slab_shift(problem, tiles);
  const Params params{problem,
                      context.scratch<Placement>(boxes),
                      context.scratch<int>(boxes),
                      slab_shift,
                      std::min(kWarp, (INT_MAX - kWarp) / problem.bins()),
                      ceil_div(map.size[1], 1 << slab_shift),
                      Divisor(map.size[3]),
                      Divisor(across)};
  dispatch_float(map.dtype, [&]<class T>() {
    using A = Acc<T>;
    launch(context, place_boxes<A>, ceil_div(boxes, kPlaceThreads), 1, kPlaceThreads, 0, params);
    launch(context, gather_tiles<T>, tiles, map.size[0] * params.slabs, kWarps<A> * kWarp,
           kWarps<A> * sizeof(WarpMemory<A>), params);
  });
}

}  // namespace pyops::roi_pool
