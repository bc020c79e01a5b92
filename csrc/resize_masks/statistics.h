// The arithmetic of mask statistics, for host and device.
#pragma once

#include "resize_masks/math.h"

namespace pyops::resize_masks {

// A mask's stability is its area above `strict` over its area above `loose`.
template <class A>
struct Thresholds {
  A loose, plain, strict;

  Thresholds(double threshold, double offset)
      : loose(A(threshold - offset)), plain(A(threshold)), strict(A(threshold + offset)) {}
};

// The sums over some part of a mask. Parts are added in a fixed order.
struct Totals {
  static constexpr int kNowhere = std::numeric_limits<int>::max();

  double score = 0;  // The sum of the sigmoid over the pixels that are set.
  int area = 0, loose_area = 0, strict_area = 0;
  int left = kNowhere, top = kNowhere, right = 0, bottom = 0;  // Of the pixels that are set.

  PYOPS_INLINE void include_column(int x) { left = std::min(left, x), right = std::max(right, x); }
  PYOPS_INLINE void include_row(int y) { top = std::min(top, y), bottom = std::max(bottom, y); }

  PYOPS_INLINE void add(const Totals& other) {
    score += other.score;
    area += other.area, loose_area += other.loose_area, strict_area += other.strict_area;
    left = std::min(left, other.left), right = std::max(right, other.right);
    top = std::min(top, other.top), bottom = std::max(bottom, other.bottom);
  }

  // Writes the results of mask n, whose whole image these totals cover.
  template <class A>
  PYOPS_INLINE void write(const Statistics& results, int64_t n) const {
    results.areas[n] = area;
    float* const box = results.boxes + 4 * n;
    box[0] = area ? float(left) : 0, box[1] = area ? float(top) : 0;
    box[2] = float(right), box[3] = float(bottom);
    static_cast<A*>(results.mean_scores)[n] = area ? A(score) / A(area) : 0;
    static_cast<A*>(results.stability)[n] = loose_area ? A(strict_area) / A(loose_area) : 0;
  }
};

}  // namespace pyops::resize_masks
