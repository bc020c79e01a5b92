// Copying between layouts, and between an element type and the type of its arithmetic.
#pragma once

#include "common/cpu/simd.h"

namespace pyops::cpu {

template <class T>
struct Matrix {
  T* data;
  int64_t row_step, column_step;

  PYOPS_INLINE T* at(int64_t row, int64_t column) const {
    return data + (row * row_step + column * column_step);
  }
};

namespace detail {

// Transposes a block of at most L x L values in registers. In the source the values of a column are
// adjacent, and in the target those of a row.
template <class From, class To>
PYOPS_INLINE void copy_square(const From* source, int64_t source_step, To* target,
                              int64_t target_step, int64_t rows, int64_t columns, int64_t padded) {
  constexpr int L = kLanes<Acc<To>>;
  Vec<Acc<To>> square[L];
  PYOPS_UNROLL
  for (int i = 0; i < L; ++i) {
    square[i] = i < columns ? load_up_to(source + i * source_step, rows) : Vec<Acc<To>>{};
  }
  transpose(square);
  PYOPS_UNROLL
  for (int i = 0; i < L; ++i) {
    if (i < rows) store_up_to(target + i * target_step, padded, square[i]);
  }
}

// Value i of the result is value kPick(i) of the kCount vectors laid end to end.
template <int kCount, auto kPick, int kNext = 1, class V>
PYOPS_INLINE V pick(const V* vectors, V partial) {
  if constexpr (kNext == kCount) {
    return partial;
  } else {
    constexpr auto kStep = [](int i) {
      constexpr int L = sizeof(V) / sizeof(V{}[0]);
      return kPick(i) / L == kNext ? L + kPick(i) % L : kNext == 1 ? kPick(i) % L : i;
    };
    return pick<kCount, kPick, kNext + 1>(vectors, shuffle<kStep>(partial, vectors[kNext]));
  }
}

// Converts between N vectors with one channel each and the same values interleaved by pixel.
// kToPixels chooses the direction.
template <int N, bool kToPixels, int kIndex = 0, class V>
PYOPS_INLINE void regroup(const V* from, V* to) {
  if constexpr (kIndex < N) {
    constexpr auto kPick = [](int i) {
      constexpr int L = sizeof(V) / sizeof(V{}[0]);
      const int position = kIndex * L + i;
      return kToPixels ? position % N * L + position / N : i * N + kIndex;
    };
    to[kIndex] = pick<N, kPick>(from, from[0]);
    regroup<N, kToPixels, kIndex + 1>(from, to);
  }
}

// Calls f.operator()<N>() with N = `count`, which is from 2 to kFewColumns.
constexpr int kFewColumns = 4;
template <class F>
PYOPS_INLINE void with_constant(int64_t count, F f) {
  if (count == 2) return f.template operator()<2>();
  if (count == 3) return f.template operator()<3>();
  f.template operator()<4>();
}

// A fast path for at most kFewColumns columns, such as a photo's channels. The source and the
// target must each be planar or interleaved. Returns the number of rows copied, which is 0 for any
// other layout.
template <class From, class To>
PYOPS_FLATTEN int64_t copy_few_columns(Matrix<const From> from, Matrix<To> to, int64_t rows,
                                       int64_t columns, int64_t padded) {
  using V = Vec<Acc<To>>;
  constexpr int L = kLanes<Acc<To>>;
  const bool reads_rows = (from.column_step == 1 || columns == 1) && from.row_step > 1 &&
                          from.row_step >= columns && from.row_step <= kFewColumns;
  const bool writes_rows = to.column_step == 1 && to.row_step == padded && padded > 1;
  if (padded > kFewColumns || !(reads_rows || writes_rows)) return 0;
  if (!(reads_rows || from.row_step == 1) || !(writes_rows || to.row_step == 1)) return 0;

  // If the source's rows are padded, the last one's padding may not be allocated, so that row is
  // left to the caller.
  const int64_t copied_rows = (rows - (from.row_step > columns)) / L * L;
  for (int64_t row = 0; row < copied_rows; row += L) {
    V interleaved[kFewColumns], by_column[kFewColumns] = {};
    if (reads_rows) {
      with_constant(from.row_step, [&]<int N>() {
        PYOPS_UNROLL
        for (int i = 0; i < N; ++i) interleaved[i] = load(from.at(row, 0) + i * L);
        regroup<N, false>(interleaved, by_column);
      });
    }
    PYOPS_UNROLL
    for (int i = 0; i < kFewColumns; ++i) {
      by_column[i] = i >= columns ? V{} : reads_rows ? by_column[i] : load(from.at(row, i));
      if (!writes_rows && i < padded) store(to.at(row, i), by_column[i]);
    }
    if (writes_rows) {
      with_constant(padded, [&]<int N>() {
        regroup<N, true>(by_column, interleaved);
        PYOPS_UNROLL
        for (int i = 0; i < N; ++i) store(to.at(row, 0) + i * L, interleaved[i]);
      });
    }
  }
  return copied_rows;
}

// How many of `side` values to copy by vector transposes. A small remainder is quicker one value at
// a time.
template <int L>
int64_t side_in_squares(int64_t side) {
  return side % L <= L / 8 ? side - side % L : side;
}

}  // namespace detail

// Copies `rows` x `columns` values. The target's columns from there up to `padded` get zeros.
template <class From, class To>
[[gnu::noinline]] void copy_matrix(Matrix<const From> from, Matrix<To> to, int64_t rows,
                                   int64_t columns, int64_t padded) {
  using A = Acc<To>;
  constexpr int L = kLanes<A>;
  const auto swap_axes = [&] {
    std::swap(from.row_step, from.column_step), std::swap(to.row_step, to.column_step);
    std::swap(rows, columns), padded = columns;
  };
  if (std::min(rows, padded) <= detail::kFewColumns && std::max(rows, columns) >= L) {
    if (padded == columns && rows < columns) swap_axes();
    const int64_t copied_rows = detail::copy_few_columns(from, to, rows, columns, padded);
    if (copied_rows == rows) return;
    from.data = from.at(copied_rows, 0), to.data = to.at(copied_rows, 0), rows -= copied_rows;
  }
  if (padded == columns && (columns == 1 || (to.column_step != 1 && to.row_step == 1))) swap_axes();
  // Both have contiguous rows, so no transpose is needed.
  if (to.column_step == 1 && from.column_step == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      const From* source = from.at(row, 0);
      To* target = to.at(row, 0);
      int64_t i = 0;
      for (; i + L <= columns; i += L) store(target + i, load(source + i));
      for (; i < padded; i += L) {
        store_up_to(target + i, padded - i,
                    i < columns ? load_up_to(source + i, columns - i) : Vec<A>{});
      }
    }
    return;
  }

  // Transpose the first `height` x `width` values in squares, and copy the rest one at a time.
  int64_t height = 0, width = 0;
  if (to.column_step == 1 && from.row_step == 1) {
    height = detail::side_in_squares<L>(rows), width = detail::side_in_squares<L>(padded);
    for (int64_t top = 0; top < height; top += L) {
      // The last square of each side overlaps the one before it, if there is one.
      const int64_t row = std::max<int64_t>(std::min(top, height - L), 0);
      for (int64_t left = 0; left < width; left += L) {
        const int64_t column = std::max<int64_t>(std::min(left, width - L), 0);
        const From* source = from.at(row, std::min(column, columns));
        if (height >= L && column + L <= columns) {
          detail::copy_square(source, from.column_step, to.at(row, column), to.row_step, L, L, L);
        } else {
          detail::copy_square(source, from.column_step, to.at(row, column), to.row_step, height,
                              columns - column, width);
        }
      }
    }
  }
  const auto copy = [&](int64_t row, int64_t column) {
    *to.at(row, column) = To(column < columns ? A(*from.at(row, column)) : A(0));
  };
  for (int64_t column = width; column < padded && height > 0; ++column) {
    for (int64_t row = 0; row < height; ++row) copy(row, column);
  }
  for (int64_t row = height; row < rows; ++row) {
    for (int64_t column = 0; column < padded; ++column) copy(row, column);
  }
}

}  // namespace pyops::cpu
