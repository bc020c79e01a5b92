// Sorts points into bins, with a radix sort. Each level of each head is a list of its own, so keys
// are short: a level of up to 65,535 bins takes two passes.
//
// A list is cut into chunks, with a block for each. The sort is a series of steps, and each needs
// the one before to be complete for the whole list. So each step is a launch, unless the lists are
// single chunks, as a decoder's are. Then one launch does all the steps.
#include <span>

#include "common/cuda/radix_sort.cuh"
#include "deformable_attention/cuda_bins.cuh"
#include "deformable_attention/cuda_points.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;
using namespace cuda::radix_sort;

constexpr int kMaxSingleChunk = 2 * kTile;
// Every block reads the counts of all its list's chunks, so there are no more than fill a large
// GPU.
constexpr int kEnoughBlocks = 1024;
constexpr int kMaxChunks = 64;

template <class A>
struct Params {
  Problem problem;
  LevelTable levels;
  HeadBatch heads;
  Bins<A> bins;
  PerHead<Entry> entries;  // Two lists of all the points. Each pass moves them to the other.
  PerHead<int> counts;     // [levels, chunks, kDigits].
  int chunks, chunk_size;
  Divisor by_chunks;
  bool is_one_tile;  // Whether every list is. Then the entries stay in shared memory.
  // Step 2 * pass counts digits, and the next moves entries. The first step also makes the entries,
  // and the one after the last pass fills the bins.
  Range steps;
};

// Calls use(position, load(position)) for a block's `positions`.
template <class Load, class Use>
__device__ __forceinline__ void for_each_position(Range positions, Load load, Use use) {
  constexpr int N = 4;  // A thread's loads in flight.
  int position = positions.begin + threadIdx.x;
#pragma unroll 1
  for (; position + (N - 1) * kThreads < positions.end; position += N * kThreads) {
    decltype(load(0)) loaded[N];
#pragma unroll
    for (int i = 0; i < N; ++i) loaded[i] = load(position + i * kThreads);
#pragma unroll
    for (int i = 0; i < N; ++i) use(position + i * kThreads, loaded[i]);
  }
#pragma unroll 1
  for (; position < positions.end; position += kThreads) use(position, load(position));
}

// One level of one head, and this block's chunk of it. An entry's key is its bin in the level, and
// its index counts through the queries and their points on this level.
template <class T>
class List {
 public:
  using A = Acc<T>;

  __device__ __forceinline__ explicit List(const Params<A>& params)
      : params_(params),
        level_index_(params.by_chunks(blockIdx.x).quotient),
        chunk_index_(params.by_chunks(blockIdx.x).remainder),
        level_(params.levels[level_index_]) {}

  __device__ __forceinline__ void run(int step) const {
    const int pass = step / 2, passes = count_passes(miss_key());
    if (step == 0) clear_ranges();
    if (chunk().empty() || step > 2 * passes) return;
    if (step == 0) {
      count_digits(pass, chunk_counts(), [&](auto count) { make_entries(count); });
    } else if (step == 2 * passes) {
      fill_bins(entries(pass));
    } else if (step % 2 == 0) {
      count_digits(pass, chunk_counts(), [&](auto count) { read_keys(entries(pass), count); });
    } else {
      move_entries(entries(pass), entries(pass + 1), chunk(), pass, counts(), chunk_index_,
                   ceil_div(unsigned(size()), params_.chunk_size));
    }
  }

 private:
  __device__ __forceinline__ int queries() const { return int(params_.problem.queries()); }
  __device__ __forceinline__ int size() const { return queries() * level_.points.size(); }

  // Among the head's points.
  __device__ __forceinline__ int first_position() const { return queries() * level_.points.begin; }

  __device__ __forceinline__ Range chunk() const {
    const int begin = chunk_index_ * params_.chunk_size;
    return {begin, begin + std::min(params_.chunk_size, size() - begin)};
  }

  // The key of a point that misses the map. It is also the number of bins in use.
  __device__ __forceinline__ int miss_key() const {
    return level_.height > 0 && level_.width > 0 ? count_bins(level_) : 0;
  }

  __device__ __forceinline__ Entry* entries(int pass) const {
    if (params_.is_one_tile) return shared_memory<Entry>(sizeof(Shared)) + pass % 2 * kTile;
    return params_.entries.of_block() + pass % 2 * params_.bins.points.size + first_position();
  }

  __device__ __forceinline__ int* counts() const {
    return params_.counts.of_block() + level_index_ * params_.chunks * kDigits;
  }

  __device__ __forceinline__ int* chunk_counts() const { return counts() + chunk_index_ * kDigits; }

  __device__ __forceinline__ BinRange* ranges() const {
    return params_.bins.ranges.of_block() + first_bin(level_.start, level_index_);
  }

  __device__ __forceinline__ int query_of(int index) const {
    return unsigned(index) / unsigned(level_.points.size());
  }

  __device__ __forceinline__ Point<A> point_of(int index) const {
    const Problem& problem = params_.problem;
    const Head head = params_.heads.head_of_block();
    const int64_t* const strides = problem.weights.stride;
    const int64_t first = head.image * strides[0] + head.head * strides[2] + level_.points.begin;
    const unsigned query = query_of(index), point = index - query * level_.points.size();
    return read_point<T>(problem, first + query * strides[1] + point);
  }

  __device__ __forceinline__ void clear_ranges() const {
    // Two at a time. A level's bins start at an even index, and have room for an even number.
    auto* const pairs = aligned_cast<Vector<BinRange, 2>>(ranges());
    const int count = ceil_div(miss_key(), 2), step = params_.chunks * kThreads;
#pragma unroll 1
    for (int i = chunk_index_ * kThreads + threadIdx.x; i < count; i += step) {
      store_whole(pairs + i, {});
    }
  }

  template <class F>
  __device__ __forceinline__ void make_entries(F count) const {
    for_each_position(
        chunk(), [&](int index) { return point_of(index); },
        [&](int index, const Point<A>& point) {
          const Place<A> place = find_place(point, level_);
          const int key = place.reaches_map ? bin_at(level_, place.top, place.left) : miss_key();
          entries(0)[index] = {key, index};
          count(key);
        });
  }

  template <class F>
  __device__ __forceinline__ void read_keys(const Entry* list, F count) const {
    for_each_position(
        chunk(), [&](int i) { return list[i].key; }, [&](int, int key) { count(key); });
  }

  __device__ __forceinline__ void fill_bins(const Entry* sorted) const {
    struct Loaded {
      Entry entry;
      Point<A> point;
      bool is_first, is_last;  // In its bin.
    };
    const Bins<A>& bins = params_.bins;
    const auto load = [&](int i) {
      const Entry entry = sorted[i];
      const int before = i > 0 ? sorted[i - 1].key : -1;
      const int after = i + 1 < size() ? sorted[i + 1].key : -1;
      return Loaded{entry, point_of(entry.index), before != entry.key, after != entry.key};
    };
    for_each_position(chunk(), load, [&](int i, const Loaded& loaded) {
      const unsigned position = first_position() + i;
      const int bin = loaded.entry.key;
      if (position % kWindow == 0) {
        bins.window_bins.of_block()[position / kWindow] =
            bin == miss_key() ? kNoBin : first_bin(level_.start, level_index_) + bin;
      }
      if (bin == miss_key()) return;
      if (loaded.is_first) ranges()[bin].begin = position;
      if (loaded.is_last) ranges()[bin].end = position + 1;
      store_whole(bins.points.of_block() + position,
                  {find_place(loaded.point, level_).fractions, loaded.point.weight,
                   query_of(loaded.entry.index)});
    });
  }

  const Params<A>& params_;
  const int level_index_, chunk_index_;
  const Level level_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, blocks_per_sm<T>(3))
    sort_points(const __grid_constant__ Params<Acc<T>> params) {
#pragma unroll 1
  for (int step = params.steps.begin; step < params.steps.end; ++step) {
    List<T>(params).run(step);
    __syncthreads();
  }
}

template <class A>
auto choose_kernel(const Problem& problem) {
  if constexpr (std::is_same_v<A, float>) {
    const auto has = [&](DType dtype) {
      return problem.locations.dtype == dtype || problem.weights.dtype == dtype;
    };
    if (has(DType::Float16)) return &sort_points<Half>;
    if (has(DType::BFloat16)) return &sort_points<BFloat16>;
  }
  return &sort_points<A>;
}

std::span<const Level> host_levels(const Problem& problem) {
  return {problem.levels, size_t(problem.level_count)};
}

int longest_list(const Problem& problem) {
  int points = 0;
  for (const Level& level : host_levels(problem)) points = std::max(points, level.points.size());
  return int(problem.queries()) * points;
}

int max_chunks(const Problem& problem) {
  const int longest = longest_list(problem);
  return longest <= kMaxSingleChunk ? 1 : std::min(ceil_div(longest, kTile), int(kMaxChunks));
}

int count_steps(const Problem& problem) {
  int64_t max_key = problem.shapes.data ? first_bin(problem.cells(), 1) : 0;
  for (const Level& level : host_levels(problem)) {
    max_key = std::max<int64_t>(max_key, count_bins(level));
  }
  return 2 * count_passes(max_key) + 1;
}

int64_t entries_per_head(const Problem& problem) {
  return 2 * problem.queries() * problem.points();
}

int64_t counts_per_head(const Problem& problem) {
  return int64_t(problem.level_count) * max_chunks(problem) * kDigits;
}

}  // namespace

int64_t sorting_bytes(const Problem& problem) {
  return entries_per_head(problem) * sizeof(Entry) + counts_per_head(problem) * sizeof(int);
}

template <class A>
void sort_into_bins(const Problem& problem, const LevelTable& levels, const HeadBatch& heads,
                    const Bins<A>& bins, void* working_memory, Context& context) {
  const int64_t lists = int64_t(heads.size()) * levels.size();
  const int wanted_chunks = int(std::clamp<int64_t>(kEnoughBlocks / lists, 1, max_chunks(problem)));
  const int longest = longest_list(problem);
  const int chunk_size = ceil_div(longest, wanted_chunks * kTile) * kTile;
  const int chunks = ceil_div(longest, chunk_size), steps = count_steps(problem);
  const bool is_one_tile = longest <= kTile;

  const PerHead<Entry> entries{static_cast<Entry*>(working_memory), entries_per_head(problem)};
  const PerHead<int> counts{reinterpret_cast<int*>(entries.data + heads.size() * entries.size),
                            counts_per_head(problem)};
  Params<A> params{problem, levels,     heads,           bins,        entries, counts,
                   chunks,  chunk_size, Divisor(chunks), is_one_tile, {0, 0}};
  const size_t shared_bytes = sizeof(Shared) + (is_one_tile ? 2 * kTile * sizeof(Entry) : 0);
  while (params.steps.end < steps) {
    params.steps = {params.steps.end, chunks == 1 ? steps : params.steps.end + 1};
    launch(context, choose_kernel<A>(problem), levels.size() * chunks, heads.size(), kThreads,
           shared_bytes, params);
  }
}

template void sort_into_bins(const Problem&, const LevelTable&, const HeadBatch&,
                             const Bins<float>&, void*, Context&);
template void sort_into_bins(const Problem&, const LevelTable&, const HeadBatch&,
                             const Bins<double>&, void*, Context&);

}  // namespace pyops::deformable_attention
