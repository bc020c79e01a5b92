// Sub-pixel refinement of a map's argmax, for host and device.
#pragma once

#include "heatmaps/blur.h"

namespace pyops::heatmaps {

template <class A>
struct Point {
  A x, y;
};

// The first and second derivatives of f(i, j) at (0, 0).
template <class A>
struct Quadratic {
  A x, y, xx, yy, xy;

  // The second derivatives along the axes are taken over `step` pixels.
  template <class F>
  static PYOPS_INLINE Quadratic of(F f, int step) {
    const A twice_centre = 2 * f(0, 0), step_squared = A(step * step);
    return {(f(1, 0) - f(-1, 0)) / 2, (f(0, 1) - f(0, -1)) / 2,
            (f(step, 0) + f(-step, 0) - twice_centre) / step_squared,
            (f(0, step) + f(0, -step) - twice_centre) / step_squared,
            ((f(1, 1) - f(1, -1)) - (f(-1, 1) - f(-1, -1))) / 4};
  }

  PYOPS_INLINE A determinant() const { return xx * yy - xy * xy; }

  // Newton's step. It is not finite if the Hessian is singular.
  PYOPS_INLINE Point<A> step() const {
    return {(xy * y - yy * x) / determinant(), (xy * x - xx * y) / determinant()};
  }
};

// One axis of the default refinement's three-point stencil. Near a border the stencil moves inward
// and the blur narrows. Only real pixels are then used, so a Gaussian peak stays Gaussian. An axis
// shorter than three pixels has a step of 0.
struct Stencil {
  int centre, radius, step;

  PYOPS_INLINE Stencil(int peak, int size, int max_radius) : step(size >= 3) {
    centre = step ? std::clamp(peak, 1, size - 2) : peak;
    radius = step ? std::min(max_radius, std::min(centre - 1, size - 2 - centre)) : 0;
  }
};

// The default refinement: fits a quadratic to the log of the blurred 3 x 3 pixels round the peak.
template <class Team, class A>
PYOPS_INLINE Point<A> gaussian_offset(const Team& team, const Blur<A>& blur, int y, int x) {
  const Stencil down(y, team.height, blur.radius), across(x, team.width, blur.radius);
  blur_patch(team, blur, down.radius, across.radius, down.centre, across.centre, 1);
  A values[3][3];
  bool positive = true;
  PYOPS_UNROLL
  for (int i = 0; i < 9; ++i) {
    const A value = team.memory->patch[1 + (i / 3 - 1) * down.step][1 + (i % 3 - 1) * across.step];
    values[i / 3][i % 3] = value;
    positive &= value > 0;
  }
  // A map that is not positive here holds logits, which are log values already.
  if (positive) {
    PYOPS_UNROLL
    for (int i = 0; i < 9; ++i) values[i / 3][i % 3] = std::log(values[i / 3][i % 3]);
  }
  const auto fit = Quadratic<A>::of([&](int i, int j) { return values[j + 1][i + 1]; }, 1);
  // Take a Newton step if the fit has a maximum. Otherwise step along each axis separately, and
  // only if it is concave.
  Point<A> step{fit.xx < 0 ? -fit.x / fit.xx : kNaN<A>, fit.yy < 0 ? -fit.y / fit.yy : kNaN<A>};
  if (fit.xx < 0 && fit.determinant() > 0) step = fit.step();
  const auto clamp_offset = [](A offset) {
    return is_finite(offset) ? std::clamp(offset, A(-1), A(1)) : 0;
  };
  return {clamp_offset(step.x + A(across.centre - x)), clamp_offset(step.y + A(down.centre - y))};
}

// Moves a quarter of a pixel toward the larger neighbour on each axis, with mmpose's border
// conditions.
template <class A, class Team>
PYOPS_INLINE Point<A> quarter_offset(const Team& team, int y, int x) {
  const auto quarter_toward_larger = [](A before, A after) {
    return A((after > before) - (after < before)) / 4;
  };
  return {1 < x && x < team.width - 1 && y > 0
              ? quarter_toward_larger(team.at(y, x - 1), team.at(y, x + 1))
              : 0,
          1 < y && y < team.height - 1 && x > 0
              ? quarter_toward_larger(team.at(y - 1, x), team.at(y + 1, x))
              : 0};
}

// DARK and its UDP form: an unclamped Newton step on the log of the blurred map.
template <class Team, class A>
PYOPS_INLINE Point<A> newton_offset(const Team& team, const Blur<A>& blur, Refine refine, int y,
                                    int x, A score) {
  const bool dark = refine == Refine::kDark;
  if (dark && !(1 < x && x < team.width - 2 && 1 < y && y < team.height - 2)) return {};
  const int reach = dark ? 2 : 1;
  blur_patch(team, blur, blur.radius, blur.radius, y, x, reach);
  const auto blurred = [&](int i, int j) {
    return team.memory->patch[std::clamp(y + j, 0, team.height - 1) - y + reach]
                             [std::clamp(x + i, 0, team.width - 1) - x + reach];
  };

  // Mmpose scales the blurred map up to the score before it clips it. The factor drops out of the
  // log's derivatives unless a value is clipped, so only then is the whole map blurred to find it.
  const A low = dark ? A(1e-10) : A(1e-3), high = dark ? kInfinity<A> : A(50);
  bool clipped = score > high;
  for (int j = -reach; j <= reach; ++j) {
    for (int i = -reach; i <= reach; ++i) clipped |= blurred(i, j) < low;
  }
  const A factor = clipped && refine != Refine::kVitPose ? score / blurred_max(team, blur) : 1;
  if (!(factor > 0)) return {};

  const auto f = [&](int i, int j) {
    return std::log(std::clamp(factor * blurred(i, j), low, high));
  };
  auto fit = Quadratic<A>::of(f, reach);
  if (!dark) {
    fit.xy = (f(1, 1) + f(-1, -1) - 2 * f(0, 0) - fit.xx - fit.yy) / 2;
    fit.xx += std::numeric_limits<float>::epsilon();
    fit.yy += std::numeric_limits<float>::epsilon();
  }
  const Point<A> step = fit.step();
  return is_finite(step.x) && is_finite(step.y) ? step : Point<A>{};
}

// Writes the position and score of map `index`. The whole team calls it.
template <class Team, class A>
PYOPS_INLINE void write_position(const Decode& problem, const Blur<A>& blur, const Team& team,
                                 int64_t index, Best<A, int> peak) {
  const int y = peak.index / team.width, x = peak.index % team.width;
  const bool follows_mmpose = problem.refine >= Refine::kQuarter;
  Point<A> position{A(x), A(y)}, offset{};
  if (follows_mmpose && peak.value <= 0) {
    position = {-1, -1};
  } else if (problem.refine == Refine::kQuarter) {
    offset = quarter_offset<A>(team, y, x);
  } else if (problem.refine != Refine::kNone && is_finite(peak.value)) {
    offset = follows_mmpose ? newton_offset(team, blur, problem.refine, y, x, peak.value)
                            : gaussian_offset(team, blur, y, x);
  }
  if (team.lane() != 0) return;
  static_cast<Point<A>*>(problem.xy)[index] = {position.x + offset.x, position.y + offset.y};
  static_cast<A*>(problem.scores)[index] = peak.value;
}

}  // namespace pyops::heatmaps
