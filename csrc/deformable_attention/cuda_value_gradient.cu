// The gradient of the value, as a gather. The points are sorted into bins, and a group sums one
// cell from the four bins round it. Each element is written once, so there are no floating-point
// atomics and no pass to zero the gradient. The order of a cell's sum depends only on its own
// points.
//
// An encoder's coarse levels have hundreds of points in a bin, and any bin may have them all. Such
// a crowded bin is first cut into pieces. A group sums a piece for all four taps at once, and the
// cells add those sums in place of the points.
//
// Scratch memory is about 32 bytes for each point. To bound it, the heads are taken in batches.
#include "deformable_attention/cuda_value_gradient.cuh"

#include "deformable_attention/cuda_bins.cuh"
#include "deformable_attention/cuda_points.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

// A batch's working memory, unless one head needs more. Its bins take about as much again.
constexpr int64_t kMaxWorkingBytes = 128 << 20;
// About what a large GPU runs at once.
constexpr int kEnoughGroups = 12288;

template <class A>
struct Params {
  Problem problem;
  LevelTable levels;
  HeadBatch heads;
  Bins<A> bins;
  PerHead<A> piece_sums;  // [windows, kTaps, padded channels].
};

__device__ __forceinline__ bool is_crowded(Range bin) { return bin.size() >= kWindow; }

// The pieces of a crowded bin. They take the numbers of the first windows that start in the bin,
// which are no other bin's. So each has a group and a place for its sums, without any list of the
// crowded bins. Their length grows as the square root of the bin's, so that neither a piece nor a
// cell has much to add.
class Pieces {
 public:
  __device__ __forceinline__ explicit Pieces(Range bin) : bin_(bin) {
    const int first = ceil_div(unsigned(bin.begin), kWindow);
    const unsigned windows = unsigned(bin.size()) / kWindow;
    const int log2_windows = 31 - __clz(windows);
    numbers_ = {first, first + int(windows >> std::max(log2_windows / 2 - 1, 0))};
  }

  __device__ __forceinline__ Range numbers() const { return numbers_; }

  __device__ __forceinline__ Range positions(int number) const {
    const int length = ceil_div(unsigned(bin_.size()), numbers_.size());
    const int begin = bin_.begin + (number - numbers_.begin) * length;
    return {begin, std::min(begin + length, bin_.end)};
  }

 private:
  Range bin_, numbers_;
};

// The point at `position`, or one that adds nothing if that is not before `end`.
template <class A>
__device__ __forceinline__ BinnedPoint<A> point_at(const BinnedPoint<A>* points, int position,
                                                   int end) {
  return position < end ? points[position] : BinnedPoint<A>{{}, 0, kNoRow};
}

// Adds the points at `positions` to the sums of each tap. The whole warp must call it.
template <class T, class A>
__device__ __forceinline__ void add_points(const BinnedPoint<A>* points, Range positions,
                                           const Rows<T>& grads, Channels<A> (&sums)[kTaps]) {
  SharedTerms<A>& terms = group_memory<SharedTerms<A>>();
  const int member = member_index();
  BinnedPoint<A> point = point_at(points, positions.begin + member, positions.end);
  while (__any_sync(kAllLanes, !positions.empty())) {
    __syncwarp();  // Other lanes may still be reading the last terms.
    terms.rows[member / kTaps].item[member % kTaps] = point.query;
    terms.weights[member] = tap_weights(point.fractions, point.weight);
    __syncwarp();
    positions.begin += kGroupSize;
    point = point_at(points, positions.begin + member, positions.end);

    const PerTap<int> queries[] = {terms.rows[0], terms.rows[1]};
    LoadedChannels<T> loaded[kGroupSize];
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) loaded[i] = grads[queries[i / kTaps].item[i % kTaps]];
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const PerTap<A> weights = terms.weights[i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) add_row(sums[tap], weights.item[tap], loaded[i]);
    }
  }
}

// A group for each window sums the piece of that number, if there is one.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm<T>(3))
    sum_pieces(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const Bins<A>& bins = params.bins;
  const int window = group_index(), channels = pad_channels(params.problem.channels());
  const unsigned bin_index =
      window < bins.window_bins.size ? bins.window_bins.of_block()[window] : kNoBin;
  const Range bin = bin_index == kNoBin ? BinRange{} : bins.ranges.of_block()[bin_index];
  const bool has_piece = is_crowded(bin) && Pieces(bin).numbers().contains(window);
  if (!__any_sync(kAllLanes, has_piece)) return;
  const Range positions = has_piece ? Pieces(bin).positions(window) : Range{};

  for (int slab = 0; slab < channels; slab += kSlabChannels) {
    const int channel = slab + member_index() * kLaneChannels;
    const Rows<T> grads(params.problem.output, params.heads.head_of_block(), channel);
    Channels<A> sums[kTaps] = {};
    add_points(bins.points.of_block(), positions, grads, sums);
    if (!has_piece || channel >= channels) continue;
    A* const target = params.piece_sums.of_block() + int64_t(window) * kTaps * channels + channel;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) store_vector(target + tap * channels, sums[tap]);
  }
}

// For each tap, the bin whose points have `cell` as that tap.
template <class A>
__device__ __forceinline__ PerTap<Range> find_bins(const Params<A>& params, int cell) {
  const int level_index = params.levels.level_of_cell(cell);
  const Level level = params.levels[level_index];
  if (level.width == 0) return {};  // The shapes were refused.
  const int y = unsigned(cell - level.start) / level.width;
  const int x = cell - level.start - y * level.width;
  const BinRange* const ranges =
      params.bins.ranges.of_block() + first_bin(level.start, level_index);
  const BinRange* const below = ranges + bin_at(level, y, x);
  const BinRange* const above = ranges + bin_at(level, y - 1, x);
  return {below[0], below[-1], above[0], above[-1]};
}

template <class A>
struct CellsMemory {
  SharedTerms<A> terms;
  PerTap<Range> bins[kGroupSize];  // Of each of the group's cells.
};

template <class A>
struct Term {
  int row;
  A weight;
};

// Adds a list of terms for each tap. Lanes `tap` and `tap + kTaps` have that tap's list, and take
// its terms in turn. term_at(position) must give kNoRow past the list's end. The whole warp must
// call this.
template <class T, class A, class F>
__device__ __forceinline__ void add_lists(Range list, const Rows<T>& rows, Channels<A>& sums,
                                          F term_at) {
  static_assert(kSlotsInFlight * kTaps == kGroupSize);
  SharedTerms<A>& terms = group_memory<CellsMemory<A>>().terms;
  const int slot = member_index() / kTaps, tap = member_index() % kTaps;
  int position = list.begin + slot;
  Term<A> term = term_at(position);
  while (__any_sync(kAllLanes, position < list.end)) {
    __syncwarp();  // Other lanes may still be reading the last terms.
    terms.rows[slot].item[tap] = term.row;
    terms.weights[slot].item[tap] = term.weight;
    __syncwarp();
    position += kSlotsInFlight;
    term = term_at(position);
    add_slots(terms, 0, rows, sums);
  }
}

// The sum of a cell, from `channel` on. `bin` is the one for this lane's tap.
template <class T, class A>
__device__ __forceinline__ Channels<A> sum_cell(const Params<A>& params, const Rows<T>& grads,
                                                Range bin, int channel) {
  const int tap = member_index() % kTaps;
  Channels<A> sums = {};
  if (!__any_sync(kAllLanes, !bin.empty())) return sums;

  const Range positions = is_crowded(bin) ? Range{} : bin;
  const BinnedPoint<A>* const points = params.bins.points.of_block();
  add_lists(positions, grads, sums, [&](int position) {
    const BinnedPoint<A> point = point_at(points, position, positions.end);
    const Taps<A> weights = point.fractions.tap_weights(point.weight);
    const A top = tap % 2 ? weights.top_right : weights.top_left;
    const A bottom = tap % 2 ? weights.bottom_right : weights.bottom_left;
    return Term<A>{point.query, tap / 2 ? bottom : top};
  });
  if (!__any_sync(kAllLanes, is_crowded(bin))) return sums;

  const int channels = pad_channels(params.problem.channels());
  const Range numbers = is_crowded(bin) ? Pieces(bin).numbers() : Range{};
  const Rows<A> piece_sums(params.piece_sums.of_block(), channels, channel, channels);
  add_lists(numbers, piece_sums, sums, [&](int number) {
    return number < numbers.end ? Term<A>{number * kTaps + tap, 1} : Term<A>{kNoRow, 0};
  });
  return sums;
}

// A group takes up to kGroupSize cells, and each lane finds the bins of one. That makes an empty
// cell cheap, and most of a decoder's are empty. The cells are a grid apart, so that every group
// has its share of the busy levels.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm<T>(3))
    gather_cells(const __grid_constant__ Params<Acc<T>> params) {
  const Problem& problem = params.problem;
  const int cells = problem.cells(), channels = problem.channels();
  const int step = gridDim.x * kBlockGroups;
  PerTap<Range>* const bins = group_memory<CellsMemory<Acc<T>>>().bins;
  const int64_t own_cell = group_index() + int64_t(member_index()) * step;
  bins[member_index()] = own_cell < cells ? find_bins(params, int(own_cell)) : PerTap<Range>{};
  __syncwarp();

  const Head head = params.heads.head_of_block();
  const int64_t first_row = (head.image * cells + group_index()) * problem.heads() + head.head;
  const int64_t row_step = int64_t(step) * (problem.heads() * channels);
  for (int slab = 0; slab < channels; slab += kSlabChannels) {
    const int channel = slab + member_index() * kLaneChannels;
    const Rows<T> grads(problem.output, head, channel);
    T* row = static_cast<T*>(problem.value_grad) + first_row * channels;
    const PerTap<Range>* cell_bins = bins;
    for (int remaining = cells - group_index(); __any_sync(kAllLanes, remaining > 0);
         remaining -= step) {
      const auto sums = sum_cell(params, grads, cell_bins->item[member_index() % kTaps], channel);
      if (remaining > 0) store_row(row, channel, channels, sums);
      row += row_step;
      ++cell_bins;
    }
  }
}

template <class T>
void gather(const Problem& problem, const LevelTable& levels, Context& context) {
  using A = Acc<T>;
  const int64_t windows = Bins<A>::count_windows(problem);
  const int64_t sums_per_head = windows * kTaps * pad_channels(problem.channels());
  // The sort is done with its working memory before the pieces are summed into it.
  const int64_t bytes = std::max<int64_t>(sums_per_head * sizeof(A), sorting_bytes(problem));
  const int batch_size = head_batch_size(problem, kMaxWorkingBytes / bytes);
  void* const memory = context.scratch<char>(batch_size * bytes);
  const Bins<A> bins(problem, batch_size, context);

  for_each_batch(problem, batch_size, [&](const HeadBatch& heads) {
    sort_into_bins(problem, levels, heads, bins, memory, context);
    const Params<A> params{problem, levels, heads, bins, {static_cast<A*>(memory), sums_per_head}};
    launch_groups<SharedTerms<A>>(context, sum_pieces<T>, windows, params);
    const int64_t cells = problem.cells();
    const int64_t group_cells =
        std::min<int64_t>(ceil_div(heads.size() * cells, kEnoughGroups), kGroupSize);
    launch_groups<CellsMemory<A>>(context, gather_cells<T>, ceil_div(cells, group_cells), params);
  });
}

}  // namespace

void write_value_gradient(const Problem& problem, const LevelTable& levels, Context& context) {
  dispatch_float(problem.value.dtype, [&]<class T>() { gather<T>(problem, levels, context); });
}

}  // namespace pyops::deformable_attention
