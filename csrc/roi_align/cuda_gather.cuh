// What RoIAlign's backward kernels share: the jobs of their blocks, and the search for the boxes
// and bins that reach a job's pixels.
#pragma once

#include "roi_align/cuda_tiles.cuh"

namespace pyops::roi_align {

using cuda::kAllLanes, cuda::kWarp, cuda::lane_index, cuda::warp_index;

constexpr int kCrowdedRowThreads = 512 * 256;  // Added to each slab's for the crowded rows.
// Warps that share pixels take turns by box, or by bin if a box has this many.
constexpr int kManyBins = 100;

template <class A>
struct Params {
  Tiling<A> tiling;
  View grad;  // problem.pooled, or a copy in the layout that the kernel needs.
  int slabs;
};

// Which items of a series of lists are one taker's: every `step`-th, where `step` is a power of
// two.
struct Turns {
  int next, step;

  __device__ __forceinline__ Turns(bool shared, int taker, int takers)
      : next(shared ? taker : 0), step(shared ? takers : 1) {}

  // The turns go on from list to list, so that short lists do not all fall to the first takers.
  __device__ __forceinline__ void pass(int64_t items) { next = int((next - items) & (step - 1)); }
};

// The bins of one box that may reach some rows of a tile. A warp numbers the bins of 32 boxes in a
// row.
struct Patch {
  int64_t first_bin;
  int box, top, left, width;
};

struct Bin {
  int box, i, j;
};

// A crowded row or a whole tile, for one slab of channels.
struct Job {
  Tile tile;
  TileLoad load;
  Range rows;
  int slab;
  bool one_row;
};

template <int Warps>
struct Hits {
  int boxes[2 * Warps * kWarp];
  int by_warp[Warps];
};

__device__ __forceinline__ int votes_before_lane(unsigned votes) {
  return __popc(votes & ((1u << lane_index()) - 1));
}

// Adds to the `listed` hits, in order, the boxes that touch `rows` of the tile. Each thread tests
// one, from `first` on. Returns the new number of hits.
template <class A, int Warps>
__device__ __forceinline__ int find_hits(const Tiling<A>& tiling, const Tile& tile, Range rows,
                                         int first, int end, int listed, Hits<Warps>& hits) {
  const int k = first + threadIdx.x;
  bool hit = false;
  if (k < end) {
    const Footprint box = tiling.footprints[k];
    hit = (box.level == tile.level) & (box.image == tile.image) &
          !box.rows.intersect(rows).empty() &
          !box.columns.intersect({tile.x, tile.x + kTile}).empty();
  }
  const unsigned votes = __ballot_sync(kAllLanes, hit);
  if (lane_index() == 0) hits.by_warp[warp_index()] = __popc(votes);
  __syncthreads();
  int before = listed + votes_before_lane(votes), total = listed;
#pragma unroll
  for (int warp = 0; warp < Warps; ++warp) {
    if (warp < warp_index()) before += hits.by_warp[warp];
    total += hits.by_warp[warp];
  }
  if (hit) hits.boxes[before] = k;
  __syncthreads();
  return total;
}

// A range that holds every bin with a tap in `pixels`. Only the span of a bin's samples counts,
// which for a wide bin is much less than the bin.
template <class A>
__device__ __forceinline__ Range bins_near(const Axis<A>& axis, Range pixels, int bins) {
  const A width = std::fabs(axis.bin);
  // It covers the rounding here and in Axis.
  const A slack = (std::fabs(axis.start) + A(bins) * width + A(pixels.end)) * A(0x1p-19);
  const A reach = (width - width / axis.samples) / 2 + slack;  // From a bin's centre.
  const A bins_per_pixel = 1 / axis.bin;
  const A a = (A(pixels.begin - 1) - reach - axis.start) * bins_per_pixel;
  const A b = (A(pixels.end) + reach - axis.start) * bins_per_pixel;
  const int begin = clamp_to_int(std::ceil(std::min(a, b) - A(0.5)), 0, bins);
  return {begin, clamp_to_int(std::max(a, b) + A(0.5), begin, bins)};
}

// Each lane finds the patch of its box, if it has one, on kTile columns of `pixel_rows` from `x`
// on. Returns the number of bins in all the patches.
template <class A>
__device__ __forceinline__ int64_t find_patches(const Tiling<A>& tiling, int box, Range pixel_rows,
                                                int x, Patch* patches) {
  Range rows{}, columns{};
  if (box >= 0) {
    const Region<A> region = tiling.regions[box];
    rows = bins_near(region.y, pixel_rows, tiling.problem.bins_y());
    columns = bins_near(region.x, {x, x + kTile}, tiling.problem.bins_x());
  }
  const int bins = rows.size() * columns.size();
  int64_t end = bins;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, end, distance);
    if (lane_index() >= distance) end += earlier;
  }
  patches[lane_index()] = {end - bins, box, rows.begin, columns.begin, columns.size()};
  __syncwarp();
  return __shfl_sync(kAllLanes, end, kWarp - 1);
}

// Bin `number` of a warp's patches.
__device__ __forceinline__ Bin find_bin(const Patch* patch, int64_t number) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (patch[step].first_bin <= number) patch += step;
  }
  const unsigned bin = unsigned(number - patch->first_bin), width = patch->width;
  return {patch->box, int(patch->top + bin / width), int(patch->left + bin % width)};
}

// Calls f(job) for each of this block's jobs.
template <class A, class F>
__device__ __forceinline__ void for_each_job(const Params<A>& params, F f) {
  const Tiling<A>& tiling = params.tiling;
  for (int64_t job = blockIdx.x;; job += gridDim.x) {
    // Read anew for each job, so that it holds no registers meanwhile.
    const int64_t crowded_rows = int64_t(*tiling.crowded_count) * kTile;
    if (job >= (crowded_rows + tiling.tiles) * params.slabs) return;
    const int64_t part = job / params.slabs;
    const bool one_row = part < crowded_rows;
    const int64_t number = one_row ? tiling.crowded[part / kTile] : part - crowded_rows;
    const TileLoad load = tiling.loads[number];
    const Tile tile = tiling.tile_at(number);
    if (load.terms >= tiling.crowded_terms && !one_row) continue;

    const int y = tile.y + (one_row ? int(part % kTile) : 0);
    if (y >= tiling.problem.level[tile.level].map.size[2]) continue;
    f(Job{tile, load, {y, y + (one_row ? 1 : kTile)}, int(job - part * params.slabs), one_row});
  }
}

// Calls f(box, turns) with a box of the job for each lane, or -1, until this warp has had all its
// boxes, in order. `turns` says which of their bins are the warp's. The whole block takes part.
template <class A, int Warps, class F>
__device__ __forceinline__ void for_each_box(const Tiling<A>& tiling, const Job& job,
                                             bool warps_take_turns, Hits<Warps>& hits, F f) {
  const Problem& problem = tiling.problem;
  const bool many_bins = problem.bins_y() * problem.bins_x() >= kManyBins;
  Turns boxes(warps_take_turns && !many_bins, warp_index(), Warps);
  Turns bins(warps_take_turns && many_bins, warp_index(), Warps);
  for (int first = problem.box_count() - job.load.from_first; first < job.load.end;) {
    int count = 0;
    for (; first < job.load.end && count <= Warps * kWarp; first += Warps * kWarp) {
      count = find_hits(tiling, job.tile, job.rows, first, job.load.end, count, hits);
    }
    for (int start = boxes.next; start < count; start += kWarp * boxes.step) {
      const int hit = start + lane_index() * boxes.step;
      f(hit < count ? hits.boxes[hit] : -1, bins);
    }
    boxes.pass(count);
  }
}

// The terms from which a tile is crowded: one block would still be summing it after the others had
// ended. Splitting a tile adds instructions, so the bar is higher where the GPU has more to do.
inline int crowded_terms(const Problem& problem, int slabs) {
  constexpr int kLeast = 384, kMost = 1536, kBinsPerTerm = 32;
  const double bins = double(problem.box_count()) * problem.bins_y() * problem.bins_x() * slabs;
  return clamp_to_int(bins / kBinsPerTerm, kLeast, kMost);
}

// Places the boxes, and starts a kernel whose jobs have `slab` channels each.
template <class Shared, class A>
void gather(void (*kernel)(Params<A>), int threads, int slab, const Problem& problem,
            const View& grad, Context& context) {
  const int slabs = ceil_div(problem.channels(), slab);
  const Params<A> params{make_tiling<A>(problem, crowded_terms(problem, slabs), context), grad,
                         slabs};
  // Only the device knows how many rows are crowded. Blocks stride over any that they lack.
  const int64_t tiles = params.tiling.tiles;
  const int64_t parts = tiles + std::min<int64_t>(tiles * kTile, kCrowdedRowThreads / threads);
  static_assert(sizeof(Shared) <= cuda::kMaxSharedBytes);
  cuda::launch(context, kernel, parts * slabs, 1, threads, sizeof(Shared), params);
}

}  // namespace pyops::roi_align
