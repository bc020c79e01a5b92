// RoIAlign's geometry, for host and device, forward and backward.
//
// A bin averages a grid of bilinear samples, so it is separable:
//   pooled[i][j] = sum over x of wx[j][x] * (sum over y of wy[i][y] * map[y][x]).
// Each axis of a box is therefore a short list of taps (pixel, weight) per bin. Every forward
// kernel adds in the order written above, so the result does not depend on the layout.
#pragma once

#include "common/boxes.h"
#include "roi_align/kernels.h"

namespace pyops::roi_align {

template <class A>
struct alignas(2 * sizeof(A)) Tap {
  int index;
  A weight;
};

// One axis of a box on its map.
template <class A>
struct Axis {
  A start, bin;
  A samples;  // Per bin. It is a float, because a huge box can overflow any integer type.
  int size;   // The map's size on this axis.

  Axis() = default;

  PYOPS_INLINE Axis(A low, A high, int bins, A scale, int map_size, const Problem& problem)
      : size(map_size) {
    const A offset = problem.aligned ? A(0.5) : A(0);
    start = low * scale - offset;
    A extent = high * scale - offset - start;
    if (!problem.aligned && extent < 1) extent = 1;
    bin = extent / A(bins);
    samples = problem.sampling_ratio > 0 ? A(problem.sampling_ratio) : std::ceil(bin);
    if (!is_finite(extent) || samples <= 0 || size == 0) start = bin = samples = 0;
  }

  PYOPS_INLINE A edge(int index) const { return start + A(index) * bin; }

  // A range of pixels that includes all the taps of the box's `bins` bins.
  PYOPS_INLINE Range footprint(int bins) const {
    const A a = start, b = edge(bins - 1) + bin;
    const A low = std::min(a, b), high = std::max(a, b);
    if (samples == 0 || high < -1 || low > A(size)) return {0, 0};
    return {clamp_to_int(low, 0, size - 1), clamp_to_int(high, 0, size - 1) + 2};
  }

  // A range that holds every bin with a tap in `pixels`.
  PYOPS_INLINE Range bins_touching(Range pixels, int bins) const {
    const A low = A(pixels.begin - 1), high = A(pixels.end);
    const bool rising = bin >= 0;
    const int begin = first_where(
        {0, bins}, [&](int i) { return rising ? edge(i) + bin >= low : edge(i) + bin <= high; });
    return {begin, first_where({begin, bins},
                               [&](int i) { return rising ? edge(i) > high : edge(i) < low; })};
  }

  // Calls emit(pixel, weight) for the taps of one bin that are in `pixels`, in rising order.
  // Samples that share a pixel are merged, and zero weights are left out.
  template <class F>
  PYOPS_INLINE void for_each_tap(int index, Range pixels, F emit) const {
    const A base = edge(index);
    A first = 0, count = samples;
    if (samples > 8 && bin > 0) {
      // Visit only the samples near `pixels`, so that time follows the map and not the box.
      const A step = bin / samples;
      first = std::max(std::floor((A(pixels.begin - 2) - base) / step) - 1, A(0));
      count = std::min(samples - first, A(pixels.size() + 4) / step + 3);
    }

    int pixel = -2;
    A weight = 0, next_weight = 0;  // Accumulated for `pixel` and for `pixel + 1`.
    const auto advance = [&] {
      if (weight > 0 && pixels.contains(pixel)) emit(pixel, weight / samples);
      weight = next_weight;
      next_weight = 0;
      ++pixel;
    };
    for (int i = 0, end = clamp_to_int(count, 0, 1 << 30); i < end; ++i) {
      const A sample = bin < 0 ? samples - A(i + 1) : first + A(i);
      A position = base + (sample + A(0.5)) * bin / samples;
      if (!(position >= -1 && position <= A(size))) continue;
      position = std::min(std::max(position, A(0)), A(size - 1));
      const int below = int(position);
      while (pixel < below && weight + next_weight > 0) advance();
      pixel = below;
      weight += 1 - (position - A(below));
      next_weight += position - A(below);
    }
    while (weight + next_weight > 0) advance();
  }

  template <class F>
  PYOPS_INLINE void for_each_tap(int index, F emit) const {
    for_each_tap(index, {0, size}, emit);
  }
};

// A box, placed on one image of one level.
template <class A>
struct Region {
  Axis<A> y, x;
  int image;
  int level;  // Negative for a box that pools to NaN and has no gradient.

  PYOPS_INLINE bool valid() const { return level >= 0; }
};

// The level of equation 1 in Lin et al., "Feature Pyramid Networks", or the nearest that exists.
template <class A>
PYOPS_INLINE int level_for_area(const Problem& problem, A area) {
  const A octave = std::floor(A(problem.canonical_level) +
                              std::log2(std::sqrt(area) / A(problem.canonical_scale)) + A(1e-6));
  int chosen = 0;
  for (int i = 1; i < problem.levels; ++i) {
    const int current = problem.level[chosen].octave;
    if (octave > A(current) && problem.level[i].octave > current) chosen = i;
  }
  return chosen;
}

// Places box `k`. Calls report(WrongValue) if its batch index or level is out of range.
template <class A, class Report>
PYOPS_INLINE Region<A> locate(const Problem& problem, int k, Report report) {
  Region<A> region{};
  region.level = -1;

  const int image = batch_index(problem.boxes, k, problem.images(), report);
  if (image < 0) return region;
  const double given_level = problem.box_levels.data ? problem.box_levels.read<double>(k) : 0;
  if (given_level < 0 || given_level >= problem.levels) {
    report(WrongValue{WrongValue::kLevel, k, given_level, problem.levels});
    return region;
  }
  const auto box = Box<A>::read(problem.boxes, k, 1);
  if (!box.finite()) return region;

  region.image = image;
  region.level = problem.box_levels.data || problem.levels == 1
                     ? int(given_level)
                     : level_for_area(problem, box.area());
  const Level& level = problem.level[region.level];
  region.y =
      Axis<A>(box.y1, box.y2, problem.bins_y(), A(level.scale), int(level.map.size[2]), problem);
  region.x =
      Axis<A>(box.x1, box.x2, problem.bins_x(), A(level.scale), int(level.map.size[3]), problem);
  return region;
}

}  // namespace pyops::roi_align
