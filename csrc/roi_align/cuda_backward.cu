// RoIAlign backward on CUDA, as a gather. A warp sums one row of a tile for a slab of channels, in
// registers and in the boxes' order, and each element is written once: no floating-point atomics,
// no pass to zero the gradient, the same bits every run.
//
// A block takes the rows of one tile. A crowded tile gets a block for each row instead, whose warps
// take turns at its work and then add their sums in a fixed order. Those blocks start first.
// Few channels have a kernel of their own.
#include "roi_align/cuda_backward_few_channels.cuh"
#include "roi_align/cuda_gather.cuh"
#include "roi_align/cuda_layout.cuh"

namespace pyops::roi_align {
namespace {

using namespace cuda;

constexpr int kWarps = kTile;
constexpr int kThreads = kWarps * kWarp;
constexpr int kThreadChannels = 4;
constexpr int kSlab = kWarp * kThreadChannels;
constexpr int kTermsInFlight = 8;  // Bins loaded before the first is used.
// Up to this many channels, putting channels on the lanes would leave most lanes idle. Putting
// pixels on them is quicker.
constexpr int kFewChannels = 16;

// One bin's contribution to one row of a tile.
struct alignas(16) Term {
  int64_t offset;   // The bin's byte offset in the incoming gradient.
  unsigned pixels;  // A bit for each pixel on which the bin has weight.
  int lane;         // The lane that made this term, which indexes its weights.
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
  Hits<kWarps> hits;
};

// Works out the weights of bin `number` of the patches on the kTile pixels from (y, x) on.
template <class T, class A>
__device__ __forceinline__ Term make_term(const Params<A>& params, int64_t number, int y, int x,
                                          WarpShared<A>& shared) {
  const Bin bin = find_bin(shared.work.patches, number);
  const Region<A> region = params.tiling.regions[bin.box];
  const int64_t* const stride = params.grad.stride;
  Term term{(bin.box * stride[0] + bin.i * stride[2] + bin.j * stride[3]) * int64_t(sizeof(T)), 0,
            lane_index()};

  A weight_y = 0;
  region.y.for_each_tap(bin.i, {y, y + 1}, [&](int, A weight) { weight_y = weight; });
  if (weight_y == 0) return term;
  region.x.for_each_tap(bin.j, {x, x + kTile}, [&](int pixel, A weight_x) {
    shared.work.weights[term.lane].item[pixel - x] = weight_y * weight_x;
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
    // Without this the compiler sinks each load to its use, and the loads no longer overlap.
    __syncwarp();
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

// Adds each lane's box, or none for -1, to the kTile pixels from (y, x) on. Two phases alternate.
// First each lane makes the term of one bin. Then each lane adds all those terms to its own
// channels. This keeps many loads in flight even if each box has few bins here.
template <class T, class A>
__device__ __forceinline__ void add_boxes(const Params<A>& params, int box, int y, int x,
                                          const T* channels, RoundRobin& turns,
                                          WarpShared<A>& shared, Sums<A>& sums) {
  const int64_t bins = find_patches(params.tiling, box, {y, y + 1}, x, shared.work.patches);
  int64_t first = turns.next;
  turns.skip(bins);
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

// Adds all the warps' sums into the first warp's, as a tree in a fixed order.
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
  // Transpose through shared memory, so that neighbouring lanes write neighbouring pixels and fill
  // whole 32-byte sectors.
  constexpr int kLanesPerStep = kWarp / kTile;
  const int x = lane_index() % kTile, first_source_lane = lane_index() / kTile;
  const int64_t channel_stride = map.stride[1];
  const int channels_left = x < width ? channels - first_source_lane * kThreadChannels : 0;
  T* const first = row + first_source_lane * kThreadChannels * channel_stride + x * map.stride[3];
#pragma unroll
  for (int c = 0; c < kThreadChannels; ++c) {
#pragma unroll
    for (int i = 0; i < kTile; ++i) shared.stage[lane_index()][i] = sums[i].item[c];
    __syncwarp();
    T* target = first + c * channel_stride;
#pragma unroll
    for (int source_lane = 0; source_lane < kWarp; source_lane += kLanesPerStep) {
      const T value = T(shared.stage[first_source_lane + source_lane][x]);
      if (source_lane * kThreadChannels + c < channels_left) *target = value;
      target += kLanesPerStep * kThreadChannels * channel_stride;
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

  for_each_job(params, [&](const Job& job) {
    const Tile& tile = job.tile;
    const View& map = problem.level[tile.level].map;
    const int slab = job.slab * kSlab, y = job.rows.begin + (job.one_row ? 0 : warp_index());
    const bool on_map = y < map.size[2];
    // Lanes past the last channel read the slab's first, and write nothing.
    const int channel = slab + lane_index() * kThreadChannels;
    const T* const channels =
        static_cast<const T*>(params.grad.data) + (channel < problem.channels() ? channel : slab);

    Sums<A> sums = {};
    for_each_box(tiling, job, job.one_row, shared.hits, [&](int box, RoundRobin& bins) {
      if (on_map) add_boxes(params, box, y, tile.x, channels, bins, warp_shared, sums);
    });
    if (job.one_row) add_across_warps(shared, sums);
    if (on_map && (!job.one_row || warp_index() == 0)) {
      write_row<T>(map, tile, y, slab, warp_shared, sums);
    }
  });
}

template <class T>
void launch_backward(const Problem& problem, Context& context) {
  using A = Acc<T>;
  if (problem.channels() <= kFewChannels) return few_channels::launch_backward<T>(problem, context);
  const View grad = has_channel_vectors<T, kThreadChannels>(problem.pooled)
                        ? problem.pooled
                        : channels_last_copy(problem.pooled, kThreadChannels, context);
  gather<Shared<A>>(gather_tiles<T>, kThreads, kSlab, problem, grad, context);
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.pooled.dtype, [&]<class T>() { launch_backward<T>(problem, context); });
}

}  // namespace pyops::roi_align
