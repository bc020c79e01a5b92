// RoIAlign backward for too few channels to fill a warp. The lanes are on a tile's pixels instead,
// so a bin is added to the whole tile at once. A block's warps take turns at the work, and then add
// their sums in a fixed order.
#pragma once

#include "roi_align/cuda_gather.cuh"

namespace pyops::roi_align::few_channels {

using cuda::Vector;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kSlab = 4;
constexpr int kPixels = kTile * kTile;
constexpr int kLanePixels = kPixels / kWarp;  // Adjacent in a row.
constexpr int kRowLanes = kTile / kLanePixels;
constexpr int kBinsInFlight = kWarp / kTile;  // Read from shared memory before the first is used.

// A bin's gradient, and its weights on the rows and columns of a tile.
template <class A>
struct WeightedBin {
  Vector<A, kSlab> grad;
  Vector<A, kTile> down, across;
};

template <class A>
using Sums = Vector<A, kLanePixels>[kSlab];

template <class A>
struct Shared {
  WeightedBin<A> bins[kWarps][kWarp];
  Patch patches[kWarps][kWarp];
  Vector<A, kPixels> partial_sums[kWarps][kSlab];
  Hits<kWarps> hits;
  Job job;  // In shared memory to save registers, which lets more warps run.
};

// Loads a bin's gradient and computes its weights on the tile. `weighted` must start as zeros.
template <class T, class A>
__device__ __forceinline__ void weigh_bin(const Params<A>& params, const Job& job, const Bin& bin,
                                          WeightedBin<A>& weighted) {
  const Region<A> region = params.tiling.regions[bin.box];
  const int slab = job.slab * kSlab, channels = params.tiling.problem.channels() - slab;
  const T* const source = params.grad.template at<T>(bin.box, slab, bin.i, bin.j);
  T grad[kSlab] = {};
  cuda::unrolled<kSlab>(channels, [&](int c) { grad[c] = source[c * params.grad.stride[1]]; });

  const Tile& tile = job.tile;
  region.y.for_each_tap(bin.i, job.rows,
                        [&](int y, A weight) { weighted.down.item[y - tile.y] = weight; });
  region.x.for_each_tap(bin.j, {tile.x, tile.x + kTile},
                        [&](int x, A weight) { weighted.across.item[x - tile.x] = weight; });
#pragma unroll
  for (int c = 0; c < kSlab; ++c) weighted.grad.item[c] = A(grad[c]);
}

// Adds kBinsInFlight bins, `step` apart, to this lane's pixels of the tile's row `y`. Pixels
// without weight are skipped, so an infinite gradient reaches only the pixels that it belongs to.
template <class A>
__device__ __forceinline__ void add_bins(const WeightedBin<A>* bins, int step, int y,
                                         Sums<A>& sums) {
  const int x = lane_index() % kRowLanes * kLanePixels;
#pragma unroll
  for (int i = 0; i < kBinsInFlight; ++i) {
    const WeightedBin<A>& bin = bins[i * step];
    const Vector<A, kSlab> grad = bin.grad;
    const auto across = cuda::load_vector<kLanePixels>(bin.across.item + x);
#pragma unroll
    for (int pixel = 0; pixel < kLanePixels; ++pixel) {
      const A weight = bin.down.item[y] * across.item[pixel];
#pragma unroll
      for (int c = 0; c < kSlab; ++c) {
        A& sum = sums[c].item[pixel];
        sum = weight != 0 ? multiply_add(weight, grad.item[c], sum) : sum;
      }
    }
  }
}

// Adds the lanes' boxes to the job's pixels. Each lane weighs one bin, and then each adds all 32.
template <class T, class A>
__device__ __forceinline__ void add_boxes(const Params<A>& params, const Job& job, int box,
                                          RoundRobin& turns, RoundRobin& lane_turns,
                                          Shared<A>& shared, Sums<A>& sums) {
  Patch* const patches = shared.patches[warp_index()];
  WeightedBin<A>* const weighted = shared.bins[warp_index()];
  const int64_t bins = find_patches(params.tiling, box, job.rows, job.tile.x, patches);
  int64_t first = turns.next;
  turns.skip(bins);
  for (; first < bins; first += kWarp * turns.step) {
    const int64_t number = first + lane_index() * turns.step;
    weighted[lane_index()] = {};  // A lane with no bin leaves one that adds nothing.
    if (number < bins) weigh_bin<T>(params, job, find_bin(patches, number), weighted[lane_index()]);
    __syncwarp();
    const int count = __popc(__ballot_sync(kAllLanes, number < bins));
    if (job.one_row) {
      add_bins(weighted + lane_turns.next, kTile, job.rows.begin % kTile, sums);
      lane_turns.skip(count);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; i += kBinsInFlight) {
        add_bins(weighted + i, 1, lane_index() / kRowLanes, sums);
      }
    }
    __syncwarp();  // The next pass overwrites the bins.
  }
}

// Adds up the warps' sums, and writes the job's rows.
template <class T, class A>
__device__ __forceinline__ void write_rows(const View& map, const Job& job, Shared<A>& shared,
                                           Sums<A>& sums) {
  // In a crowded row, the lanes of all eight rows hold partial sums of the same pixels.
#pragma unroll 1
  for (int distance = kRowLanes; job.one_row && distance < kWarp; distance *= 2) {
    for (auto& channel : sums) {
      for (A& sum : channel.item) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }
#pragma unroll
  for (int c = 0; c < kSlab; ++c) {
    A* const pixels = shared.partial_sums[warp_index()][c].item;
    cuda::aligned_cast<Vector<A, kLanePixels>>(pixels)[lane_index()] = sums[c];
  }
  __syncthreads();
  const int pixel = threadIdx.x % kPixels, slab = job.slab * kSlab;
  const int y = job.tile.y + pixel / kTile, x = job.tile.x + pixel % kTile;
  if (job.rows.contains(y) && y < map.size[2] && x < map.size[3]) {
    const int channels = std::min(int(map.size[1]) - slab, int(kSlab));
#pragma unroll 1
    for (int c = threadIdx.x / kPixels; c < channels; c += kThreads / kPixels) {
      A sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += shared.partial_sums[warp][c].item[pixel];
      *map.at<T>(job.tile.image, slab + c, y, x) = T(sum);
    }
  }
  __syncthreads();  // The next job overwrites this one and its sums.
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 4 : 7)
    gather_tiles(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  Shared<A>& shared = *cuda::shared_memory<Shared<A>>();
  for_each_job(params, [&](const Job& next) {
    if (threadIdx.x == 0) shared.job = next;
    __syncthreads();
    const Job& job = shared.job;
    Sums<A> sums = {};
    // In a crowded row, the lanes of all the tile's rows take turns at its bins.
    RoundRobin lane_turns(true, lane_index() / kRowLanes, kTile);
    for_each_box(params.tiling, job, true, shared.hits, [&](int box, RoundRobin& bins) {
      add_boxes<T>(params, job, box, bins, lane_turns, shared, sums);
    });
    write_rows<T>(params.tiling.problem.level[job.tile.level].map, job, shared, sums);
  });
}

template <class T>
void launch_backward(const Problem& problem, Context& context) {
  gather<Shared<Acc<T>>>(gather_tiles<T>, kThreads, kSlab, problem, problem.pooled, context);
}

}  // namespace pyops::roi_align::few_channels
