// What a local maximum is, and how maxima are ranked, for host and device.
#pragma once

#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

// Whether `value` is at least each of its neighbours. NaN is no peak, and lets no neighbour be one.
template <class A, class At>
PYOPS_INLINE bool is_peak(A value, int y, int x, int height, int width, At at) {
  bool peak = true;
  PYOPS_UNROLL
  for (int i = 0; i < 9; ++i) {
    peak &= value >=
            at(std::clamp(y + i / 3 - 1, 0, height - 1), std::clamp(x + i % 3 - 1, 0, width - 1));
  }
  return peak;
}

template <class A>
struct Peak {
  static constexpr int kNowhere = std::numeric_limits<int>::max();

  A score;
  int index;  // Flat, in [K, H, W].

  // What every peak comes before.
  static PYOPS_INLINE Peak none() { return {-kInfinity<A>, kNowhere}; }

  // A total order, so the result does not depend on the order in which peaks are found.
  PYOPS_INLINE bool operator<(const Peak& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }

  PYOPS_INLINE void write(const Peaks& problem, int64_t n, int rank) const {
    const int width = int(problem.maps.size[3]), pixels = count_pixels(problem.maps);
    const int64_t slot = n * problem.count + rank;
    const bool real = index != kNowhere;
    static_cast<A*>(problem.xy)[2 * slot] = real ? A(index % width) : A(-1);
    static_cast<A*>(problem.xy)[2 * slot + 1] = real ? A(index % pixels / width) : A(-1);
    static_cast<A*>(problem.scores)[slot] = real ? score : A(0);
    problem.classes[slot] = real ? index / pixels : -1;
  }
};

}  // namespace pyops::heatmaps
