// What both devices share in bounding a mask.
#pragma once

#include "masks_to_boxes/kernels.h"

namespace pyops::masks_to_boxes {

// The bounds of some pixels. Each field only grows, and all are zero for no pixels, so that cleared
// memory is a start and an atomic maximum is a merge.
struct Bounds {
  static constexpr int kFar = std::numeric_limits<int>::max();

  int before_left = 0, before_top = 0;  // kFar minus the first column and row.
  int right = 0, bottom = 0;

  PYOPS_INLINE bool empty() const { return before_top == 0; }

  PYOPS_INLINE void merge(const Bounds& other) {
    before_left = std::max(before_left, other.before_left);
    before_top = std::max(before_top, other.before_top);
    right = std::max(right, other.right);
    bottom = std::max(bottom, other.bottom);
  }

  PYOPS_INLINE void add(int y, int first_x, int last_x) {
    merge({kFar - first_x, kFar - y, last_x, y});
  }

  PYOPS_INLINE void write(const Problem& problem, int64_t mask) const {
    float* const box = problem.boxes + 4 * mask;
    const int x = problem.is_transposed ? 1 : 0, y = 1 - x;
    box[x] = empty() ? 0 : kFar - before_left;
    box[y] = empty() ? 0 : kFar - before_top;
    box[2 + x] = right;
    box[2 + y] = bottom;
  }
};

// Calls f(value_bits) with an unsigned integer as wide as an element. An element is set if it has
// any of those bits: all but the sign of a float, since -0 is zero.
template <class F>
void dispatch_value_bits(DType dtype, F f) {
  const auto bits_of = [&]<class Word>(Word) {
    f(Word(std::numeric_limits<Word>::max() >> (dtype < DType::Bool ? 1 : 0)));
  };
  if (dtype >= DType::Bool) {
    return dispatch_integer(dtype, [&]<class T>(T) { bits_of(std::make_unsigned_t<T>()); });
  }
  if (dtype == DType::Float64) return bits_of(uint64_t());
  dtype == DType::Float32 ? bits_of(uint32_t()) : bits_of(uint16_t());
}

}  // namespace pyops::masks_to_boxes
