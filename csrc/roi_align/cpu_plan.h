// The tap tables and box orderings that the CPU forward and backward kernels share.
#pragma once

#include <memory>
#include <memory_resource>
#include <span>
#include <vector>

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "common/cpu/sort.h"
#include "roi_align/math.h"

namespace pyops::roi_align {

using cpu::Block, cpu::kNarrowBlock, cpu::strip_of;

// Channels per block where a map is repacked: one cache line of floats.
constexpr int kBlock = 16;
// Channels per block on a channels-last map, where longer runs suit the prefetcher.
constexpr int kWideBlock = 64;

// The taps of one box. Those of a row of bins index map rows. Those of a column of bins index
// `columns`, so that neighbouring bins share the vertical sum of a map column.
template <class A>
struct Taps {
  const Tap<A>* taps;
  const int* starts;  // Where each row of bins starts in `taps`, then each column of bins.
  int bins_y;
  const int* columns;  // The map columns that are read.
  int column_count;
  Range rows, span;  // The bounds of the map rows and columns that are read.
  bool adjacent;     // Whether `columns` is exactly `span`.

  std::span<const Tap<A>> of_bin_row(int i) const {
    return {taps + starts[i], taps + starts[i + 1]};
  }
  std::span<const Tap<A>> of_bin_column(int j) const { return of_bin_row(bins_y + j); }
  std::span<const int> map_columns() const { return {columns, size_t(column_count)}; }
  bool empty() const { return rows.empty() || span.empty(); }
  // Without tables, only the bounds and the number of columns are known.
  bool has_tables() const { return starts != nullptr; }
};

// One worker's memory for taps.
template <class A>
class alignas(64) TapBuilder {
 public:
  // The result lasts until the next call.
  Taps<A> build(const Problem& problem, const Region<A>& region) {
    taps_.clear(), columns_.clear();
    starts_.assign(1, 0);
    Range rows{}, span{};
    bool adjacent = true;
    for (int i = 0; i < problem.bins_y(); ++i) {
      region.y.for_each_tap(i, [&](int y, A weight) {
        taps_.push_back({y, weight});
        rows = rows.hull({y, y + 1});
      });
      starts_.push_back(taps_.size());
    }
    const auto column_of = [&](int x) {
      const int count = columns_.size();
      for (int i = count - 1; i >= std::max(count - 2, 0); --i) {
        if (columns_[i] == x) return i;
      }
      adjacent &= count == 0 || x == columns_.back() + 1;
      span = span.hull({x, x + 1});
      columns_.push_back(x);
      return count;
    };
    for (int j = 0; j < problem.bins_x(); ++j) {
      region.x.for_each_tap(j, [&](int x, A weight) { taps_.push_back({column_of(x), weight}); });
      starts_.push_back(taps_.size());
    }
    return {taps_.data(), starts_.data(), problem.bins_y(), columns_.data(), int(columns_.size()),
            rows,         span,           adjacent};
  }

  // The result lasts as long as the builder. Tables of more than `max_bytes` are left out.
  Taps<A> build_and_keep(const Problem& problem, const Region<A>& region, int64_t max_bytes) {
    Taps<A> taps = build(problem, region);
    const int64_t bytes = taps_.size() * sizeof(Tap<A>) + columns_.size() * sizeof(int);
    if (bytes > max_bytes) {
      taps.taps = nullptr, taps.starts = nullptr, taps.columns = nullptr;
      return taps;
    }
    taps.taps = keep(taps_), taps.starts = keep(starts_), taps.columns = keep(columns_);
    return taps;
  }

  // Returns `kept` if it has tables. Otherwise builds the box's taps again.
  Taps<A> complete(const Problem& problem, const Region<A>& region, const Taps<A>& kept) {
    return kept.has_tables() ? kept : build(problem, region);
  }

 private:
  template <class T>
  const T* keep(const std::vector<T>& items) {
    T* const copy = static_cast<T*>(kept_.allocate(items.size() * sizeof(T), alignof(T)));
    std::ranges::copy(items, copy);
    return copy;
  }

  std::vector<Tap<A>> taps_;
  std::vector<int> starts_, columns_;
  std::pmr::monotonic_buffer_resource kept_;
};

// A box with its number in the call.
template <class A>
struct Box : Region<A> {
  int k;
};

// All boxes, ordered by level, image and then top to bottom, so that consecutive ones share cache
// lines. Invalid ones come first. The order depends on nothing but the boxes.
template <class A>
std::vector<Box<A>> sorted_boxes(const Problem& problem, Latch* latch) {
  std::vector<Region<A>> regions(problem.box_count());
  const cpu::Tasks tasks(regions.size(), 30.0 * regions.size(), 256);
  tasks.run([&](int64_t k, int) {
    regions[k] = locate<A>(problem, k, [&](const WrongValue& wrong) { cpu::report(latch, wrong); });
  });
  const std::vector<int> order = cpu::order_by(problem.box_count(), [&](int k) {
    const Region<A>& region = regions[k];
    const int middle = clamp_to_int(region.y.edge(problem.bins_y() / 2), 0, region.y.size);
    return region.valid()
               ? uint64_t(1 + region.level * problem.images() + region.image) << 24 | middle
               : 0;
  });
  std::vector<Box<A>> boxes;
  boxes.reserve(order.size());
  for (const int k : order) boxes.push_back({regions[k], k});
  return boxes;
}

// The boxes of a sorted list that lie on the same level and image as boxes[begin].
template <class A>
Range run_on_one_map(std::span<const Box<A>> boxes, int begin) {
  return {begin, first_where({begin, int(boxes.size())}, [&](int i) {
            return boxes[i].level != boxes[begin].level || boxes[i].image != boxes[begin].image;
          })};
}

// Every box's taps. A box's tables grow with its size, so together they are held to the size of the
// pooled tensor and a few megabytes. Those of larger boxes are built again where they are used.
template <class A>
struct AllTaps {
  std::vector<Taps<A>> boxes;
  std::unique_ptr<TapBuilder<A>[]> builders;

  AllTaps(const Problem& problem, std::span<const Box<A>> sorted) : boxes(sorted.size()) {
    const cpu::Tasks tasks(sorted.size(),
                           60.0 * sorted.size() * (problem.bins_y() + problem.bins_x()), 32);
    constexpr int64_t kSpareBytes = 4 << 20;
    const int64_t pooled_bytes =
        int64_t(problem.channels()) * problem.bins_y() * problem.bins_x() * sizeof(A);
    const int64_t max_bytes = pooled_bytes + kSpareBytes / std::max<int64_t>(sorted.size(), 1);
    builders = std::make_unique<TapBuilder<A>[]>(tasks.workers());
    tasks.run([&](int64_t i, int worker) {
      boxes[i] = builders[worker].build_and_keep(problem, sorted[i], max_bytes);
    });
  }
};

template <class A>
int64_t max_columns(std::span<const Taps<A>> all) {
  int count = 0;
  for (const Taps<A>& taps : all) count = std::max(count, taps.column_count);
  return count;
}

// The pixels of a map that some boxes read, as one span per row, laid end to end. A few boxes on
// a large map then cost only the pixels round them.
class Coverage {
 public:
  Coverage() = default;

  template <class A>
  Coverage(std::span<const Taps<A>> boxes, int bins_y, int width) {
    for (const Taps<A>& taps : boxes) {
      if (!taps.empty()) rows = rows.hull(taps.rows);
    }
    spans_.resize(rows.size());
    for (const Taps<A>& taps : boxes) {
      const auto cover = [&](int y) {
        Range& span = spans_[y - rows.begin];
        span = span.hull(taps.span);
      };
      if (taps.empty()) continue;
      if (!taps.has_tables()) {
        for (int y = taps.rows.begin; y < taps.rows.end; ++y) cover(y);
        continue;
      }
      for (int i = 0; i < bins_y; ++i) {
        for (const Tap<A>& tap : taps.of_bin_row(i)) cover(tap.index);
      }
    }
    offsets_.reserve(spans_.size() + 1);
    for (Range& span : spans_) {
      if (!span.empty()) {
        // Whole vectors are copied faster than fewer pixels are.
        const int size = std::min(ceil_div(span.size(), cpu::kLanes<A>) * cpu::kLanes<A>, width);
        span.begin = std::min(span.begin, width - size);
        span.end = span.begin + size;
      }
      offsets_.push_back(offsets_.back() + span.size());
    }
  }

  Range span(int y) const { return rows.contains(y) ? spans_[y - rows.begin] : Range{0, 0}; }
  // The pixels covered above row y.
  int64_t offset(int y) const { return offsets_[std::clamp(y - rows.begin, 0, rows.size())]; }
  // Covered pixel (y, x) is number origin(y) + x.
  int64_t origin(int y) const { return offsets_[y - rows.begin] - spans_[y - rows.begin].begin; }
  int64_t pixels() const { return offsets_.back(); }

  Range rows{};

 private:
  std::vector<Range> spans_;
  std::vector<int64_t> offsets_{0};
};

// How many rows of bins are staged at once on their way to or from the pooled tensor.
inline int staged_bin_rows(const Problem& problem) {
  return has_flat_planes(problem.pooled) ? std::clamp(256 / problem.bins_x(), 1, problem.bins_y())
                                         : 1;
}

// Calls f.operator()<K>(first) for runs of K <= 4 consecutive items that together cover `count`.
// A constant K lets a loop keep its rows' pointers and weights in registers.
template <class F>
PYOPS_INLINE void in_fours(int count, F f) {
  int first = 0;
  for (; count - first >= 4; first += 4) f.template operator()<4>(first);
  if (count - first == 3) f.template operator()<3>(first);
  if (count - first == 2) f.template operator()<2>(first);
  if (count - first == 1) f.template operator()<1>(first);
}

}  // namespace pyops::roi_align
