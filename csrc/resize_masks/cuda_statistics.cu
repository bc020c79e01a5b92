// Mask statistics on CUDA. A block sums one tile of a few masks, and resizes only those whose cells
// reach the lowest threshold there. A second kernel adds up each mask's tiles in a fixed order.
#include "resize_masks/cuda_tile.cuh"
#include "resize_masks/statistics.h"

namespace pyops::resize_masks {
namespace {

// The most blocks for each SM with which the float kernel spills no registers.
template <int K>
constexpr int kMinBlocks = K == kSingleTaps ? 6 : 5;

template <class A>
struct Params {
  Tiling<A> tiling;
  Thresholds<A> thresholds;
  Statistics results;
  int masks_per_block, tiles;
  Totals* tile_totals;  // [mask][tile].
};

template <class A, int K>
struct Shared {
  TileMemory<A, K> tile;
  Totals warp_totals[kMaxMasksPerBlock][kWarps];
  unsigned votes[kWarps];
};

// The sum over the lanes, in a fixed order.
__device__ __forceinline__ Totals warp_total(Totals totals) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto other = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    totals.add({other(totals.score), other(totals.area), other(totals.loose_area),
                other(totals.strict_area), other(totals.left), other(totals.top),
                other(totals.right), other(totals.bottom)});
  }
  return totals;
}

// The totals of the lane's pixels of the staged mask.
template <class A, int K>
__device__ __forceinline__ Totals measure_lane(const TileResizer<A, K>& resizer, const Window& tile,
                                               const Thresholds<A>& thresholds) {
  Totals totals;
  A score = 0;
  // These small counts are exact as floats, whose conditional addition is one instruction.
  float column_areas[kPixelsPerLane] = {}, loose_area = 0, strict_area = 0;
#pragma unroll 2
  for (int row = warp_index(); row < tile.rows.size(); row += kWarps) {
    const auto logits = resizer.logits(row);
    const A highest = std::fmax(std::fmax(logits.item[0], logits.item[1]),
                                std::fmax(logits.item[2], logits.item[3]));
    if (!(highest > thresholds.loose)) continue;
    if (highest > thresholds.plain) totals.include_row(tile.rows.begin + row);
    unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
      const A logit = logits.item[i], probability = sigmoid(logit);
      if (logit > thresholds.loose) ++loose_area;
      if (logit > thresholds.strict) ++strict_area;
      if (logit > thresholds.plain) ++column_areas[i], score += probability;
    });
  }
  totals.score = score, totals.loose_area = int(loose_area), totals.strict_area = int(strict_area);
  unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
    totals.area += int(column_areas[i]);
    if (column_areas[i] > 0) {
      totals.include_column(tile.columns.begin + lane_index() * kPixelsPerLane + i);
    }
  });
  return totals;
}

template <class A, int K>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 8 ? 2 : kMinBlocks<K>)
    measure_tiles(const __grid_constant__ Params<A> params) {
  Shared<A, K>& shared = *shared_memory<Shared<A, K>>();
  const Window tile = params.tiling.tile(blockIdx.x);
  const TileResizer<A, K> resizer(params.tiling, shared.tile, tile.columns.begin, tile);
  resizer.blank_other_columns();
  const int count = int(params.tiling.problem.count()), step = params.masks_per_block;
  for (int first = blockIdx.y * step; first < count; first += gridDim.y * step) {
    const Range masks{first, std::min(first + step, count)};
    const unsigned present = find_present(resizer, masks, params.thresholds.loose, shared.votes);
    for (unsigned waiting = present; waiting; waiting &= waiting - 1) {
      const int i = __ffs(waiting) - 1;
      resizer.stage(first + i);
      const Totals totals = warp_total(measure_lane(resizer, tile, params.thresholds));
      if (lane_index() == 0) shared.warp_totals[i][warp_index()] = totals;
      __syncthreads();
    }
    if (const int i = threadIdx.x; i < masks.size()) {
      Totals totals;
      if (present >> i & 1) {
        unrolled<kWarps>(kWarps, [&](int warp) { totals.add(shared.warp_totals[i][warp]); });
      }
      params.tile_totals[int64_t(first + i) * params.tiles + blockIdx.x] = totals;
    }
    __syncthreads();  // Before the next masks' votes.
  }
}

// A block takes a mask.
template <class A>
__global__ void __launch_bounds__(kThreads, 4) add_tiles(const __grid_constant__ Params<A> params) {
  Totals* const warp_totals = shared_memory<Totals>();
  const Totals* const tile_totals = params.tile_totals + int64_t(blockIdx.x) * params.tiles;
  Totals totals;
#pragma unroll 2
  for (int tile = threadIdx.x; tile < params.tiles; tile += blockDim.x) {
    totals.add(tile_totals[tile]);
  }
  totals = warp_total(totals);
  if (lane_index() == 0) warp_totals[warp_index()] = totals;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < int(blockDim.x) / kWarp; ++warp) totals.add(warp_totals[warp]);
  totals.write<A>(params.results, blockIdx.x);
}

}  // namespace

void measure_masks(const Problem& problem, const Statistics& statistics, Context& context) {
  const int masks_per_block = choose_masks_per_block(problem);
  const int64_t blocks_per_tile = ceil_div(problem.count(), masks_per_block);
  dispatch_tile(problem, [&]<class A, int K>() {
    const Tiling<A> tiling(problem, blocks_per_tile);
    const Params<A> params{
        tiling,         {problem.threshold, statistics.stability_offset},
        statistics,     masks_per_block,
        tiling.tiles(), context.scratch<Totals>(problem.count() * tiling.tiles())};
    launch(context, measure_tiles<A, K>, params.tiles, blocks_per_tile, kThreads,
           sizeof(Shared<A, K>), params);
    launch(context, add_tiles<A>, problem.count(), 1, params.tiles > kWarp ? kThreads : kWarp,
           kWarps * sizeof(Totals), params);
  });
}

}  // namespace pyops::resize_masks
