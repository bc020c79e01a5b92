// The taps of a few queries of one head, found with points on the vector lanes.
#pragma once

#include <span>

#include "common/cpu/vector_math.h"
#include "deformable_attention/cpu_rows.h"
#include "deformable_attention/math.h"

namespace pyops::deformable_attention {

constexpr int kTaps = 4;

// A tap that is off the map gets a cell from -kSpareCells to -1. They differ from point to point,
// so that additions to them do not wait for each other.
template <class A>
constexpr int kSpareCells = cpu::kLanes<A>;

// The points of consecutive levels.
inline Range points_of(std::span<const Level> levels) {
  return {levels.front().points.begin, levels.back().points.end};
}

// A batch is the points that some consecutive queries of a head have on some consecutive levels,
// laid end to end. Its tables stay in the first-level cache.
template <class A>
class Batch {
 public:
  using V = cpu::Vec<A>;
  using Indices = cpu::Integers<A>;
  using Index = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
  static constexpr int L = cpu::kLanes<A>;

  // The most queries in a batch, if each has this many points.
  static int max_queries(const Problem& problem, int points) {
    const int fitting = std::min(kPoints / points, kChannels / problem.channels());
    return int(std::clamp<int64_t>(fitting, 1, problem.queries()));
  }

  // The room for any batch's points, in whole vectors, with one to spare for copies to overrun.
  static int64_t capacity(const Problem& problem) {
    const int64_t few = std::min<int64_t>(problem.queries(), kPoints) * problem.points();
    return padded<A>(std::max<int64_t>(problem.points(), std::min<int64_t>(few, kPoints))) + L;
  }

  // How many A's of memory a batch takes.
  static int64_t size(const Problem& problem) {
    return kTables * capacity(problem) + max_queries(problem, 1) * padded<A>(problem.channels());
  }

  // The levels have at least one point.
  Batch(const Problem& problem, int64_t image, int head, std::span<const Level> levels, A* memory)
      : image(image),
        head(head),
        points(points_of(levels).size()),
        row_size(padded<A>(problem.channels())),
        max_queries_(max_queries(problem, points)),
        location_rows_(problem.locations, image, head, 2 * int64_t(points_of(levels).begin),
                       2 * int64_t(points)),
        weight_rows_(problem.weights, image, head, points_of(levels).begin, points) {
    const auto take = [&, size = capacity(problem)](int tables) {
      return std::exchange(memory, memory + tables * size);
    };
    locations = take(2);
    weights = take(1);
    heights_ = take(1);
    widths_ = take(1);
    starts_ = reinterpret_cast<Index*>(take(1));
    for (Index*& table : cells) table = reinterpret_cast<Index*>(take(1));
    for (A*& table : factors) table = take(1);
    for (uintptr_t*& table : offsets) table = reinterpret_cast<uintptr_t*>(take(2));
    rows = memory;
    describe_levels(levels);
  }

  // Loads each batch of the queries in [begin, end), and calls f().
  template <class F>
  PYOPS_INLINE void for_each(int64_t begin, int64_t end, F f) {
    for (first = begin; first < end; first += max_queries_) {
      queries = int(std::min<int64_t>(max_queries_, end - first));
      location_rows_.read(first, queries, locations, 2 * int64_t(points));
      weight_rows_.read(first, queries, weights, points);
      f();
    }
  }

  // Copies the batch's rows of a [N, Q, heads, last] tensor to `target`, or from `source`.
  void read(const View& tensor, A* target, int64_t stride) const {
    HeadRows<A>(tensor, image, head).read(first, queries, target, stride);
  }
  void write(const View& tensor, const A* source, int64_t stride) const {
    HeadRows<A>(tensor, image, head).write(first, queries, source, stride);
  }

  // A vector of points. Those that do not reach their maps are at (0, 0).
  struct Placed {
    V height, width;
    Indices reaches, row, column;  // The last two are the top left tap's.
    Fractions<V> fractions;
  };

  PYOPS_INLINE Placed place(int64_t point) const {
    const V low = cpu::load(locations + 2 * point), high = cpu::load(locations + 2 * point + L);
    const V height = cpu::load(heights_ + point), width = cpu::load(widths_ + point);
    V x = to_coordinate(cpu::shuffle<[](int i) { return 2 * i; }>(low, high), width);
    V y = to_coordinate(cpu::shuffle<[](int i) { return 2 * i + 1; }>(low, high), height);
    const Indices reaches = reaches_map(x, width) & reaches_map(y, height);
    x = reaches ? x : V{};
    y = reaches ? y : V{};
    const Indices row = floor(y), column = floor(x);
    return {height, width, reaches, row, column, {x - to_real(column), y - to_real(row)}};
  }

  // Fills `cells` and `factors`. Cells are counted from the start of `window`, and those outside it
  // count as off the map. Returns whether any may be inside.
  [[gnu::noinline]] bool find_taps(Range window) const {
    using Unsigned = cpu::Vec<std::make_unsigned_t<Index>>;
    const Batch batch = *this;  // Stores to the tables cannot change a local copy.
    const Indices spare = -1 - to_index(cpu::lane_numbers<A>());
    Indices greatest = spare;
    for (int64_t point = 0; point < int64_t(queries) * points; point += L) {
      const Placed at = batch.place(point);
      const Indices width = to_index(at.width), height = to_index(at.height);
      const Indices top_left = cpu::load_bits<Indices>(batch.starts_ + point) - window.begin +
                               at.row * width + at.column;
      const Taps<V> factor =
          at.fractions.tap_weights(at.reaches ? cpu::load(batch.weights + point) : V{});
      const V in_order[kTaps] = {factor.top_left, factor.top_right, factor.bottom_left,
                                 factor.bottom_right};
      PYOPS_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int down = tap / 2, across = tap % 2;
        const Indices cell = top_left + down * width + across;
        const Indices wanted = at.reaches & (Unsigned(at.row + down) < Unsigned(height)) &
                               (Unsigned(at.column + across) < Unsigned(width)) &
                               (Unsigned(cell) < unsigned(window.size()));
        const Indices chosen = wanted ? cell : spare;
        greatest = chosen > greatest ? chosen : greatest;
        cpu::store_bits(batch.cells[tap] + point, chosen);
        cpu::store(batch.factors[tap] + point, in_order[tap]);
      }
    }
    return cpu::any(greatest >= 0);
  }

  // Loads kVectors vectors of a query's row, from `channel` on.
  template <int kVectors>
  PYOPS_INLINE void load_row(int query, int channel, V (&values)[kVectors]) const {
    PYOPS_UNROLL
    for (int i = 0; i < kVectors; ++i)
      values[i] = cpu::load(rows + query * row_size + channel + i * L);
  }

  int64_t image;
  int head;
  int64_t first = 0;  // The first query.
  int queries = 0;
  int points;        // For each query.
  int64_t row_size;  // The channels, padded to whole vectors.
  A *locations, *weights;
  Index* cells[kTaps];
  uintptr_t* offsets[kTaps];  // Where those cells are, in bytes.
  A* factors[kTaps];          // Each tap's bilinear weight times its point's attention weight.
  A* rows;                    // Room for each query's result or its gradient: [queries, row_size].

 private:
  static constexpr int kPoints = 128, kChannels = 2048;  // In a batch of more than one query.
  static constexpr int kTables = 6 + 4 * kTaps;

  static PYOPS_INLINE Indices to_index(V value) { return __builtin_convertvector(value, Indices); }
  static PYOPS_INLINE V to_real(Indices value) { return __builtin_convertvector(value, V); }

  // For values of at least -1.
  static PYOPS_INLINE Indices floor(V value) { return value < 0 ? Indices{} - 1 : to_index(value); }

  void describe_levels(std::span<const Level> levels) {
    int64_t point = 0;
    for (const Level& level : levels) {
      for (int i = 0; i < level.points.size(); ++i, ++point) {
        heights_[point] = A(level.height);
        widths_[point] = A(level.width);
        starts_[point] = level.start;
      }
    }
    for (; point < padded<A>(int64_t(max_queries_) * points); ++point) {
      heights_[point] = heights_[point - points];
      widths_[point] = widths_[point - points];
      starts_[point] = starts_[point - points];
    }
  }

  int max_queries_;
  HeadRows<A> location_rows_, weight_rows_;
  A *heights_, *widths_;  // Of each point's level.
  Index* starts_;
};

}  // namespace pyops::deformable_attention
