// Gaussian blur of a part of one map, for host and device.
//
// The work is done by a Team, whose lanes are neighbouring columns: a vector on the CPU, a warp on
// CUDA. It has
//   Value                    the vector, or one lane's scalar
//   kWidth, lane()           the number of lanes, and the first of those that Value holds
//   numbers(i)               i for that first lane, i + 1 for the next, and so on
//   height, width, at(y, x)  the map
//   columns(y, x, count, b)  Value from the map at border rule b; lanes from `count` on are unused
//   load(p), store(p, v)     Value from and to `memory`, a Workspace that the lanes share
//   sync(), max(v)
// Only `blurred_max` uses `numbers` and `max`. CUDA has its own version of it.
#pragma once

#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

enum class Border { kZero, kReflect };

// Maps index `i` into [0, size) by the border rule, or returns -1 where the value is zero. A
// reflection repeats the edge pixel.
PYOPS_INLINE int border_index(int i, int size, Border border) {
  if (0 <= i && i < size) return i;
  if (border == Border::kZero) return -1;
  const int phase = (i < 0 ? -1 - i : i) % (2 * size);
  return phase < size ? phase : 2 * size - 1 - phase;
}

template <class Team>
PYOPS_INLINE auto value_at(const Team& team, int y, int x, Border border) {
  const int row = border_index(y, team.height, border),
            column = border_index(x, team.width, border);
  return (row | column) < 0 ? 0 : team.at(row, column);
}

// A normalized Gaussian kernel for each radius up to the chosen one, with sigma in proportion to
// the radius. The smaller ones are used near a border.
template <class A>
struct Blur {
  A taps[kMaxBlurRadius + 1][kMaxBlurRadius + 1];  // [radius][distance]
  int radius;
  Border border;

  explicit Blur(const Decode& problem) : taps{}, radius(problem.blur_radius) {
    const bool vitpose = problem.refine == Refine::kVitPose;
    border = vitpose ? Border::kReflect : Border::kZero;
    // Without a sigma, mmpose uses OpenCV's formula for it, and OpenCV's fixed kernels for the
    // smallest sizes.
    constexpr int kFixed[5][5] = {
        {256}, {128, 64}, {96, 64, 16}, {72, 56, 28, 8}, {60, 51, 30, 13, 4}};
    const bool has_sigma = problem.blur_sigma > 0;
    const bool uses_fixed_kernel =
        !has_sigma && !vitpose && problem.refine != Refine::kGaussian && radius < 5;
    const double sigma = has_sigma ? problem.blur_sigma : vitpose ? 0.8 : 0.3 * (radius - 1) + 0.8;
    taps[0][0] = 1;
    for (int r = 1; r <= radius; ++r) {
      double weights[kMaxBlurRadius + 1], sum = 0;
      for (int d = 0; d <= r; ++d) {
        const double z = double(d) * radius / r / sigma;
        weights[d] = uses_fixed_kernel ? kFixed[r][d] : std::exp(-z * z / 2);
        sum += d == 0 ? weights[d] : 2 * weights[d];
      }
      for (int d = 0; d <= r; ++d) taps[r][d] = A(weights[d] / sum);
    }
  }
};

constexpr int kBlurColumns = 64;  // The maximum number blurred at once.
constexpr int kPatchRows = 5, kMaxTeamWidth = 32;

template <class A>
struct Workspace {
  A line[kBlurColumns + 2 * kMaxTeamWidth];
  A patch[kPatchRows][kMaxTeamWidth];
};

// Calls f(i, value) for the blurred pixels (y, x + i), where i is below `count`.
template <class Team, class A, class F>
PYOPS_INLINE void blur_row(const Team& team, const Blur<A>& blur, int radius_y, int radius_x, int y,
                           int x, int count, F f) {
  using V = typename Team::Value;
  const auto convolve = [&](int radius, auto value) {
    V sum = blur.taps[radius][0] * value(0);
    for (int d = 1; d <= radius; ++d) {
      sum = Math<V>::multiply_add(splat<V>(blur.taps[radius][d]), value(-d) + value(d), sum);
    }
    return sum;
  };
  A* const line = team.memory->line;
  const int span = count + 2 * radius_x;
  for (int i = team.lane(); i < span; i += Team::kWidth) {
    team.store(line + i, convolve(radius_y, [&](int d) {
                 return team.columns(y + d, x - radius_x + i, span - i, blur.border);
               }));
  }
  team.sync();
  for (int i = team.lane(); i < count; i += Team::kWidth) {
    f(i, convolve(radius_x, [&](int d) { return team.load(line + i + radius_x + d); }));
  }
  team.sync();
}

// Leaves the blurred pixels within `reach` of (y, x) in the workspace's patch.
template <class Team, class A>
PYOPS_INLINE void blur_patch(const Team& team, const Blur<A>& blur, int radius_y, int radius_x,
                             int y, int x, int reach) {
  for (int row = 0; row <= 2 * reach; ++row) {
    blur_row(team, blur, radius_y, radius_x, y - reach + row, x - reach, 2 * reach + 1,
             [&](int i, auto value) { team.store(team.memory->patch[row] + i, value); });
  }
}

// The largest pixel of the whole blurred map.
template <class Team, class A>
PYOPS_INLINE A blurred_max(const Team& team, const Blur<A>& blur) {
  using V = typename Team::Value;
  V largest = splat<V>(-kInfinity<A>);
  for (int y = 0; y < team.height; ++y) {
    for (int x = 0; x < team.width; x += kBlurColumns) {
      const int count = std::min(team.width - x, int(kBlurColumns));
      blur_row(team, blur, blur.radius, blur.radius, y, x, count, [&](int i, V value) {
        largest = (team.numbers(i) < A(count)) & (value > largest) ? value : largest;
      });
    }
  }
  return team.max(largest);
}

}  // namespace pyops::heatmaps
