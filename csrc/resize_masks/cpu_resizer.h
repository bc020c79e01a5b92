// Resizing a region of a mask on the CPU, a row at a time. Resizing a row across costs shuffles,
// and mixing rows costs only loads, so the first is done on whichever has fewer rows, the mask or
// the image.
#pragma once

#include "common/cpu/copy.h"
#include "common/cpu/parallel.h"
#include "resize_masks/cpu_plan.h"

namespace pyops::resize_masks {

// Calls f.operator()<K>() with K = `count`, which is from 1 to kTaps.
template <class F>
PYOPS_INLINE void with_taps(int count, F f) {
  if (count == 1) return f.template operator()<1>();
  if (count == 2) return f.template operator()<2>();
  if (count == 3) return f.template operator()<3>();
  f.template operator()<kTaps>();
}

// Calls f(mix), where mix(load) is the weighted sum of load(row_at(cell)) over the cells of `line`.
template <class A, class RowAt, class F>
PYOPS_INLINE void with_mix(const Line<A>& line, RowAt row_at, F f) {
  with_taps(line.count, [&]<int K>() {
    decltype(row_at(0)) rows[K];
    cpu::Vec<A> weights[K];
    for (int k = 0; k < K; ++k) {
      rows[k] = row_at(line.cell[k]), weights[k] = cpu::broadcast(line.weight[k]);
    }
    f([=](auto load) {
      cpu::Vec<A> sum = weights[0] * load(rows[0]);
      PYOPS_UNROLL
      for (int k = 1; k < K; ++k) sum = cpu::multiply_add(weights[k], load(rows[k]), sum);
      return sum;
    });
  });
}

// Calls f(tile) for the tiles of `window`, which are as large as `rows` by `columns` allows.
template <class F>
void for_each_tile(const Window& window, int rows, int columns, F f) {
  for (int y = window.rows.begin; y < window.rows.end; y += rows) {
    for (int x = window.columns.begin; x < window.columns.end; x += columns) {
      f(window.intersect({{y, y + rows}, {x, x + columns}}));
    }
  }
}

// One region of one mask. A worker's memory serves one Resizer at a time.
template <class A>
class Resizer {
  static constexpr int L = cpu::kLanes<A>;
  // Rows are resized across this many at a time, for one read of the table.
  static constexpr int kBatch = 4;
  // Two batches hold any kBatch rows in a run.
  static constexpr int kHeldRows = 2 * kBatch;

 public:
  // The memory of all workers, of which each Resizer is given one worker's.
  static cpu::PerWorker<A> allocate(const Problem& problem, const Plan<A>& plan,
                                    const cpu::Tasks& tasks, Context& context);

  Resizer(const Problem& problem, const Plan<A>& plan, A* memory, int64_t n,
          const Region<A>& region);

  // Of the region's resized logits.
  Bounds<A> bounds() const;

  // Calls f(y, logits_at) for each row of the region. logits_at(x) is the vector of logits from
  // column x on, whose lanes beyond the region may hold anything.
  template <class F>
  [[gnu::noinline]] PYOPS_FLATTEN void for_each_row(F f) const {
    const Range rows = region_.pixels.rows, cell_rows = region_.cells.rows;
    const bool mixes_first =
        plan_.max_row_span > kBatch || std::ssize(plan_.rows) <= plan_.image.cells.rows.size();
    const Line<A>* const lines = plan_.rows.data();
    // The wide rows are a ring, which starts with the region's first row of cells or of pixels.
    const int first = mixes_first ? rows.begin : cell_rows.begin;
    const auto slot = [=](int row) { return unsigned(row - first) % kHeldRows; };
    const auto row_at = [=, wide = wide_](int row) { return wide.at(slot(row), 0); };
    int next = first;  // The first row of the batch after those that are held.
    for (int y = rows.begin; y < rows.end; ++y) {
      const Line<A> finished = Line<A>::only(y);
      const Line<A>& line = mixes_first ? finished : lines[y];
      for (const Range needed = line.cells(); next < needed.end; next += kBatch) {
        if (next + kBatch <= needed.begin) continue;
        mixes_first ? mix_rows(next) : copy_rows(next);
        resize_across(slot(next));
      }
      with_mix(line, row_at, [&](auto mix) {
        f(y, [=](int64_t x) { return mix([=](const A* row) { return cpu::load(row + x); }); });
      });
    }
  }

 private:
  // `look_up` reads two vectors from any cell, and a group writes one from any pixel.
  static int64_t narrow_pitch(const Plan<A>& plan) {
    return (ceil_div(plan.image.cells.columns.end, L) + 2) * L;
  }
  static int64_t wide_pitch(const Problem& problem) { return (ceil_div(problem.width, L) + 1) * L; }

  // Fills the narrow rows with a batch of the mask's rows, from `first` on.
  void copy_rows(int first) const;

  // Fills them with the mixes of mask rows that make a batch of the image's rows.
  void mix_rows(int first) const;

  // Fills narrow row `slot` with mix(load), where load(row) reads some cells of a mask row.
  template <class T, class Mix>
  void fill_row(int slot, Mix mix) const;

  // Resizes the narrow rows across, into the wide rows from `slot` on.
  void resize_across(int slot) const;

  const Plan<A>& plan_;
  const Region<A>& region_;
  // kBatch rows as wide as a mask, and kHeldRows as wide as an image.
  cpu::Matrix<A> narrow_, wide_;
  // The mask, or a copy of the region's cells if its columns are not adjacent.
  const void* mask_;
  int64_t row_step_;
  DType dtype_;
};

}  // namespace pyops::resize_masks
