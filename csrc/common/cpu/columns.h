// Interpolating along a row, a vector of pixels at a time.
#pragma once

#include "common/cpu/simd.h"

namespace pyops::cpu {

// Where a vector of neighbouring pixels lies along a row of cells.
template <class A>
struct Columns {
  static constexpr int L = kLanes<A>;

  Integers<A> cells;  // Counted from `first`.
  Vec<A> fractions;
  int first, last;

  // Fills those of each vector of `pixels` on an axis. The last is padded with its last pixel.
  template <class Axis>
  static void list(const Axis& axis, Range pixels, Columns* all) {
    for (int x = 0; x < ceil_div(pixels.size(), L) * L; ++x) {
      const Sample<A> sample = axis.sample(std::min(pixels.begin + x, pixels.end - 1));
      Columns& own = all[x / L];
      if (x % L == 0) own.first = sample.cell;
      own.last = sample.cell;
      own.cells[x % L] = sample.cell - own.first, own.fractions[x % L] = sample.fraction;
    }
  }

  // `interpolate` along a row, after which two vectors must be readable.
  PYOPS_INLINE Vec<A> stretch(const A* row) const {
    const Vec<A> left = look_up(row + first, cells, last - first + 1);
    const Vec<A> right = look_up(row + first + 1, cells, last - first + 1);
    return fractions == 0 ? left : blend(left, right, fractions);
  }
};

}  // namespace pyops::cpu
