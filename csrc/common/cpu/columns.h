// Interpolating along a row, a vector of pixels at a time.
#pragma once

#include "common/cpu/simd.h"

namespace pyops::cpu {

// The source cells and interpolation fractions of one vector of neighbouring output pixels.
template <class A>
struct Columns {
  static constexpr int L = kLanes<A>;

  Integers<A> cells;  // Counted from `first`.
  Vec<A> fractions;
  int first, last;

  // Fills `vectors` with one entry for each vector of `pixels`. The last vector is padded by
  // repeating the last pixel.
  template <class Axis>
  static void list(const Axis& axis, Range pixels, Columns* vectors) {
    for (int x = 0; x < ceil_div(pixels.size(), L) * L; ++x) {
      const Sample<A> sample = axis.sample(std::min(pixels.begin + x, pixels.end - 1));
      Columns& vector = vectors[x / L];
      if (x % L == 0) vector.first = sample.cell;
      vector.last = sample.cell;
      vector.cells[x % L] = sample.cell - vector.first, vector.fractions[x % L] = sample.fraction;
    }
  }

  // Interpolates `row` at these pixels. Two vectors past the row's end must be readable.
  PYOPS_INLINE Vec<A> stretch(const A* row) const {
    const Vec<A> left = look_up(row + first, cells, last - first + 1);
    const Vec<A> right = look_up(row + first + 1, cells, last - first + 1);
    return fractions == 0 ? left : blend(left, right, fractions);
  }
};

}  // namespace pyops::cpu
