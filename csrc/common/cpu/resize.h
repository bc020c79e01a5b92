// Resizing logits a tile at a time.
#pragma once

#include <array>

#include "common/cpu/columns.h"
#include "common/cpu/tiles.h"

namespace pyops::cpu {

// Where each vector of a row of pixels lies along a row of logits.
template <class A>
const Columns<A>* columns_of(const Logits& logits, Context& context) {
  const ResizeAxis<A> axis = logits.across<A>();
  Columns<A>* const columns = context.scratch<Columns<A>>(ceil_div(axis.pixels, kLanes<A>));
  Columns<A>::list(axis, {0, axis.pixels}, columns);
  return columns;
}

// A contiguous copy of two neighbouring rows of logits. The output rows that are interpolated
// between them are called a band.
template <class T>
class RowPair {
  using A = Acc<T>;

 public:
  // The size of the buffer, in values. A row is stored as [class][cell], with one spare cell that
  // always has weight 0.
  static int64_t size(const Logits& logits) {
    return 2 * (logits.classes() * (logits.values.size[3] + 1) + kLanes<A>);
  }

  // `memory` has room for size(logits) values.
  RowPair(const Logits& logits, A* memory)
      : logits_(logits),
        pitch_(logits.values.size[3] + 1),
        rows_{memory, memory + logits.classes() * pitch_} {}

  void move_to(int64_t n, int cell) {
    if (n == n_ && cell == cell_) return;
    if (n == n_ && cell == cell_ + 1) {
      std::swap(rows_[0], rows_[1]);
    } else {
      read(n, cell, rows_[0]);
    }
    read(n, logits_.down<A>().next(cell), rows_[1]);
    n_ = n, cell_ = cell;
  }

  // Interpolates both rows horizontally at one vector of pixels, for `count` classes from `first`
  // on. The result is out[row][class].
  template <int N>
  PYOPS_INLINE void stretch(const Columns<A> columns, int first, int count,
                            Vec<A> (&out)[2][N]) const {
    const A *upper = rows_[0] + first * pitch_, *lower = rows_[1] + first * pitch_;
    for (int64_t j = 0, pitch = pitch_; j < count; ++j) {
      out[0][j] = columns.stretch(upper + j * pitch);
      out[1][j] = columns.stretch(lower + j * pitch);
    }
  }

 private:
  void read(int64_t n, int row, A* target) const {
    const View& map = logits_.values;
    copy_matrix<T, A>({map.at<T>(n, 0, row), map.stride[1], map.stride[3]}, {target, pitch_, 1},
                      map.size[1], map.size[3], map.size[3]);
    for (int c = 1; c <= map.size[1]; ++c) target[c * pitch_ - 1] = 0;
  }

  const Logits& logits_;
  int64_t pitch_;
  A* rows_[2];
  int64_t n_ = -1;
  int cell_ = 0;
};

// Where each row of a tile lies between its two rows of logits.
template <class A>
PYOPS_INLINE std::array<A, kTileRows> row_fractions(const Logits& logits, const Tile<A>& tile) {
  const ResizeAxis<A> down = logits.down<A>();
  std::array<A, kTileRows> fractions{};
  for (int row = 0; row < tile.rows; ++row) fractions[row] = down.sample(tile.y + row).fraction;
  return fractions;
}

// Calls f(tile) for the tiles of some rows of one band.
template <class A, class F>
PYOPS_INLINE void for_each_tile(const Logits& logits, int64_t n, Range rows, F f) {
  for (int y = rows.begin; y < rows.end; y += kTileRows) {
    for (int64_t x = 0; x < logits.width; x += kTileColumns) {
      f(Tile<A>{n, y, x, std::min(kTileRows, rows.end - y),
                int(std::min<int64_t>(kTileColumns, logits.width - x))});
    }
  }
}

}  // namespace pyops::cpu
