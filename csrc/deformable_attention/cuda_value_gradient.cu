// The gradient of the value, as a gather. The points are sorted into bins, and a group of lanes
// sums one cell from the four bins round it, in the points' order. Each element is written once: no
// floating-point atomics, no pass to zero the gradient, the same bits every run.
//
// Coarse levels have hundreds of points in a bin, and any bin may have them all. Such a bin is
// first cut into pieces. A warp sums a piece for all four taps, and the cells add those sums.
#include "deformable_attention/cuda_value_gradient.cuh"

#include "deformable_attention/cuda_bins.cuh"
#include "deformable_attention/cuda_groups.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

constexpr int kWarps = kGroupThreads / kWarp;
constexpr int kMinPieceShift = 2;  // A piece has at least 2^this windows, if its bin has.

template <class A>
struct Params {
  Problem problem;
  LevelTable levels;
  Groups groups;
  Bins<A> bins;
  A* piece_sums;  // [N, heads, windows, kTaps, channels].
};

// A crowded bin holds the start of at least one window, which no other bin does.
__device__ __forceinline__ bool is_crowded(Range bin) { return bin.size() >= kWindow; }

// The pieces of a crowded bin. They are numbered as the first of the windows that start in it, so
// each has a warp and a place for its sums, without any count of the crowded bins. Their length is
// about the root of the bin's, so that neither a warp nor a cell has much to add.
class Pieces {
 public:
  __device__ __forceinline__ explicit Pieces(Range bin) : bin_(bin) {
    const int first = ceil_div(unsigned(bin.begin), kWindow);
    const int windows = ceil_div(unsigned(bin.end), kWindow) - first;
    shift_ = std::max((31 - __clz(windows)) / 2, int(kMinPieceShift));
    numbers_ = {first, first + ((windows - 1) >> shift_) + 1};
  }

  __device__ __forceinline__ Range numbers() const { return numbers_; }

  __device__ __forceinline__ Range positions(int number) const {
    const int length = kWindow << shift_, begin = bin_.begin + (number - numbers_.begin) * length;
    return {begin, number + 1 == numbers_.end ? bin_.end : begin + length};
  }

 private:
  Range bin_, numbers_;
  int shift_;
};

template <class A>
__device__ __forceinline__ Vector<A, kTaps> tap_weights(const BinnedPoint<A>& point) {
  const Taps<A> weights = point.fractions.tap_weights(point.weight);
  return {weights.top_left, weights.top_right, weights.bottom_left, weights.bottom_right};
}

// The result's gradient at each query, from `channel` on.
template <class T, int V>
__device__ __forceinline__ Rows<T, V> grad_rows(const Problem& problem, const Head& head,
                                                int channel) {
  return {problem.output.at<T>(head.image, 0, head.head) + channel, problem.output.stride[1]};
}

template <class A>
__device__ __forceinline__ A* piece_sums_of(const Params<A>& params, const Head& head) {
  return params.piece_sums +
         head.index * params.bins.windows_per_head * kTaps * params.problem.channels();
}

// Sums the points at `positions` for each of their taps. Every lane gets the sums of its channels.
template <class T, class A, int V>
__device__ __forceinline__ void sum_piece(Groups groups, const BinnedPoint<A>* points,
                                          Range positions, const Rows<T, V>& grads,
                                          Vector<A, V> (&sums)[kTaps]) {
  Exchange<A>& exchange = *shared_memory<Exchange<A>>();
  const int first_slot = groups.first_slot();
  for (; !positions.empty(); positions.begin += kWarp) {
    const int position = positions.begin + lane_index();
    const auto point = position < positions.end ? points[position] : BinnedPoint<A>{{}, 0, kNoRow};
    __syncwarp();  // The last terms may still be in use.
    exchange.rows[first_slot + groups.member()].item[0] = point.query;
    exchange.weights[first_slot + groups.member()] = tap_weights(point);
    __syncwarp();
    for (int slot = first_slot; slot < first_slot + groups.size(); slot += kMinGroupSize) {
      Vector<T, V> loaded[kMinGroupSize];
#pragma unroll
      for (int i = 0; i < kMinGroupSize; ++i) loaded[i] = grads[exchange.rows[slot + i].item[0]];
#pragma unroll
      for (int i = 0; i < kMinGroupSize; ++i) {
        const auto weights = exchange.weights[slot + i];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) add_row(sums[tap], weights.item[tap], loaded[i]);
      }
    }
  }
#pragma unroll 1
  for (int distance = groups.size(); distance < kWarp; distance *= 2) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (A& sum : sums[tap].item) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }
}

// A warp for each window sums the piece of that number, if there is one.
template <class T, int V>
__global__ void __launch_bounds__(kGroupThreads, 3)
    sum_pieces(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const Bins<A>& bins = params.bins;
  const Groups groups = params.groups;
  const int window = blockIdx.x * kWarps + warp_index(), channels = params.problem.channels();
  if (window >= bins.windows_per_head) return;

  for_each_head(params.problem, [&](const Head& head) {
    const unsigned bin_index = bins.window_bins[head.index * bins.windows_per_head + window];
    if (bin_index == kNoBin) return;
    const Range bin = bins.ranges[head.index * bins.bins_per_head + bin_index];
    if (!is_crowded(bin)) return;
    const Pieces pieces(bin);
    if (!pieces.numbers().contains(window)) return;

    for (int slab = 0; slab < channels; slab += groups.size() * V) {
      const int channel = slab + groups.member() * V;
      Vector<A, V> sums[kTaps] = {};
      sum_piece(groups, bins.points + head.index * bins.points_per_head, pieces.positions(window),
                grad_rows<T, V>(params.problem, head, channel < channels ? channel : slab), sums);
      if (channel >= channels || lane_index() >= groups.size()) continue;
      A* const target = piece_sums_of(params, head) + int64_t(window) * kTaps * channels + channel;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) store_row(target + int64_t(tap) * channels, sums[tap]);
    }
  });
}

// For each tap, the bin in which that tap is `cell`.
template <class A>
__device__ __forceinline__ void find_bins(const Params<A>& params, const Head& head, int cell,
                                          Range (&around)[kTaps]) {
  const int index = params.levels.level_of_cell(cell);
  const Level level = params.levels[index];
  const int y = unsigned(cell - level.start) / level.width,
            x = cell - level.start - y * level.width;
  const Range* const ranges =
      params.bins.ranges + head.index * params.bins.bins_per_head + first_bin(level.start, index);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    around[tap] = ranges[bin_at(level, y - tap / 2, x - tap % 2)];
}

// Adds a list of terms for each tap, side by side. term_of(tap, number, row, weight) gives one.
template <class T, class A, int V, class F>
__device__ __forceinline__ void add_lists(Groups groups, const Rows<T, V>& rows,
                                          const Range (&lists)[kTaps], Vector<A, V>& sums,
                                          F term_of) {
  int longest = 0;
#pragma unroll
  for (const Range& list : lists) longest = std::max(longest, list.size());
  add_terms(groups, rows, longest, sums, [&](int item) {
    Terms<A> terms{{kNoRow, kNoRow, kNoRow, kNoRow}, {}};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (item >= lists[tap].size()) continue;
      term_of(tap, lists[tap].begin + item, terms.rows.item[tap], terms.weights.item[tap]);
    }
    return terms;
  });
}

template <class T, int V>
__global__ void __launch_bounds__(kGroupThreads, 3)
    gather_cells(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const Groups groups = params.groups;
  const int cell = blockIdx.x * groups.per_block() + groups.index(), channels = problem.channels();

  for_each_head(problem, [&](const Head& head) {
    Range around[kTaps] = {};
    if (cell < problem.cells() && !params.levels.refused()) find_bins(params, head, cell, around);
    const BinnedPoint<A>* const points =
        params.bins.points + head.index * params.bins.points_per_head;

    for (int slab = 0; slab < channels; slab += groups.size() * V) {
      // Lanes past the last channel read the slab's first, and write nothing.
      const int channel = slab + groups.member() * V;
      const int source_channel = channel < channels ? channel : slab;
      Vector<A, V> sums = {};
      Range lists[kTaps];
      bool has_pieces = false;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        has_pieces |= is_crowded(around[tap]);
        lists[tap] = is_crowded(around[tap]) ? Range{} : around[tap];
      }
      add_lists(groups, grad_rows<T, V>(problem, head, source_channel), lists, sums,
                [&](int tap, int position, int& row, A& weight) {
                  const BinnedPoint<A> point = points[position];
                  row = point.query;
                  weight = tap_weights(point).item[tap];
                });
      if (__any_sync(kAllLanes, has_pieces)) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          lists[tap] = is_crowded(around[tap]) ? Pieces(around[tap]).numbers() : Range{};
        }
        const Rows<A, V> piece_sums(piece_sums_of(params, head) + source_channel, channels);
        add_lists(groups, piece_sums, lists, sums, [&](int tap, int number, int& row, A& weight) {
          row = number * kTaps + tap;
          weight = 1;
        });
      }
      if (cell < problem.cells() && channel < channels) {
        const int64_t row = (head.image * problem.cells() + cell) * problem.heads() + head.head;
        store_row(static_cast<T*>(problem.value_grad) + row * channels + channel, sums);
      }
    }
  });
}

template <class T, int V>
void gather(const Problem& problem, const LevelTable& levels, Context& context) {
  using A = Acc<T>;
  const int64_t heads = problem.images() * problem.heads();
  const int64_t windows = ceil_div(problem.queries() * problem.points(), kWindow);
  // The sort is done with its memory before the pieces are summed.
  const int64_t sums_bytes = heads * windows * kTaps * problem.channels() * sizeof(A);
  void* const memory = context.scratch<char>(std::max(sums_bytes, sorting_bytes(problem)));

  const Groups groups(problem.channels(), V);
  const Params<A> params{problem, levels, groups,
                         sort_into_bins<A>(problem, levels, memory, context),
                         static_cast<A*>(memory)};
  launch(context, sum_pieces<T, V>, ceil_div(windows, kWarps), heads, kGroupThreads,
         sizeof(Exchange<A>), params);
  launch(context, gather_cells<T, V>, ceil_div(problem.cells(), groups.per_block()), heads,
         kGroupThreads, sizeof(Exchange<A>), params);
}

}  // namespace

void write_value_gradient(const Problem& problem, const LevelTable& levels, Context& context) {
  dispatch_lanes({problem.output},
                 [&]<class T, int V>() { gather<T, V>(problem, levels, context); });
}

}  // namespace pyops::deformable_attention
