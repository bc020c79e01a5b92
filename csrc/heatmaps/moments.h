// The arithmetic of soft-argmax, for host and device, forward and backward.
#pragma once

#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

// A pixel's softmax weight, not yet divided by the sum.
template <class V, class A>
PYOPS_INLINE V weight_of(V value, A largest, A inverse_temperature) {
  return Math<V>::exp((value - largest) * inverse_temperature);
}

// A map's maximum, the sum of its weights, and its first moments.
template <class A>
struct Moments {
  A largest, sum;
  A x, y;  // Weighted sums, until `write` divides them.

  PYOPS_INLINE void write(const SoftArgmax& problem, int64_t index) const {
    const Moments mean{largest, sum, x / sum, y / sum};
    static_cast<Moments*>(problem.moments)[index] = mean;
    static_cast<A*>(problem.xy)[2 * index] = mean.x;
    static_cast<A*>(problem.xy)[2 * index + 1] = mean.y;
  }
};

// The coefficients of one map's gradient. A pixel's gradient is its probability, times its offset
// from the mean position, dotted with the upstream gradient and divided by the temperature.
template <class A>
struct MapGradient {
  Moments<A> mean;
  A inverse_temperature, scale_x, scale_y;

  PYOPS_INLINE MapGradient(const SoftArgmax& problem, int64_t index)
      : mean(static_cast<const Moments<A>*>(problem.moments)[index]),
        inverse_temperature(A(1 / problem.temperature)) {
    const int64_t n = index / problem.maps.size[1], k = index % problem.maps.size[1];
    scale_x = problem.upstream.read<A>(n, k, 0) * inverse_temperature / mean.sum;
    scale_y = problem.upstream.read<A>(n, k, 1) * inverse_temperature / mean.sum;
  }

  template <class V>
  PYOPS_INLINE V at(V value, V x, V y) const {
    return weight_of(value, mean.largest, inverse_temperature) *
           ((x - mean.x) * scale_x + (y - mean.y) * scale_y);
  }
};

}  // namespace pyops::heatmaps
