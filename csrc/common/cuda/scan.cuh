// Prefix sums.
#pragma once

#include "common/cuda/kernel.cuh"

namespace pyops::cuda {

// The sum of `value` over this lane and those before it. The whole warp must call it.
template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace pyops::cuda
