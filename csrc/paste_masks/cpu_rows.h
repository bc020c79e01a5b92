// The rows of one pasted mask on the CPU. The mask rows above and below the current pixel row are
// cached, already resized to the box's width. Each vector of pixels then costs one blend.
#pragma once

#include <vector>

#include "common/cpu/columns.h"
#include "common/cpu/copy.h"
#include "common/cpu/vector_math.h"
#include "paste_masks/math.h"

namespace pyops::paste_masks {

// What a worker reuses from mask to mask.
template <class A>
struct alignas(64) RowMemory {
  std::vector<cpu::Columns<A>> columns;
  std::vector<A> cells, stretched;
};

template <class In>
class RowMaker {
  using A = Acc<In>;
  static constexpr int L = cpu::kLanes<A>;
  static constexpr int kCellsBefore = 2;  // A sample's cell is at least -2.

 public:
  RowMaker(const Problem& problem, int64_t n, const Placement<A>& placement, RowMemory<A>& memory)
      : masks_(problem.masks), n_(n), down_(placement.y), count_(placement.x.window.size()) {
    const int vectors = ceil_div(count_, L);
    memory.columns.resize(vectors);
    memory.cells.resize(kCellsBefore + masks_.size[2] + 2 * L + 1);  // With zeros on both sides.
    memory.stretched.resize(2 * vectors * L);
    cpu::Columns<A>::list(placement.x, placement.x.window, memory.columns.data());
    columns_ = memory.columns.data(), cells_ = memory.cells.data() + kCellsBefore;
    upper_ = memory.stretched.data(), lower_ = upper_ + vectors * L;
  }

  // Writes the pixels of row y that are in the window. Consecutive rows reuse the cached mask rows.
  template <class Out>
  void write(int y, const Finish<Out, A>& finish, Out* target) {
    const Sample<A> sample = down_.sample(y);
    if (sample.cell != upper_row_) {
      if (sample.cell == upper_row_ + 1) {
        std::swap(upper_, lower_);
      } else {
        stretch(sample.cell, upper_);
      }
      stretch(sample.cell + 1, lower_);
      upper_row_ = sample.cell;
    }
    blend_rows(upper_, lower_, sample.fraction, finish, count_, target);
  }

 private:
  void stretch(int row, A* __restrict target) const {
    if (row < 0 || row >= masks_.size[1]) return void(std::fill_n(target, count_, A(0)));
    cpu::copy_matrix<In, A>({masks_.at<In>(n_, row), 0, masks_.stride[2]}, {cells_, 0, 1}, 1,
                            masks_.size[2], masks_.size[2]);
    for (int x = 0; x < count_; x += L) cpu::store(target + x, columns_[x / L].stretch(cells_));
  }

  template <class Out>
  PYOPS_FLATTEN static void blend_rows(const A* __restrict upper, const A* __restrict lower,
                                       A fraction, const Finish<Out, A> finish, int count,
                                       Out* __restrict target) {
    const auto write_vector = [&](int x) {
      const auto values = interpolate(cpu::load(upper + x), cpu::load(lower + x), fraction);
      if constexpr (std::is_same_v<Out, bool>) {
        cpu::store_bools(target + x, values >= finish.least);
      } else {
        cpu::store(target + x, values);
      }
    };
    if (count < L) {
      for (int x = 0; x < count; ++x) target[x] = finish(interpolate(upper[x], lower[x], fraction));
      return;
    }
    for (int x = 0; x < count - L; x += L) write_vector(x);
    write_vector(count - L);  // It may overlap the one before.
  }

  const View masks_;
  int64_t n_;
  Axis<A> down_;
  int count_;
  const cpu::Columns<A>* columns_;
  A *cells_, *upper_, *lower_;
  int upper_row_ = std::numeric_limits<int>::min();  // The mask row in `upper_`.
};

}  // namespace pyops::paste_masks
