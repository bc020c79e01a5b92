// The tables of taps that all masks of a call share on the CPU.
#pragma once

#include <span>

#include "common/cpu/vector_math.h"
#include "resize_masks/math.h"

namespace pyops::resize_masks {

// Those taps of a row or column of pixels that have weight.
template <class A>
struct Line {
  int cell[kTaps];
  A weight[kTaps];
  int count;

  static Line of(const Taps<A>& taps) {
    Line line{};
    for (int k = 0; k < kTaps; ++k) {
      line.cell[line.count] = taps.cell[k], line.weight[line.count] = taps.weight[k];
      line.count += taps.weight[k] != 0;
    }
    return line;
  }
  static Line only(int cell) { return {{cell}, {1}, 1}; }

  Range cells() const { return {cell[0], cell[count - 1] + 1}; }
};

// The taps of up to a vector of neighbouring pixels, from `x` on.
template <class A>
struct Group {
  int x;
  Range cells;
  cpu::Integers<A> offsets[kTaps];  // From the first of `cells`.
  cpu::Vec<A> weights[kTaps];
};

// Some pixels, with the groups that cover them and the cells that those read.
template <class A>
struct Region {
  Window pixels, cells;
  std::span<const Group<A>> groups;
};

template <class A>
class Plan {
  static constexpr int L = cpu::kLanes<A>;
  // Fewer pixels than this are not worth a vector's shuffles.
  static constexpr int kSmallestGroup = std::min(L, 4);

 public:
  [[gnu::noinline]] Plan(const Problem& problem, Context& context) {
    const Axes<A> axes(problem);
    list_rows(axes.down, context);
    list_groups(axes.across, context);
    image = region({{0, problem.height}, {0, problem.width}});
  }

  // `pixels` must not be empty.
  Region<A> region(const Window& pixels) const {
    const auto group_at = [&](int x) {
      return std::ranges::upper_bound(groups_, x, {}, &Group<A>::x) - 1;
    };
    const auto first = group_at(pixels.columns.begin), last = group_at(pixels.columns.end - 1);
    const Range cell_rows = rows[pixels.rows.begin].cells().hull(rows[pixels.rows.end - 1].cells());
    return {pixels, {cell_rows, first->cells.hull(last->cells)}, {first, last + 1}};
  }

  std::span<Line<A>> rows;
  Region<A> image;
  int max_row_span = 0;  // The most mask rows from a pixel's first tap to its last.
  int taps_across = 1;   // No column has weight on a later tap.

 private:
  void list_rows(const Axis<A>& axis, Context& context) {
    rows = {context.scratch<Line<A>>(axis.pixels()), size_t(axis.pixels())};
    for (int y = 0; y < axis.pixels(); ++y) {
      rows[y] = Line<A>::of(axis.taps(y));
      max_row_span = std::max(max_row_span, rows[y].cells().size());
    }
  }

  // Where a mask shrinks, a group ends early so that its cells fit in two vectors, from which
  // `look_up` takes them with a shuffle.
  void list_groups(const Axis<A>& axis, Context& context) {
    const int width = axis.pixels();
    Line<A>* const columns = context.scratch<Line<A>>(width);
    for (int x = 0; x < width; ++x) columns[x] = Line<A>::of(axis.taps(x));
    const auto size_at = [&](int x) {
      const int max_size = std::min(L, width - x);
      const auto fits = [&](int last) {
        return columns[last].cells().end - columns[x].cell[0] <= 2 * L;
      };
      int size = 0;
      while (size < max_size && fits(x + size)) ++size;
      return size < kSmallestGroup ? max_size : size;
    };
    size_t count = 0;
    for (int x = 0; x < width; x += size_at(x)) ++count;

    groups_ = {context.scratch<Group<A>>(count), count};
    int x = 0;
    for (Group<A>& group : groups_) {
      group = {x, columns[x].cells(), {}, {}};
      for (int lane = 0, size = size_at(x); lane < size; ++lane) {
        const Line<A>& column = columns[x++];
        group.cells = group.cells.hull(column.cells());
        taps_across = std::max(taps_across, column.count);
        for (int k = 0; k < column.count; ++k) {
          group.offsets[k][lane] = column.cell[k] - group.cells.begin;
          group.weights[k][lane] = column.weight[k];
        }
      }
    }
  }

  std::span<Group<A>> groups_;
};

}  // namespace pyops::resize_masks
