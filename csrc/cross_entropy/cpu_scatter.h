// What the CPU's gradients of resized logits share.
#pragma once

#include "common/cpu/resize.h"

namespace pyops::cross_entropy {

// The backward of RowPair::stretch for one row: adds the gradients of a vector of pixels, for
// `count` classes, to the cells that those pixels were interpolated from. `block` is
// [cell][kBlock], with one spare cell.
template <class A>
PYOPS_INLINE void scatter_columns(const cpu::Columns<A>& columns, const cpu::Vec<A>* classes,
                                  int count, A* block) {
  using namespace cpu;
  for (int c = 0; c < count; c += kLanes<A>) {
    Vec<A> square[kLanes<A>];
    PYOPS_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) square[i] = c + i < count ? classes[c + i] : Vec<A>{};
    transpose(square);
    Vec<A> left{}, right{};
    PYOPS_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) {
      left = multiply_add(broadcast(1 - columns.fractions[i]), square[i], left);
      right = add_weighted(right, columns.fractions[i], square[i]);
      if (i + 1 < kLanes<A> && columns.cells[i + 1] == columns.cells[i]) continue;
      A* cell = block + (columns.first + columns.cells[i]) * kBlock + c;
      store(cell, load(cell) + left);
      store(cell + kBlock, load(cell + kBlock) + right);
      left = right = Vec<A>{};
    }
  }
}

// Shares out the rows of a gradient. The band of pixels above a strip's first row also contributes
// to it, and each task must recompute that band. So each row is summed in the same order, however
// the rows are split between threads.
class RowStrips {
 public:
  RowStrips(const View& gradient, double cost)
      : height_(gradient.size[2]),
        strips_(strips_per_image(gradient.size[0], height_, cost)),
        tasks_(gradient.size[0] * strips_, cost) {}

  const cpu::Tasks& tasks() const { return tasks_; }

  // Calls f(image, rows, worker) for each strip.
  template <class F>
  void run(F f) const {
    tasks_.run([&](int64_t task, int worker) {
      const int64_t strip = task % strips_;
      f(task / strips_, Range{int(strip * height_ / strips_), int((strip + 1) * height_ / strips_)},
        worker);
    });
  }

 private:
  static int64_t strips_per_image(int64_t images, int64_t height, double cost) {
    const int workers = cpu::Tasks(images * height, cost).workers();
    return std::max(std::min(ceil_div<int64_t>(workers, images), height),
                    std::min(ceil_div<int64_t>(4 * workers, images), height / 16));
  }

  int64_t height_, strips_;
  cpu::Tasks tasks_;
};

}  // namespace pyops::cross_entropy
