// What RoIAlign's backward kernels share: the jobs of their blocks, and the search for the boxes
// and bins that reach a job's pixels.
#pragma once

#include "common/cuda/scan.cuh"
#include "roi_align/cuda_tiles.cuh"

namespace pyops::roi_align {

using cuda::kAllLanes, cuda::kWarp, cuda::lane_index, cuda::warp_index;

constexpr int kCrowdedRowThreads = 512 * 256;  // Extra threads for each slab's crowded rows.
// Warps that work on the same pixels split the boxes between them. From this many bins in a box on,
// they split the bins instead.
constexpr int kManyBins = 100;

template <class A>
struct Params {
  Tiling<A> tiling;
  View grad;  // problem.pooled, or a copy in the layout that the kernel needs.
  int slabs;
};

// Deals the items of consecutive lists out to workers in turn. This worker takes item `next`, and
// every `step`-th after it. `step` is a power of two.
struct RoundRobin {
  int next, step;

  __device__ __forceinline__ RoundRobin(bool is_shared, int worker, int workers)
      : next(is_shared ? worker : 0), step(is_shared ? workers : 1) {}

  // Moves on to the next list. The rotation carries over, so that short lists do not all fall to
  // the first workers.
  __device__ __forceinline__ void skip(int64_t items) { next = int((next - items) & (step - 1)); }
};

// The rectangle of one box's bins that may reach some rows of a tile. A warp numbers the bins of
// its 32 patches consecutively, and `first_bin` is where this patch starts.
struct Patch {
  int64_t first_bin;
  int box, top, left, width;
};

struct Bin {
  int box, i, j;
};

// A block's unit of work: a whole tile, or one row of a crowded tile, for one slab of channels.
struct Job {
  Tile tile;
  TileWork workload;
  Range rows;
  int slab;
  bool one_row;
};

// Shared memory for compacting the boxes that touch a job's pixels.
template <int Warps>
struct Hits {
  int boxes[2 * Warps * kWarp];
  int by_warp[Warps];
};

__device__ __forceinline__ int votes_before_lane(unsigned votes) {
  return __popc(votes & ((1u << lane_index()) - 1));
}

// Each thread tests one box, from `first` on. Those that touch `rows` of the tile are appended, in
// order, to the `listed` hits so far. Returns the new number of hits.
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
  int position = listed + votes_before_lane(votes), total = listed;
#pragma unroll
  for (int warp = 0; warp < Warps; ++warp) {
    if (warp < warp_index()) position += hits.by_warp[warp];
    total += hits.by_warp[warp];
  }
  if (hit) hits.boxes[position] = k;
  __syncthreads();
  return total;
}

// A range that holds every bin with a tap in `pixels`. Only the span of a bin's samples counts,
// which for a wide bin is much less than the bin.
template <class A>
__device__ __forceinline__ Range bins_near(const Axis<A>& axis, Range pixels, int bins) {
  const A width = std::fabs(axis.bin);
  // The slack covers the rounding errors here and in Axis.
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
  const int64_t end = cuda::warp_inclusive_sum<int64_t>(bins);
  patches[lane_index()] = {end - bins, box, rows.begin, columns.begin, columns.size()};
  __syncwarp();
  return __shfl_sync(kAllLanes, end, kWarp - 1);
}

// Finds bin `number` in a warp's 32 patches, by binary search.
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
    // Loaded again for each job, so that it takes no registers while the job runs.
    const int64_t crowded_rows = int64_t(*tiling.crowded_count) * kTile;
    if (job >= (crowded_rows + tiling.tiles) * params.slabs) return;
    const int64_t part = job / params.slabs;
    const bool one_row = part < crowded_rows;
    const int64_t number = one_row ? tiling.crowded[part / kTile] : part - crowded_rows;
    const TileWork workload = tiling.workloads[number];
    const Tile tile = tiling.tile_at(number);
    if (workload.terms >= tiling.crowded_terms && !one_row) continue;

    const int y = tile.y + (one_row ? int(part % kTile) : 0);
    if (y >= tiling.problem.level[tile.level].map.size[2]) continue;
    f(Job{tile, workload, {y, y + (one_row ? 1 : kTile)}, int(job - part * params.slabs), one_row});
  }
}

// Calls f(box, turns) with a box of the job for each lane, or -1, until this warp has had all its
// boxes, in order. `turns` says which of their bins are the warp's. The whole block takes part.
template <class A, int Warps, class F>
__device__ __forceinline__ void for_each_box(const Tiling<A>& tiling, const Job& job,
                                             bool warps_share_work, Hits<Warps>& hits, F f) {
  const Problem& problem = tiling.problem;
  const bool many_bins = problem.bins_y() * problem.bins_x() >= kManyBins;
  RoundRobin boxes(warps_share_work && !many_bins, warp_index(), Warps);
  RoundRobin bins(warps_share_work && many_bins, warp_index(), Warps);
  for (int first = problem.box_count() - job.workload.begin_from_end; first < job.workload.end;) {
    int count = 0;
    for (; first < job.workload.end && count <= Warps * kWarp; first += Warps * kWarp) {
      count = find_hits(tiling, job.tile, job.rows, first, job.workload.end, count, hits);
    }
    for (int start = boxes.next; start < count; start += kWarp * boxes.step) {
      const int hit = start + lane_index() * boxes.step;
      f(hit < count ? hits.boxes[hit] : -1, bins);
    }
    boxes.skip(count);
  }
}

// The number of terms from which a tile counts as crowded, meaning that its block would still be
// running after all others had finished. Splitting a tile adds instructions, so the limit rises
// with the total work.
inline int crowded_terms(const Problem& problem, int slabs) {
  constexpr int kMinTerms = 384, kMaxTerms = 1536, kBinsPerTerm = 32;
  const double bins = double(problem.box_count()) * problem.bins_y() * problem.bins_x() * slabs;
  return clamp_to_int(bins / kBinsPerTerm, kMinTerms, kMaxTerms);
}

// Places the boxes, and starts a kernel whose jobs have `slab` channels each.
template <class Shared, class A>
void gather(void (*kernel)(Params<A>), int threads, int slab, const Problem& problem,
            const View& grad, Context& context) {
  const int slabs = ceil_div(problem.channels(), slab);
  const Params<A> params{make_tiling<A>(problem, crowded_terms(problem, slabs), context), grad,
                         slabs};
  // Only the device knows how many rows are crowded. If there are more jobs than blocks, the blocks
  // stride over them.
  const int64_t tiles = params.tiling.tiles;
  const int64_t parts = tiles + std::min<int64_t>(tiles * kTile, kCrowdedRowThreads / threads);
  static_assert(sizeof(Shared) <= cuda::kMaxSharedBytes);
  cuda::launch(context, kernel, parts * slabs, 1, threads, sizeof(Shared), params);
}

}  // namespace pyops::roi_align
