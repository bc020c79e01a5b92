// How local maxima are ranked, for host and device.
#pragma once

#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

template <class A>
struct alignas(2 * sizeof(A)) Peak {
  static constexpr int kNoIndex = std::numeric_limits<int>::max();

  A score;
  int index;  // Flat, in [K, H, W].

  // A placeholder that ranks after every real peak.
  static PYOPS_INLINE Peak none() { return {-kInfinity<A>, kNoIndex}; }

  // Whether this peak ranks before `other`: it has a higher score, or the same score and a lower
  // index. The order is total, so the result does not depend on the order in which peaks are found.
  PYOPS_INLINE bool operator<(const Peak& other) const {
    return (score > other.score) | ((score == other.score) & (index < other.index));
  }

  PYOPS_INLINE void write(const Peaks& problem, int64_t n, int rank) const {
    const int width = int(problem.maps.size[3]), pixels = count_pixels(problem.maps);
    const int64_t slot = n * problem.count + rank;
    const bool is_real = index != kNoIndex;
    static_cast<A*>(problem.xy)[2 * slot] = is_real ? A(index % width) : A(-1);
    static_cast<A*>(problem.xy)[2 * slot + 1] = is_real ? A(index % pixels / width) : A(-1);
    static_cast<A*>(problem.scores)[slot] = is_real ? score : A(0);
    problem.classes[slot] = is_real ? index / pixels : -1;
  }
};

}  // namespace pyops::heatmaps
