// The largest pixel of a whole blurred map on CUDA, by all the warps of a block.
#pragma once

#include "heatmaps/blur.h"
#include "heatmaps/cuda_planes.cuh"

namespace pyops::heatmaps {

// One warp's strip of a map, blurred down the columns.
template <class A>
struct Strip {
  static constexpr int kRows = 32 / sizeof(A);

  A rows[kRows][kBlurColumns + 2 * kMaxBlurRadius];
};

// Blurs kRows rows of column `x` vertically, from row `top` on, with zeros outside the map. As the
// distance grows, two windows of registers slide up and down, so each pixel is loaded once for all
// the rows.
template <class T, class A, int kRows>
__device__ __forceinline__ void blur_down(const Plane<T>& plane, const Blur<A>& blur, int top,
                                          int x, A (&sums)[kRows]) {
  const View& maps = plane.maps;
  const unsigned height = Range{0, int(maps.size[3])}.contains(x) ? unsigned(maps.size[2]) : 0;
  const auto pixel = [&](int y) { return unsigned(y) < height ? A(plane(y, x)) : A(0); };
  const A* const taps = blur.taps[blur.radius];
  A above[kRows], below[kRows];
  cuda::unrolled<kRows>(kRows, [&](int i) { above[i] = below[i] = pixel(top + i); });
  A next_above = pixel(top - 1), next_below = pixel(top + kRows);
  cuda::unrolled<kRows>(kRows, [&](int i) { sums[i] = taps[0] * above[i]; });
#pragma unroll 1
  for (int d = 1; d <= blur.radius; ++d) {
    cuda::unrolled<kRows - 1>(kRows, [&](int i) {
      above[kRows - 1 - i] = above[kRows - 2 - i];
      below[i] = below[i + 1];
    });
    above[0] = next_above, below[kRows - 1] = next_below;
    next_above = pixel(top - d - 1), next_below = pixel(top + kRows + d);
    cuda::unrolled<kRows>(
        kRows, [&](int i) { sums[i] = multiply_add(taps[d], above[i] + below[i], sums[i]); });
  }
}

// This warp's part of `blurred_max` for Border::kZero. It adds in the order of `blur_row`.
template <class T, class A>
__device__ __forceinline__ A blurred_max_of_strips(const Plane<T>& plane, const Blur<A>& blur,
                                                   Strip<A>& strip) {
  using namespace cuda;
  constexpr int kRows = Strip<A>::kRows;
  const int height = int(plane.maps.size[2]), width = int(plane.maps.size[3]);
  const A* const taps = blur.taps[blur.radius];
  A largest = -kInfinity<A>, sums[kRows];
  for (int top = warp_index() * kRows; top < height; top += kMapThreads / kWarp * kRows) {
    for (int left = 0; left < width; left += kBlurColumns) {
      const int count = std::min(width - left, +kBlurColumns);
#pragma unroll 1
      for (int x = lane_index(); x < count + 2 * blur.radius; x += kWarp) {
        blur_down(plane, blur, top, left - blur.radius + x, sums);
        unrolled<kRows>(kRows, [&](int i) { strip.rows[i][x] = sums[i]; });
      }
      __syncwarp();
#pragma unroll 1
      for (int x = blur.radius + lane_index(); x < blur.radius + count; x += kWarp) {
        unrolled<kRows>(kRows, [&](int i) { sums[i] = taps[0] * strip.rows[i][x]; });
#pragma unroll 1
        for (int d = 1; d <= blur.radius; ++d) {
          unrolled<kRows>(kRows, [&](int i) {
            sums[i] = multiply_add(taps[d], strip.rows[i][x - d] + strip.rows[i][x + d], sums[i]);
          });
        }
        unrolled<kRows>(height - top, [&](int i) { largest = std::max(largest, sums[i]); });
      }
      __syncwarp();
    }
  }
  return warp_max(largest);
}

}  // namespace pyops::heatmaps
