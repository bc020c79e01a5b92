// RoIAlign backward on CUDA, as a gather. A warp sums one row of a tile for a slab of channels, in
// registers and in the boxes' order, and each element is written once: no floating-point atomics,
// no pass to zero the gradient, the same bits every run.
//
// A block takes the rows of one tile. A crowded tile gets a block for each row instead, whose warps
// take turns at its work and then add their sums in a fixed order. Those blocks start first.
#include "roi_align/cuda_layout.cuh"
#include "roi_align/cuda_tiles.cuh"

namespace pyops::roi_align {
namespace {

using namespace cuda;

constexpr int kWarps = kTile;
constexpr int kThreads = kWarps * kWarp;
constexpr int kThreadChannels = 4;
constexpr int kSlab = kWarp * kThreadChannels;
constexpr int kTermsInFlight = 8;       // Bins loaded before the first is used.
constexpr int kCrowdedRowBlocks = 512;  // Blocks added to each slab's for the crowded rows.
// In a crowded row the warps take turns by box, or by bin if a box has this many.
constexpr int kManyBins = 100;

template <class A>
struct Params {
  Tiling<A> tiling;
  View grad;  // problem.pooled with channel vectors, padded with zeros.
  int slabs;
};

// Which items of a series of lists are a warp's: every `step`-th, where `step` is a power of two.
struct Turns {
  int next, step;

  __device__ __forceinline__ explicit Turns(bool shared_by_warps)
      : next(shared_by_warps ? warp_index() : 0), step(shared_by_warps ? kWarps : 1) {}

  // The turns go on from list to list, so that short lists do not all fall to the first warps.
  __device__ __forceinline__ void pass(int64_t items) { next = int((next - items) & (step - 1)); }
};

// The bins of one box that may reach a row of a tile. A warp numbers the bins of 32 boxes in a row.
struct Patch {
  int64_t first_bin;
  int box, top, left, width;
};

// One bin's share of a row of a tile.
struct alignas(16) Term {
  int64_t offset;   // Of the bin in the incoming gradient, in bytes.
  unsigned pixels;  // A bit for each pixel on which the bin has weight.
  int lane;         // Whose weights these are.
};

template <class A>
using Sums = Vector<A, kThreadChannels>[kTile];

template <class A>
union WarpShared {
  struct {
    Vector<A, kTile> weights[kWarp];
    Term terms[kWarp];
    Patch patches[kWarp];
  } work;
  A stage[kWarp][kTile + 1];  // For the final transposition; padded against bank conflicts.
};

template <class A>
struct Shared {
  union {
    WarpShared<A> of_warp[kWarps];
    Vector<A, kThreadChannels> partial_sums[kWarps / 2][kTile][kWarp];
  };
  int hits[2 * kThreads];
  int hits_by_warp[kWarps];
};

__device__ __forceinline__ int votes_before_lane(unsigned votes) {
  return __popc(votes & ((1u << lane_index()) - 1));
}

// Adds to the `listed` hits, in order, the boxes among the kThreads from `first` on that touch
// `rows` of the tile. Returns the new number of hits.
template <class A>
__device__ __forceinline__ int find_hits(const Tiling<A>& tiling, const Tile& tile, Range rows,
                                         int first, int end, int listed, Shared<A>& shared) {
  const int k = first + threadIdx.x;
  bool hit = false;
  if (k < end) {
    const Footprint box = tiling.footprints[k];
    hit = (box.level == tile.level) & (box.image == tile.image) &
          !box.rows.intersect(rows).empty() &
          !box.columns.intersect({tile.x, tile.x + kTile}).empty();
  }
  const unsigned votes = __ballot_sync(kAllLanes, hit);
  if (lane_index() == 0) shared.hits_by_warp[warp_index()] = __popc(votes);
  __syncthreads();
  int before = listed + votes_before_lane(votes), total = listed;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < warp_index()) before += shared.hits_by_warp[warp];
    total += shared.hits_by_warp[warp];
  }
  if (hit) shared.hits[before] = k;
  __syncthreads();
  return total;
}

// Each lane finds the patch of its box, if it has one, on the kTile pixels from (y, x) on. Returns
// the number of bins in all the patches.
template <class A>
__device__ __forceinline__ int64_t find_patches(const Tiling<A>& tiling, int box, int y, int x,
                                                WarpShared<A>& shared) {
  Range rows{}, columns{};
  if (box >= 0) {
    const Region<A> region = tiling.regions[box];
    rows = region.y.bins_touching({y, y + 1}, tiling.problem.bins_y());
    columns = region.x.bins_touching({x, x + kTile}, tiling.problem.bins_x());
  }
  const int bins = rows.size() * columns.size();
  int64_t end = bins;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, end, distance);
    if (lane_index() >= distance) end += earlier;
  }
  shared.work.patches[lane_index()] = {end - bins, box, rows.begin, columns.begin, columns.size()};
  __syncwarp();
  return __shfl_sync(kAllLanes, end, kWarp - 1);
}

// Works out the weights of bin `number` of the patches on the kTile pixels from (y, x) on.
template <class T, class A>
__device__ __forceinline__ Term make_term(const Params<A>& params, int64_t number, int y, int x,
                                          WarpShared<A>& shared) {
  const Patch* patch = shared.work.patches;
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (patch[step].first_bin <= number) patch += step;
  }
  const unsigned bin = unsigned(number - patch->first_bin), width = patch->width;
  const int box = patch->box, i = patch->top + bin / width, j = patch->left + bin % width;
  const Region<A> region = params.tiling.regions[box];
  const int64_t* const stride = params.grad.stride;
  Term term{(box * stride[0] + i * stride[2] + j * stride[3]) * int64_t(sizeof(T)), 0,
            lane_index()};

  A down = 0;
  region.y.for_each_tap(i, {y, y + 1}, [&](int, A weight) { down = weight; });
  if (down == 0) return term;
  region.x.for_each_tap(j, {x, x + kTile}, [&](int pixel, A across) {
    shared.work.weights[term.lane].item[pixel - x] = down * across;
    term.pixels |= 1u << (pixel - x);
  });
  return term;
}

// Adds the warp's first `count` terms to its row. Pixels without weight are skipped, so an infinite
// gradient reaches only the pixels that it belongs to.
template <class T, class A>
__device__ __forceinline__ void add_terms(const T* channels, int count, const WarpShared<A>& shared,
                                          Sums<A>& sums) {
#pragma unroll 1
  for (int first = 0; first < count; first += kTermsInFlight) {
    Term terms[kTermsInFlight];
    Vector<T, kThreadChannels> bins[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      terms[i] = shared.work.terms[std::min(first + i, count - 1)];
      bins[i] = load_vector<kThreadChannels>(add_bytes(channels, terms[i].offset));
    }
    __syncwarp();  // Or the compiler moves each load to its use, and the loads no longer overlap.
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      if (first + i >= count) break;
      const Vector<A, kTile> weights = shared.work.weights[terms[i].lane];
      A bin[kThreadChannels];
#pragma unroll
      for (int c = 0; c < kThreadChannels; ++c) bin[c] = A(bins[i].item[c]);
#pragma unroll
      for (int x = 0; x < kTile; ++x) {
        if (!(terms[i].pixels >> x & 1)) continue;
#pragma unroll
        for (int c = 0; c < kThreadChannels; ++c) {
          sums[x].item[c] = multiply_add(weights.item[x], bin[c], sums[x].item[c]);
        }
      }
    }
  }
}

// Adds the lanes' boxes to the kTile pixels from (y, x) on. A lane with no box has -1. The lanes
// take turns at two jobs: each makes the term of one bin, and then each adds all the terms to its
// channels. So loads stay in flight from box to box, however few bins each has here.
template <class T, class A>
__device__ __forceinline__ void add_boxes(const Params<A>& params, int box, int y, int x,
                                          const T* channels, Turns& turns, WarpShared<A>& shared,
                                          Sums<A>& sums) {
  const int64_t bins = find_patches(params.tiling, box, y, x, shared);
  int64_t first = turns.next;
  turns.pass(bins);
  for (; first < bins; first += kWarp * turns.step) {
    const int64_t number = first + lane_index() * turns.step;
    const Term term = number < bins ? make_term<T>(params, number, y, x, shared) : Term{};
    const unsigned votes = __ballot_sync(kAllLanes, term.pixels != 0);
    if (term.pixels != 0) shared.work.terms[votes_before_lane(votes)] = term;
    __syncwarp();
    add_terms(channels, __popc(votes), shared, sums);
    __syncwarp();  // The next pass overwrites the terms.
  }
}

// Adds all the warps' sums to the first warp's.
template <class A>
__device__ __forceinline__ void add_across_warps(Shared<A>& shared, Sums<A>& sums) {
  __syncthreads();  // The partial sums share their memory with the warps' terms.
#pragma unroll 1
  for (int half = kWarps / 2; half > 0; half /= 2) {
    if (warp_index() >= half && warp_index() < 2 * half) {
#pragma unroll
      for (int x = 0; x < kTile; ++x) {
        shared.partial_sums[warp_index() - half][x][lane_index()] = sums[x];
      }
    }
    __syncthreads();
    if (warp_index() < half) {
#pragma unroll
      for (int x = 0; x < kTile; ++x) {
        const auto other = shared.partial_sums[warp_index()][x][lane_index()];
#pragma unroll
        for (int c = 0; c < kThreadChannels; ++c) sums[x].item[c] += other.item[c];
      }
    }
    __syncthreads();
  }
}

// Writes this warp's sums to row `y` of the tile, for the channels from `slab` on.
template <class T, class A>
__device__ __forceinline__ void write_row(const View& map, const Tile& tile, int y, int slab,
                                          WarpShared<A>& shared, const Sums<A>& sums) {
  const int width = int(map.size[3]) - tile.x, channels = int(map.size[1]) - slab;
  T* const row = map.at<T>(tile.image, slab, y, tile.x);

  if (map.stride[1] == 1 && map.size[1] % kThreadChannels == 0) {
    const int channel = lane_index() * kThreadChannels;
#pragma unroll
    for (int x = 0; x < kTile; ++x) {
      Vector<T, kThreadChannels> pixel;
#pragma unroll
      for (int c = 0; c < kThreadChannels; ++c) pixel.item[c] = T(sums[x].item[c]);
      if (x < width && channel < channels) store_vector(row + x * map.stride[3] + channel, pixel);
    }
    return;
  }
  // Transposed, so that neighbouring lanes write neighbouring pixels: whole 32-byte sectors.
  constexpr int kOwnersPerStep = kWarp / kTile;
  const int x = lane_index() % kTile, first_owner = lane_index() / kTile;
  const int64_t channel_stride = map.stride[1];
  const int channels_left = x < width ? channels - first_owner * kThreadChannels : 0;
  T* const first = row + first_owner * kThreadChannels * channel_stride + x * map.stride[3];
#pragma unroll
  for (int c = 0; c < kThreadChannels; ++c) {
#pragma unroll
    for (int i = 0; i < kTile; ++i) shared.stage[lane_index()][i] = sums[i].item[c];
    __syncwarp();
    T* target = first + c * channel_stride;
#pragma unroll
    for (int owner = 0; owner < kWarp; owner += kOwnersPerStep) {
      const T value = T(shared.stage[first_owner + owner][x]);
      if (owner * kThreadChannels + c < channels_left) *target = value;
      target += kOwnersPerStep * kThreadChannels * channel_stride;
    }
    __syncwarp();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    gather_tiles(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const Tiling<A>& tiling = params.tiling;
  const Problem& problem = tiling.problem;
  Shared<A>& shared = *shared_memory<Shared<A>>();
  WarpShared<A>& warp_shared = shared.of_warp[warp_index()];

  // A job is a crowded row or a whole tile, for one slab.
  const int64_t crowded_rows = int64_t(*tiling.crowded_count) * kTile;
  for (int64_t job = blockIdx.x; job < (crowded_rows + tiling.tiles) * params.slabs;
       job += gridDim.x) {
    const int64_t part = job / params.slabs;
    const int slab = int(job - part * params.slabs) * kSlab;
    const bool one_row = part < crowded_rows;
    const int64_t number = one_row ? tiling.crowded[part / kTile] : part - crowded_rows;
    const TileLoad load = tiling.loads[number];
    const Tile tile = tiling.tile_at(number);
    if (load.terms >= tiling.crowded_terms && !one_row) continue;

    const View& map = problem.level[tile.level].map;
    const int y = tile.y + (one_row ? int(part % kTile) : warp_index());
    const bool on_map = y < map.size[2];
    if (one_row && !on_map) continue;
    const Range rows = one_row ? Range{y, y + 1} : Range{tile.y, tile.y + kTile};
    // Lanes past the last channel read the slab's first, and write nothing.
    const int channel = slab + lane_index() * kThreadChannels;
    const T* const channels =
        static_cast<const T*>(params.grad.data) + (channel < problem.channels() ? channel : slab);

    Sums<A> sums = {};
    const bool many_bins = problem.bins_y() * problem.bins_x() >= kManyBins;
    Turns boxes(one_row && !many_bins), bins(one_row && many_bins);
    for (int first = problem.box_count() - load.from_first; first < load.end;) {
      int hits = 0;
      for (; first < load.end && hits <= kThreads; first += kThreads) {
        hits = find_hits(tiling, tile, rows, first, load.end, hits, shared);
      }
      for (int start = boxes.next; on_map && start < hits; start += kWarp * boxes.step) {
        const int hit = start + lane_index() * boxes.step;
        add_boxes(params, hit < hits ? shared.hits[hit] : -1, y, tile.x, channels, bins,
                  warp_shared, sums);
      }
      boxes.pass(hits);
    }
    if (one_row) add_across_warps(shared, sums);
    if (on_map && (!one_row || warp_index() == 0)) {
      write_row<T>(map, tile, y, slab, warp_shared, sums);
    }
  }
}

// The terms from which a tile is crowded: one block would still be summing it after the others had
// ended. Splitting a tile adds instructions, so the bar is higher where the GPU has more to do.
int crowded_terms(const Problem& problem, int slabs) {
  constexpr int kLeast = 384, kMost = 1536, kBinsPerTerm = 32;
  const double bins = double(problem.box_count()) * problem.bins_y() * problem.bins_x() * slabs;
  return clamp_to_int(bins / kBinsPerTerm, kLeast, kMost);
}

template <class T>
void spread(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const View grad = has_channel_vectors<T, kThreadChannels>(problem.pooled)
                        ? problem.pooled
                        : channels_last_copy(problem.pooled, kThreadChannels, context);
  const int slabs = ceil_div(problem.channels(), kSlab);
  const Params<A> params{make_tiling<A>(problem, crowded_terms(problem, slabs), context), grad,
                         slabs};
  // Only the device knows how many rows are crowded. Blocks stride over any that they lack.
  const int64_t tiles = params.tiling.tiles;
  const int64_t parts = tiles + std::min<int64_t>(tiles * kTile, kCrowdedRowBlocks);
  static_assert(sizeof(Shared<A>) <= kMaxSharedBytes);
  launch(context, gather_tiles<T>, parts * params.slabs, 1, kThreads, sizeof(Shared<A>), params);
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.pooled.dtype, [&]<class T>() { spread<T>(problem, context); });
}

}  // namespace pyops::roi_align
