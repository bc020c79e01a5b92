// NMS on CUDA, in rounds of kRound boxes, best first, which bounds the scratch memory.
//
// `compare` sets a bit for each pair of the round that overlaps, and marks the boxes that a kept
// box of an earlier round suppresses. `resolve` then settles kTile boxes at a time: every box is
// kept unless a kept one before it overlaps it, repeated until nothing changes. That takes as many
// steps as the longest chain of overlaps, which is usually a handful.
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

template <class A>
struct Entry {
  Candidate<A> box;
  int64_t key;
};

template <class A>
struct Params {
  Problem problem;
  const int64_t* order;
  A threshold;
  Range round;        // Of ranks.
  int stride;         // The boxes in a whole round.
  unsigned* overlap;  // [word][box]: bit b is set if the round's box 32 * word + b overlaps `box`.
  int* count;         // Of the kept boxes.
  uint8_t* beaten;    // For each rank: whether an earlier round suppresses it.
};

template <class A>
__device__ __forceinline__ Entry<A> read_entry(const Problem& problem, int64_t index) {
  return {Candidate<A>::read(problem, index), class_key(problem.classes, index)};
}

// blockIdx.y picks boxes of the round. blockIdx.x picks the others: first the round's, then the
// kept.
template <class A>
__global__ void __launch_bounds__(kThreads) compare(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.problem;
  const bool within = blockIdx.x < gridDim.y;
  const int first = (within ? blockIdx.x : blockIdx.x - gridDim.y) * kThreads, kept = *params.count;
  const int others = std::min((within ? params.round.size() : kept) - first, int(kThreads));
  if (kept >= problem.most || others <= 0 || (within && blockIdx.x > blockIdx.y)) return;

  Entry<A>* const shared = shared_memory<Entry<A>>();
  const int64_t* const indices = within ? params.order + params.round.begin : problem.kept;
  if (int(threadIdx.x) < others)
    shared[threadIdx.x] = read_entry<A>(problem, indices[first + threadIdx.x]);
  __syncthreads();
  const int box = blockIdx.y * kThreads + threadIdx.x;
  if (box >= params.round.size()) return;

  const Entry<A> own = read_entry<A>(problem, params.order[params.round.begin + box]);
  const int before = within ? std::min(others, box - first) : others;
  for (int word = 0; word * kWarp < others; ++word) {
    unsigned bits = 0;
    for (int b = 0; b < std::min(before - word * kWarp, int(kWarp)); ++b) {
      const Entry<A>& other = shared[word * kWarp + b];
      bits |= unsigned(other.key == own.key && other.box.overlaps(own.box, params.threshold)) << b;
    }
    if (within) params.overlap[(first / kWarp + word) * params.stride + box] = bits;
    if (!within && bits) params.beaten[params.round.begin + box] = 1;
  }
}

template <class A>
__global__ void __launch_bounds__(kTile) resolve(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.problem;
  unsigned* const kept = shared_memory<unsigned>();  // A bit for each box of the round.
  int count = *params.count;
  for (int first = 0; first < params.round.size() && count < problem.most; first += kTile) {
    const int box = first + threadIdx.x, rank = params.round.begin + box;
    bool alive = rank < params.round.end && !params.beaten[rank];
    const auto overlap = [&](int word) { return params.overlap[word * params.stride + box]; };
    unsigned rivals[kTileWords] = {};
    if (alive) {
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
    if (keep && slot < problem.most) problem.kept[slot] = params.order[rank];
  }
  __syncthreads();  // Every thread has read the old count.
  if (threadIdx.x == 0) *params.count = std::min(count, problem.most);
}

template <class A>
int suppress_as(const Problem& problem, const Ranking& ranking, Context& context) {
  const int boxes = int(problem.boxes.size[0]), stride = std::min(boxes, kRound);
  int* const state = context.scratch<int>(1 + ceil_div(boxes, sizeof(int)));
  uint8_t* const beaten = reinterpret_cast<uint8_t*>(state + 1);
  const int64_t* const order = ranking([&](void* keys) {
    dispatch_float(problem.scores.dtype, [&]<class T>() {
      launch(context, set_up<T>, ceil_div(boxes, kThreads), 1, kThreads, 0,
             Setup{problem.scores, keys, state, beaten});
    });
  });
  Params<A> params{problem, order,  threshold_as<A>(problem),
                   {},      stride, context.scratch<unsigned>(ceil_div(stride, kWarp) * stride),
                   state,   beaten};
  for (int begin = 0; begin < boxes; begin += kRound) {
    params.round = {begin, std::min(begin + kRound, boxes)};
    const int blocks = ceil_div(params.round.size(), kThreads);
    launch(context, compare<A>, blocks + ceil_div(std::min(begin, problem.most), kThreads), blocks,
           kThreads, kThreads * sizeof(Entry<A>), params);
    launch(context, resolve<A>, 1, 1, kTile, kRoundWords * sizeof(unsigned), params);
  }
  return download(context, params.count);
}

}  // namespace

int suppress(const Problem& problem, Context& context, const Ranking& ranking) {
  return problem.boxes.dtype == DType::Float64 ? suppress_as<double>(problem, ranking, context)
                                               : suppress_as<float>(problem, ranking, context);
}

}  // namespace pyops::nms
