// RoIPool forward on the CPU. The part of a map that some boxes cover is copied into blocks of
// channels, which go on the vector lanes.
#include <array>
#include <bit>

#include "common/cpu/vector_math.h"
#include "roi_pool/cpu_plan.h"

namespace pyops::roi_pool {
namespace {

// A rectangle of a map, as [row][column][N].
template <int N, class S>
struct Packed {
  using A = Acc<S>;
  // A pixel's channels are kParts vectors of kStep.
  static constexpr int kStep = Block<A, N>::kStep, kParts = Block<A, N>::kParts;
  using V = Values<A, kStep>;
  using I = Indices<A, kStep>;
  using Maxima = std::array<Maximum<V, I>, kParts>;

  const S* data;
  int top, left;
  int64_t pitch;  // Pixels from one row to the next.
  int width;      // The width of the whole map.

  PYOPS_INLINE const S* at(int y, int x) const {
    return data + N * ((y - top) * pitch + (x - left));
  }

  static PYOPS_INLINE Maxima filled_with(A value) {
    Maxima maxima;
    maxima.fill({splat<V>(value), I{} - 1});
    return maxima;
  }

  // The maxima of a bin that is not empty.
  template <bool kSources>
  PYOPS_INLINE Maxima largest(Range down, Range across) const {
    if constexpr (N == 1) {
      if (down.size() * across.size() > 6) return {largest_by_vectors<kSources>(down, across)};
    }
    Maxima maxima = filled_with(-kInfinity<A>);
    for (int y = down.begin; y < down.end; ++y) {
      const S* pixel = at(y, across.begin);
      I index = I{} + (y * width + across.begin);
      for (int x = 0; x < across.size(); ++x, index += 1) {
        const auto block = Block<A, N>::read(pixel + x * N);
        PYOPS_UNROLL
        for (int part = 0; part < kParts; ++part) maxima[part].offer(block.part[part], index);
      }
    }
    return maxima;
  }

  // For a single channel, which has its columns on the lanes.
  template <bool kSources>
  PYOPS_INLINE Maximum<A, int> largest_by_vectors(Range down, Range across) const {
    constexpr int L = kLanes<A>;
    using Lanes = Indices<A, L>;
    Maximum<Vec<A>, Lanes> per_lane{broadcast(-kInfinity<A>), Lanes{} - 1};
    const Lanes lanes = __builtin_convertvector(lane_numbers<A>(), Lanes);
    for (int y = down.begin; y < down.end; ++y) {
      for (int x = across.begin; x < across.end; x += L) {
        per_lane.offer(load_up_to(at(y, x), across.end - x, -kInfinity<A>),
                       lanes + (y * width + x));
      }
    }
    if (!kSources) return {lane_max(per_lane.value), 0};
    const Lanes tied_sources =
        per_lane.value == lane_max(per_lane.value) ? per_lane.source : Lanes{} + kMaxSource;
    const int source = int(reduce(tied_sources, [](Lanes a, Lanes b) { return a < b ? a : b; }));
    return {per_lane.value[std::countr_zero(lane_bits(tied_sources == source))], source};
  }

  static constexpr int kMaxSource = std::numeric_limits<int>::max();
};

// Pools one box into values[bin][N]. With kSources it also writes the sources: [bin][channels] for
// each vector of channels, with `part_stride` between those vectors.
template <bool kSources, int N, class S, class A = Acc<S>>
PYOPS_FLATTEN void pool_box(const Packed<N, S> packed, const Region<A> region, const Range* columns,
                            A* values, int* sources, int channels, int64_t part_stride,
                            int64_t ahead, Prefetcher output_prefetcher) {
  constexpr int kStep = Packed<N, S>::kStep, kParts = Packed<N, S>::kParts;
  const int64_t bins = region.x.bins;
  Range previous_rows{-1, -1};
  for (int i = 0; i < region.y.bins;
       ++i, values += bins * N, sources += kSources * bins * channels) {
    const Range rows = region.y[i];
    // In a box with fewer pixels than bins, a row of bins may repeat the one above it.
    if (std::exchange(previous_rows, rows) == rows) {
      std::copy_n(values - bins * N, bins * N, values);
      for (int part = 0; part < kParts && kSources; ++part) {
        int* const part_sources = sources + part * part_stride;
        std::copy_n(part_sources - bins * channels, bins * channels, part_sources);
      }
      continue;
    }
    for (int j = 0; j < bins; ++j) {
      if (N > kNarrowBlock) output_prefetcher.step();
      const auto maxima = rows.empty() || columns[j].empty()
                              ? packed.filled_with(region.initial(rows, columns[j]))
                              : packed.template largest<kSources>(rows, columns[j]);
      PYOPS_UNROLL
      for (int part = 0; part < kParts; ++part) {
        store_bits(values + int64_t(j) * N + part * kStep, maxima[part].value);
        if (!kSources) continue;
        int* const part_sources = sources + part * part_stride + int64_t(j) * channels;
        if (N > kNarrowBlock) prefetch(part_sources, ahead);
        if constexpr (N == 1) {
          *part_sources = maxima[part].source;
        } else {
          const auto narrow = __builtin_convertvector(maxima[part].source, Vec<int, kStep>);
          // A whole vector is stored if its extra lanes land on later bins of this row, which
          // overwrite them.
          (bins - j) * channels >= kStep
              ? store_bits(part_sources, narrow)
              : void(memcpy(part_sources, &narrow, channels * sizeof(int)));
        }
      }
    }
  }
}

// A copy of the group's rectangle, made along whichever of rows and columns is adjacent.
template <int N, class T, class A>
Packed<N, A> repack(const View& map, const Group& group, int64_t first, int channels, A* copy) {
  const int top = group.rows.begin, left = group.columns.begin;
  const int64_t height = group.rows.size(), width = group.columns.size();
  const auto from = [&](int y, int x) { return map.at<T>(group.image, first, top + y, left + x); };
  if (N == 1 && group.area() > 0) {
    copy_matrix<T, A>({from(0, 0), map.stride[2], map.stride[3]}, {copy, width, 1}, height, width,
                      width);
  } else if (map.stride[2] == 1 && map.stride[3] != 1) {
    for (int x = 0; x < width; ++x) {
      copy_matrix<T, A>({from(0, x), 1, map.stride[1]}, {copy + x * N, width * N, 1}, height,
                        channels, N);
    }
  } else {
    for (int y = 0; y < height; ++y) {
      pack<N>(Strip<const T>{from(y, 0), map.stride[1], map.stride[3], channels, width},
              copy + y * width * N);
    }
  }
  return {copy, top, left, width, int(map.size[3])};
}

template <int N, class T, bool kInPlace = false>
void pool(const Problem& problem, Context& context) {
  using A = Acc<T>;
  using S = std::conditional_t<kInPlace, T, A>;
  const View &map = problem.map, &pooled = problem.pooled;
  const Plan<A> plan(problem, context.latch);
  const int64_t blocks = ceil_div(map.size[1], N);
  if (blocks == 0) return;
  double pixels = 8.0 * pooled.size[0] * problem.bins();
  const std::vector<Group> groups = plan.groups(ceil_div<int64_t>(max_workers(), blocks), pixels);
  int64_t max_area = 0;
  for (const Group& group : groups) max_area = std::max(max_area, group.area());

  const Tasks tasks(groups.size() * blocks, pixels * blocks);
  const PerWorker<A> packed(context, tasks, kInPlace ? 0 : max_area * N),
      values(context, tasks, int64_t(problem.bins()) * N);
  const PerWorker<Range> columns(context, tasks, pooled.size[3]);
  tasks.run([&](int64_t task, int worker) {
    const Group& group = groups[task / blocks];
    const int64_t first = task % blocks * N;
    const int channels = int(std::min<int64_t>(N, map.size[1] - first));
    Packed<N, S> source{};
    if constexpr (!kInPlace) {
      source = repack<N, T>(map, group, first, channels, packed[worker]);
    } else if (group.area() > 0) {
      source = {map.at<T>(group.image), 0, 0, map.stride[2], int(map.size[3])};
    }
    const int per_part = std::min(channels, Packed<N, S>::kStep);
    const int64_t part_stride = int64_t(per_part) * problem.bins();
    const int64_t ahead = sources_ahead(problem, N);
    for (const int k : group.boxes) {
      const Region<A>& region = plan.regions[k];
      for (int j = 0; j < region.x.bins; ++j) columns[worker][j] = region.x[j];
      const auto pool_one = problem.sources ? pool_box<true, N, S> : pool_box<false, N, S>;
      pool_one(source, region, columns[worker], values[worker],
               problem.sources ? sources_of(problem, k, first) : nullptr, per_part, part_stride,
               ahead, prefetch_bins<N, T>(pooled, k, first, problem.bins()));
      unpack<N>(values[worker], strip_of<N, T>(pooled, k, first, 0, 0, problem.bins()));
    }
  });
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.map.dtype, [&]<class T>() {
    if (problem.map.size[1] == 1 && problem.map.stride[3] == 1)
      return pool<1, T, true>(problem, context);
    // Two vectors of channels amortize the overhead of a bin's short loops, and hide each other's
    // latency.
    constexpr int kWideBlock = 2 * kLanes<Acc<T>>;
    if (problem.map.size[1] % kWideBlock == 0) return pool<kWideBlock, T>(problem, context);
    dispatch_block<kLanes<Acc<T>>>(problem.map.size[1],
                                   [&]<int N>() { pool<N, T>(problem, context); });
  });
}

}  // namespace pyops::roi_pool
