// Sorts points into bins. Each level of each head is a list of its own, which is cut into chunks,
// with a block for each. The sort is a series of steps, and each needs the whole list's last step
// to be complete. So each step is a launch, unless lists are short enough to be one chunk: then one
// launch does them all.
#include <span>

#include "deformable_attention/cuda_bins.cuh"
#include "deformable_attention/cuda_groups.cuh"
#include "deformable_attention/cuda_points.cuh"
#include "deformable_attention/cuda_radix_sort.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace radix_sort;

constexpr int kMaxSingleChunk = 2 * kTile;
constexpr int kMaxChunks = 64;  // Every block reads the counts of all its list's chunks.

template <class A>
struct Params {
  Problem problem;
  LevelTable levels;
  Bins<A> bins;
  Entry* entries[2];  // Each pass moves them from one to the other.
  int* counts;        // [N, heads, levels, chunks, kDigits].
  int chunks, chunk_size;
  // Step 2 * pass counts digits, and the next moves entries. The first step also makes the entries,
  // and the one after the last pass fills the bins.
  Range steps;
};

// One level of one head, and this block's chunk of it.
template <class T>
class List {
 public:
  using A = Acc<T>;

  __device__ __forceinline__ List(const Params<A>& params, const Head& head, int level_index,
                                  int chunk_index)
      : params_(params),
        head_(head),
        level_(params.levels[level_index]),
        level_index_(level_index),
        chunk_index_(chunk_index) {}

  __device__ __forceinline__ void run(int step) const {
    const int pass = step / 2, passes = count_passes(miss_key());
    const Range chunk = this->chunk();
    if (step == 0) {
      make_entries();
      clear_ranges();
      __syncthreads();
    }
    if (step == 2 * passes) fill_bins(entries(pass));
    if (pass >= passes || chunk.empty()) return;
    if (step % 2 == 0) {
      count_digits(entries(pass), chunk, pass, counts() + chunk_index_ * kDigits);
    } else {
      move_entries(entries(pass), entries(pass + 1), chunk, pass, counts(), chunk_index_,
                   ceil_div(size(), params_.chunk_size));
    }
  }

 private:
  __device__ __forceinline__ int queries() const { return int(params_.problem.queries()); }
  __device__ __forceinline__ int size() const { return queries() * level_.points.size(); }

  // Among the head's points.
  __device__ __forceinline__ int first_position() const { return queries() * level_.points.begin; }

  __device__ __forceinline__ Range chunk() const {
    const int begin = chunk_index_ * params_.chunk_size;
    return {begin, std::min(begin + params_.chunk_size, size())};
  }

  // The key of a point that misses the map. Any other's key is its bin.
  __device__ __forceinline__ int miss_key() const {
    return level_.height > 0 && level_.width > 0 ? count_bins(level_) : 0;
  }

  __device__ __forceinline__ Entry* entries(int pass) const {
    return params_.entries[pass % 2] + head_.index * params_.bins.points_per_head +
           first_position();
  }

  __device__ __forceinline__ int* counts() const {
    const int64_t list = head_.index * params_.levels.size() + level_index_;
    return params_.counts + list * params_.chunks * kDigits;
  }

  __device__ __forceinline__ Range* ranges() const {
    return params_.bins.ranges + head_.index * params_.bins.bins_per_head +
           first_bin(level_.start, level_index_);
  }

  // An entry's index counts through the queries and their points on this level.
  __device__ __forceinline__ int query_of(int index) const {
    return unsigned(index) / unsigned(level_.points.size());
  }

  __device__ __forceinline__ Point<A> point_of(int index) const {
    const Problem& problem = params_.problem;
    const int query = query_of(index), point = index - query * level_.points.size();
    const int64_t row = (head_.image * queries() + query) * problem.heads() + head_.head;
    return read_point<T>(problem, row * problem.points() + level_.points.begin + point);
  }

  // Calls use(position, load(position)) for the chunk, with a thread's loads in flight together.
  template <class Load, class Use>
  __device__ __forceinline__ void for_each_position(Load load, Use use) const {
    const Range chunk = this->chunk();
    for (int first = chunk.begin + threadIdx.x; first < chunk.end; first += kTile) {
      decltype(load(0)) loaded[kThreadEntries];
#pragma unroll
      for (int i = 0; i < kThreadEntries; ++i) {
        loaded[i] = load(std::min(first + i * kThreads, chunk.end - 1));
      }
#pragma unroll
      for (int i = 0; i < kThreadEntries; ++i) {
        if (first + i * kThreads < chunk.end) use(first + i * kThreads, loaded[i]);
      }
    }
  }

  __device__ __forceinline__ void make_entries() const {
    for_each_position([&](int index) { return point_of(index); },
                      [&](int index, const Point<A>& point) {
                        const Place<A> place = find_place(point, level_);
                        const int bin = bin_at(level_, place.top, place.left);
                        entries(0)[index] = {place.reaches_map ? bin : miss_key(), index};
                      });
  }

  __device__ __forceinline__ void clear_ranges() const {
    const int step = params_.chunks * kThreads;
    for (int bin = chunk_index_ * kThreads + threadIdx.x; bin < miss_key(); bin += step) {
      ranges()[bin] = {};
    }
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
    for_each_position(load, [&](int i, const Loaded& loaded) {
      const int position = first_position() + i, bin = loaded.entry.key;
      if (position % kWindow == 0) {
        bins.window_bins[head_.index * bins.windows_per_head + position / kWindow] =
            bin == miss_key() ? kNoBin : unsigned(first_bin(level_.start, level_index_) + bin);
      }
      if (bin == miss_key()) return;
      if (loaded.is_first) ranges()[bin].begin = position;
      if (loaded.is_last) ranges()[bin].end = position + 1;
      store_whole(bins.points + head_.index * bins.points_per_head + position,
                  {find_place(loaded.point, level_).fractions, loaded.point.weight,
                   query_of(loaded.entry.index)});
    });
  }

  const Params<A>& params_;
  const Head head_;
  const Level level_;
  const int level_index_, chunk_index_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    sort_points(const __grid_constant__ Params<Acc<T>> params) {
  for_each_head(params.problem, [&](const Head& head) {
    const List<T> list(params, head, blockIdx.x / params.chunks, blockIdx.x % params.chunks);
#pragma unroll 1
    for (int step = params.steps.begin; step < params.steps.end; ++step) {
      list.run(step);
      __syncthreads();
    }
  });
}

int64_t count_points(const Problem& problem) {
  return problem.images() * problem.heads() * problem.queries() * problem.points();
}

}  // namespace

int64_t sorting_bytes(const Problem& problem) { return 2 * count_points(problem) * sizeof(Entry); }

template <class A>
Bins<A> sort_into_bins(const Problem& problem, const LevelTable& levels, void* working_memory,
                       Context& context) {
  const int64_t heads = problem.images() * problem.heads();
  Bins<A> bins;
  bins.points_per_head = problem.queries() * problem.points();
  bins.bins_per_head = first_bin(problem.cells(), levels.size());
  bins.windows_per_head = ceil_div(bins.points_per_head, kWindow);
  bins.points = context.scratch<BinnedPoint<A>>(heads * bins.points_per_head);
  bins.ranges = context.scratch<Range>(heads * bins.bins_per_head);
  bins.window_bins = context.scratch<unsigned>(heads * bins.windows_per_head);

  int longest = 0;
  int64_t max_key = problem.shapes.data ? first_bin(problem.cells(), 1) : 0;
  for (const Level& level : std::span(problem.levels, problem.level_count)) {
    longest = std::max(longest, int(problem.queries()) * level.points.size());
    max_key = std::max<int64_t>(max_key, count_bins(level));
  }
  const int chunk_size =
      longest <= kMaxSingleChunk ? longest : ceil_div(longest, kMaxChunks * kTile) * kTile;
  const int chunks = ceil_div(longest, chunk_size), steps = 2 * count_passes(max_key) + 1;
  int* const counts = context.scratch<int>(heads * levels.size() * chunks * kDigits);
  Entry* const entries = static_cast<Entry*>(working_memory);
  Params<A> params{problem, levels, bins,       {entries, entries + count_points(problem)},
                   counts,  chunks, chunk_size, {0, 0}};

  dispatch_float(problem.value.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Acc<T>, A>) {
      while (params.steps.end < steps) {
        params.steps = {params.steps.end, chunks == 1 ? steps : params.steps.end + 1};
        launch(context, sort_points<T>, levels.size() * chunks, heads, kThreads, sizeof(Shared),
               params);
      }
    }
  });
  return bins;
}

template Bins<float> sort_into_bins(const Problem&, const LevelTable&, void*, Context&);
template Bins<double> sort_into_bins(const Problem&, const LevelTable&, void*, Context&);

}  // namespace pyops::deformable_attention
