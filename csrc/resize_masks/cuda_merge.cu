// Merging masks on CUDA. A block settles a tile of one image, with each pixel's best bid in a
// register. Its warps first bound the masks' bids, and it then resizes only the masks that matter.
#include "resize_masks/cuda_tile.cuh"
#include "resize_masks/merge.h"

namespace pyops::resize_masks {
namespace {

constexpr int kRowsPerWarp = 4, kTileRows = kRowsPerWarp * kWarps;
constexpr int kRoundMasks = kThreads;  // So many are bounded before any of them is resized.
// A tile has few cells, so a warp bounds several masks at once.
constexpr int kLanesPerMask = 4, kBoundedRows = 3, kBoundedColumns = 5;

// The most blocks for each SM with which the float kernel spills no registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
template <int K>
constexpr int kMinBlocks = K == kSingleTaps ? 5 : 4;
#else
template <int K>
constexpr int kMinBlocks = 3;
#endif

template <class A>
struct Params {
  Tiling<A> tiling;
  Merge merge;
};

template <class A, int K>
struct Shared {
  TileMemory<A, K> tile;
  Bidder<A> bidders[kRoundMasks];
  int order[kRoundMasks];  // Those of them that matter, as they bid.
};

__device__ __forceinline__ void add_area(int64_t& area, int pixels) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&area), (unsigned long long)pixels);
}

// The best bids so far for a thread's pixels, and the bits of their Claims.
template <class A>
class Auction {
 public:
  __device__ __forceinline__ explicit Auction(const Window& tile) : tile_(tile) {
    for_each_pixel([&](int row, int column, TopBid<A, int>& best) {
      // No bid beats NaN, so the places beyond the tile keep a claim that is not counted.
      const bool is_pixel = row < tile.rows.size() && column < tile.columns.size();
      best = is_pixel ? TopBid<A, int>::template none<A>() : TopBid<A, int>{kNaN<A>, -1};
    });
  }

  // None of the thread's pixels has a lower best bid.
  __device__ __forceinline__ A floor() {
    A lowest = kInfinity<A>;
    for_each_pixel([&](int, int, TopBid<A, int>& best) { lowest = std::fmin(lowest, best.value); });
    return lowest;
  }

  // Makes the staged mask's bids. Returns how many of the thread's pixels are above the threshold.
  template <int K>
  __device__ __forceinline__ int bid(const TileResizer<A, K>& resizer, int mask, A score,
                                     Activation activation, A threshold) {
    int area = 0;
    unrolled<kRowsPerWarp>(kRowsPerWarp, [&](int j) {
      if (row_of(j) >= tile_.rows.size()) return;
      const auto logits = resizer.logits(row_of(j));
      auto levels = logits;
      const auto activate_all = [&](Activation function) {
        for (A& level : levels.item) level = activate(function, level, threshold);
      };
      // With a constant, the function is chosen once for the row.
      if (activation == Activation::kSigmoid) activate_all(Activation::kSigmoid);
      if (activation == Activation::kStep) activate_all(Activation::kStep);
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
        const bool is_inside = logits.item[i] > threshold;
        if (is_inside) ++area;
        best_[j][i].offer(score * levels.item[i], Claim::of(mask, is_inside).bits);
      });
    });
    return area;
  }

  // Writes the warp's rows. They pass through `buffer`, a row's worth of the warp's own shared
  // memory, so that neighbouring lanes write neighbouring pixels.
  __device__ __forceinline__ void write(int64_t* indices, bool* inside, int width, int* buffer) {
    unrolled<kRowsPerWarp>(kRowsPerWarp, [&](int j) {
      if (row_of(j) >= tile_.rows.size()) return;
      Vector<int, kPixelsPerLane> claims;
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) { claims.item[i] = best_[j][i].claim; });
      __syncwarp();
      aligned_cast<Vector<int, kPixelsPerLane>>(buffer)[lane_index()] = claims;
      __syncwarp();
      const int pixel = (tile_.rows.begin + row_of(j)) * width + tile_.columns.begin + lane_index();
      int64_t* const row_indices = indices + pixel;
      bool* const row_inside = inside + pixel;
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
        const int x = i * kWarp + lane_index();
        if (x >= tile_.columns.size()) return;
        const Claim claim{buffer[x]};
        row_indices[i * kWarp] = claim.mask(), row_inside[i * kWarp] = claim.is_inside();
      });
    });
  }

  // Calls f(claim, pixels) in one lane for each Claim that the warp holds, and forgets them.
  template <class F>
  __device__ __forceinline__ void count_claims(F f) {
    while (true) {
      int highest = -1, pixels = 0;
      for_each_pixel(
          [&](int, int, TopBid<A, int>& best) { highest = std::max(highest, best.claim); });
      highest = warp_max(highest);
      if (highest < 0) return;
      for_each_pixel([&](int, int, TopBid<A, int>& best) {
        if (best.claim == highest) ++pixels, best.claim = -1;
      });
      pixels = warp_sum(pixels);
      if (lane_index() == 0) f(Claim{highest}, pixels);
    }
  }

 private:
  static __device__ __forceinline__ int row_of(int j) { return j * kWarps + warp_index(); }

  // Calls f(row, column, best), with the pixel's place in the tile.
  template <class F>
  __device__ __forceinline__ void for_each_pixel(F f) {
    unrolled<kRowsPerWarp>(kRowsPerWarp, [&](int j) {
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
        f(row_of(j), lane_index() * kPixelsPerLane + i, best_[j][i]);
      });
    });
  }

  Window tile_;
  TopBid<A, int> best_[kRowsPerWarp][kPixelsPerLane];
};

// The whole block fills in `bidders` for some `masks` of an image, and gets the new leader.
template <class A, int K>
__device__ __forceinline__ Leader<A> bound_bids(const Params<A>& params,
                                                const TileResizer<A, K>& resizer, int image,
                                                Range masks, Leader<A> leader, Bidder<A>* bidders) {
  const int first_mask = image * int(params.tiling.problem.masks.size[1]) + masks.begin;
#pragma unroll 1
  for (int first = warp_index() * kWarp / kLanesPerMask; first < masks.size();
       first += kThreads / kLanesPerMask) {
    const int i = first + lane_index() / kLanesPerMask;
    const Bounds<A> logits = resizer.template bounds<kLanesPerMask, kBoundedRows, kBoundedColumns>(
        first_mask + std::min(i, masks.size() - 1));
    if (i < masks.size() && lane_index() % kLanesPerMask == 0) bidders[i].bids = logits;
  }
  __syncthreads();
  if (const int i = threadIdx.x; i < masks.size()) {
    const A score = params.merge.scores.template read<A>(image, masks.begin + i);
    bidders[i] =
        Bidder<A>::of(bidders[i].bids, score, params.merge.activation, params.tiling.threshold);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = lane_index(); i < masks.size(); i += kWarp) {
    leader.offer(bidders[i].bids.low, masks.begin + i);
  }
  const A highest = warp_max(leader.value);
  const int index = leader.value == highest ? leader.index : masks.end;
  return {highest, -warp_max(-index)};
}

// The whole block lists the places in `bidders` of the `masks` that matter, and gets their number.
template <class A>
__device__ __forceinline__ int list_in_order(const Bidder<A>* bidders, Range masks,
                                             Leader<A> leader, int* order) {
  const int i = std::min(int(threadIdx.x), masks.size() - 1);
  const Bidder<A> bidder = bidders[i];
  int listed = 0, turn = 0;
  bool is_listed = false;
#pragma unroll 1
  for (int first = 0; first < masks.size(); first += kWarp) {
    const int lane = first + lane_index();
    unsigned others = __ballot_sync(
        kAllLanes, lane < masks.size() && bidders[lane].matters(masks.begin + lane, leader));
    listed += __popc(others);
    for (; others; others &= others - 1) {
      const int other = first + __ffs(others) - 1;
      if (bidders[other].precedes(other, bidder, i)) ++turn;
      if (other == int(threadIdx.x)) is_listed = true;
    }
  }
  if (is_listed) order[turn] = i;
  __syncthreads();
  return listed;
}

template <class A, int K>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 8 ? 2 : kMinBlocks<K>)
    merge_tiles(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.tiling.problem;
  const Merge& merge = params.merge;
  Shared<A, K>& shared = *shared_memory<Shared<A, K>>();
  const Window tile = params.tiling.tile(blockIdx.x);
  const TileResizer<A, K> resizer(params.tiling, shared.tile, tile.columns.begin, tile);
  const int count = int(problem.masks.size[1]);
  for (int image = blockIdx.y; image < problem.masks.size[0]; image += gridDim.y) {
    resizer.blank_other_columns();
    Auction<A> auction(tile);
    Leader<A> leader{-kInfinity<A>, 0};
    for (int round = 0; round < count; round += kRoundMasks) {
      const Range masks{round, std::min(round + kRoundMasks, count)};
      leader = bound_bids(params, resizer, image, masks, leader, shared.bidders);
      const int listed = list_in_order(shared.bidders, masks, leader, shared.order);
      A floor = auction.floor();
      for (int turn = 0; turn < listed; ++turn) {
        const int i = shared.order[turn], mask = round + i;
        const Bidder<A>& bidder = shared.bidders[i];
        // This is also the barrier after the last mask's rows have been read.
        if (!__syncthreads_or(bidder.matters_above(floor))) continue;
        resizer.stage(image * count + mask);
        const int lane_area =
            auction.bid(resizer, mask, bidder.score, merge.activation, params.tiling.threshold);
        floor = auction.floor();
        if (!bidder.may_be_inside) continue;
        const int area = warp_sum(lane_area);
        if (lane_index() == 0 && area > 0) {
          add_area(merge.area(image, Merge::kAboveThreshold, mask), area);
        }
      }
      __syncthreads();  // Before the next round's bidders are written.
    }

    const int64_t first_pixel = image * problem.pixels();
    int* const buffer = reinterpret_cast<int*>(shared.tile.staged) + warp_index() * kTileColumns;
    auction.write(merge.indices + first_pixel, merge.inside + first_pixel, problem.width, buffer);
    auction.count_claims([&](Claim claim, int pixels) {
      add_area(merge.area(image, Merge::kWon, claim.mask()), pixels);
      if (claim.is_inside()) add_area(merge.area(image, Merge::kWonInside, claim.mask()), pixels);
    });
    __syncthreads();  // The buffers are the next image's staged rows.
  }
}

}  // namespace

void merge_masks(const Problem& problem, const Merge& merge, Context& context) {
  const int64_t images = problem.masks.size[0];
  dispatch_tile(problem, [&]<class A, int K>() {
    static_assert(sizeof(Shared<A, K>) <= kMaxSharedBytes);
    const Tiling<A> tiling(problem, images, kTileRows);
    launch(context, merge_tiles<A, K>, tiling.tiles(), images, kThreads, sizeof(Shared<A, K>),
           Params<A>{tiling, merge});
  });
}

}  // namespace pyops::resize_masks
