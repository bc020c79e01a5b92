// NMS on CUDA, in rounds of kRound boxes, best first, which bounds the scratch memory.
//
// `compare` sets a bit for each pair of the round that overlaps, and marks the boxes that a kept
// box of an earlier round suppresses. `resolve` then settles kTile boxes at a time: every box is
// kept unless a kept one before it overlaps it, repeated until nothing changes. That takes as many
// steps as the longest chain of overlaps, which is usually a handful.
//
// Where suppression is not greedy, `compare` marks every box that a better one overlaps, and
// `resolve` only lists the others.
#include "common/cuda/kernel.cuh"
#include "nms/math.h"

namespace pyops::nms {
namespace {

using namespace cuda;

constexpr int kRound = 8192, kRoundWords = kRound / kWarp;
constexpr int kTile = 512, kTileWords = kTile / kWarp;
constexpr int kThreads = 128;  // A block of `compare` takes as many boxes against as many others.

struct Setup {
  View scores;
  void* keys;
  int* count;
  uint8_t* beaten;
};

// Clears the rounds' state, and turns each score into an integer of the same order. Torch's radix
// sort would order NaNs by their bits, and put those with the sign set last.
template <class T>
__global__ void __launch_bounds__(kThreads) set_up(const __grid_constant__ Setup setup) {
  using Key = std::conditional_t<sizeof(T) == 8, int64_t,
                                 std::conditional_t<sizeof(T) == 4, int32_t, int16_t>>;
  constexpr Key kLargest = std::numeric_limits<Key>::max();
  const int box = blockIdx.x * kThreads + threadIdx.x;
  if (box >= setup.scores.size[0]) return;
  const T score = *setup.scores.at<T>(box);
  const Key bits = bit_cast<Key>(score), magnitude = bits & kLargest;
  const Key key = bits < 0 ? -magnitude : magnitude;
  static_cast<Key*>(setup.keys)[box] = Acc<T>(score) != Acc<T>(score) ? kLargest : key;
  setup.beaten[box] = 0;
  if (box == 0) *setup.count = 0;
}

template <class Rule>
struct Entry {
  typename Rule::template Box<typename Rule::Scalar> box;
  int64_t key;
};

struct Round {
  Problem problem;
  const int64_t* order;
  Range ranks;
  int stride;         // The boxes in a whole round.
  unsigned* overlap;  // [word][box]: bit b is set if the round's box 32 * word + b overlaps `box`.
  int* count;         // Of the kept boxes.
  uint8_t* beaten;    // For each rank: whether it is suppressed whatever `resolve` keeps.
};

template <class Rule>
struct Comparison {
  Round round;
  Rule rule;

  __device__ __forceinline__ Entry<Rule> read(int64_t index) const {
    return {rule.read(round.problem.boxes, index), class_key(round.problem.classes, index)};
  }
};

// A bit for each of up to 32 `rivals` that suppresses `entry`.
template <class Rule>
__device__ __forceinline__ unsigned suppressors(const Rule& rule, const Entry<Rule>* rivals,
                                                int count, const Entry<Rule>& entry) {
  unsigned bits = 0;
  if constexpr (Rule::kScreens) {
#pragma unroll 8
    for (int b = 0; b < count; ++b) {
      bits |= unsigned((rivals[b].key == entry.key) & rule.may_suppress(rivals[b].box, entry.box))
              << b;
    }
    // Each lane visits only its own survivors, so the warp takes as many steps as the busiest.
    for (unsigned left = bits; left; left &= left - 1) {
      const int b = __ffs(left) - 1;
      if (!rule.suppresses(rivals[b].box, entry.box)) bits &= ~(1u << b);
    }
  } else {
    for (int b = 0; b < count; ++b) {
      bits |= unsigned(rivals[b].key == entry.key && rule.may_suppress(rivals[b].box, entry.box))
              << b;
    }
  }
  return bits;
}

// blockIdx.y picks boxes of the round. blockIdx.x picks the others: first the round's, then the
// rivals from earlier rounds.
template <class Rule>
__global__ void __launch_bounds__(kThreads, 4)
    compare(const __grid_constant__ Comparison<Rule> comparison) {
  const Round& round = comparison.round;
  const Problem& problem = round.problem;
  const bool within = blockIdx.x < gridDim.y;
  const int first = (within ? blockIdx.x : blockIdx.x - gridDim.y) * kThreads, kept = *round.count;
  const int earlier = problem.greedy ? kept : round.ranks.begin;
  const int others = std::min((within ? round.ranks.size() : earlier) - first, int(kThreads));
  if (kept >= problem.max_kept || others <= 0 || (within && blockIdx.x > blockIdx.y)) return;

  Entry<Rule>* const shared = shared_memory<Entry<Rule>>();
  const int64_t* const earlier_indices = problem.greedy ? problem.kept : round.order;
  const int64_t* const indices = within ? round.order + round.ranks.begin : earlier_indices;
  if (int(threadIdx.x) < others)
    shared[threadIdx.x] = comparison.read(indices[first + threadIdx.x]);
  __syncthreads();
  const int box = blockIdx.y * kThreads + threadIdx.x;
  if (box >= round.ranks.size()) return;

  const Entry<Rule> entry = comparison.read(round.order[round.ranks.begin + box]);
  const int before = within ? std::min(others, box - first) : others;
  for (int word = 0; word * kWarp < others; ++word) {
    const int count = std::min(before - word * kWarp, int(kWarp));
    const unsigned bits = suppressors(comparison.rule, shared + word * kWarp, count, entry);
    if (within && problem.greedy) {
      round.overlap[(first / kWarp + word) * round.stride + box] = bits;
    } else if (bits) {
      round.beaten[round.ranks.begin + box] = 1;
      return;
    }
  }
}

__global__ void __launch_bounds__(kTile, 1) resolve(const __grid_constant__ Round round) {
  const Problem& problem = round.problem;
  unsigned* const kept = shared_memory<unsigned>();  // A bit for each box of the round.
  int count = *round.count;
  for (int first = 0; first < round.ranks.size() && count < problem.max_kept; first += kTile) {
    const int box = first + threadIdx.x, rank = round.ranks.begin + box;
    bool alive = rank < round.ranks.end && !round.beaten[rank];
    const auto overlap = [&](int word) { return round.overlap[word * round.stride + box]; };
    unsigned rivals[kTileWords] = {};
    if (alive && problem.greedy) {
      unsigned hits = 0;
#pragma unroll 16
      for (int word = 0; word < first / kWarp; ++word) hits |= overlap(word) & kept[word];
      unrolled<kTileWords>(warp_index() + 1,
                           [&](int i) { rivals[i] = overlap(first / kWarp + i); });
      alive = hits == 0;
    }

    unsigned* const tile = kept + first / kWarp;
    bool keep = alive, changed;
    do {
      const unsigned votes = __ballot_sync(kAllLanes, keep);
      if (lane_index() == 0) tile[warp_index()] = votes;
      __syncthreads();
      unsigned hits = 0;
      unrolled<kTileWords>(kTileWords, [&](int i) { hits |= rivals[i] & tile[i]; });
      changed = keep != (alive && hits == 0);
      keep = alive && hits == 0;
    } while (__syncthreads_or(changed));

    int slot = count + __popc(tile[warp_index()] & ((1u << lane_index()) - 1));
    unrolled<kTileWords>(kTileWords, [&](int i) {
      slot += i < warp_index() ? __popc(tile[i]) : 0;
      count += __popc(tile[i]);
    });
    if (keep && slot < problem.max_kept) problem.kept[slot] = round.order[rank];
  }
  __syncthreads();  // Every thread has read the old count.
  if (threadIdx.x == 0) *round.count = std::min(count, problem.max_kept);
}

template <class Rule>
int suppress_by(const Rule& rule, const Problem& problem, const Ranking& ranking,
                Context& context) {
  const int boxes = int(problem.boxes.size[0]), stride = std::min(boxes, kRound);
  int* const state = context.scratch<int>(1 + ceil_div(boxes, sizeof(int)));
  uint8_t* const beaten = reinterpret_cast<uint8_t*>(state + 1);
  const int64_t* const order = ranking([&](void* keys) {
    dispatch_float(problem.scores.dtype, [&]<class T>() {
      launch(context, set_up<T>, ceil_div(boxes, kThreads), 1, kThreads, 0,
             Setup{problem.scores, keys, state, beaten});
    });
  });
  unsigned* const overlap =
      problem.greedy ? context.scratch<unsigned>(ceil_div(stride, kWarp) * stride) : nullptr;
  Round round{problem, order, {}, stride, overlap, state, beaten};
  for (int begin = 0; begin < boxes; begin += kRound) {
    round.ranks = {begin, std::min(begin + kRound, boxes)};
    const int blocks = ceil_div(round.ranks.size(), kThreads);
    const int max_earlier = problem.greedy ? std::min(begin, problem.max_kept) : begin;
    launch(context, compare<Rule>, blocks + ceil_div(max_earlier, kThreads), blocks, kThreads,
           kThreads * sizeof(Entry<Rule>), Comparison<Rule>{round, rule});
    launch(context, resolve, 1, 1, kTile, kRoundWords * sizeof(unsigned), round);
  }
  return download(context, round.count);
}

}  // namespace

int suppress(const Problem& problem, Context& context, const Ranking& ranking) {
  return dispatch_rule(
      problem, [&](const auto& rule) { return suppress_by(rule, problem, ranking, context); });
}

}  // namespace pyops::nms
