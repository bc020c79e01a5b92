#include "roi_align/cpu_few_samples.h"

#include "common/cpu/parallel.h"
#include "roi_align/math.h"

namespace pyops::roi_align {
namespace {

constexpr int kMaxBinsAcross = 32;
// Up to these counts, reading each tap directly costs less than building a box's tables and
// repacking its pixels. The limit is higher for few channels, which would leave the general
// kernel's lanes idle.
constexpr int kMaxTaps = 512, kMaxTapsForFewChannels = 4096, kFewChannels = 4;
constexpr double kCostPerBox = 20, kCostPerTap = 0.3;

// The taps of one bin with kSamples samples, computed without branches, which would be
// mispredicted. They equal those of Axis::for_each_tap, except that a tap which it would merge or
// omit has weight 0.
template <int kSamples, class A>
struct FixedTaps {
  static constexpr int kCount = 2 * kSamples;

  int64_t offset[kCount];
  A weight[kCount];

  PYOPS_INLINE void place(const Axis<A>& axis, int bin, int64_t stride) {
    int below[kSamples];
    PYOPS_UNROLL
    for (int i = 0; i < kSamples; ++i) {
      const A sample = axis.bin < 0 ? A(kSamples - 1 - i) : A(i);
      const A position = axis.edge(bin) + (sample + A(0.5)) * axis.bin / A(kSamples);
      const A on_map = A((position >= -1) & (position <= A(axis.size)));
      const A clamped = std::min(A(axis.size - 1), std::max(A(0), position));
      below[i] = int(clamped);
      const A fraction = clamped - A(below[i]);
      offset[2 * i] = below[i] * stride;
      offset[2 * i + 1] = std::min(below[i] + 1, axis.size - 1) * stride;
      weight[2 * i] = on_map * (1 - fraction);
      weight[2 * i + 1] = on_map * fraction;
    }
    // Merge the second sample's taps into the first's where they share a pixel. The conditions are
    // factors of 0 or 1, so that this needs no branch.
    if constexpr (kSamples == 2) {
      const A same_pixel = A(below[1] == below[0]), next_pixel = A(below[1] == below[0] + 1);
      weight[0] += same_pixel * weight[2];
      weight[1] += same_pixel * weight[3] + next_pixel * weight[2];
      weight[2] *= 1 - same_pixel - next_pixel;
      weight[3] *= 1 - same_pixel;
      for (A& tap_weight : weight) tap_weight /= kSamples;
    }
  }
};

template <class A, class Taps, class In, class Add>
PYOPS_INLINE A weighted_sum(const In* plane, const Taps& rows, const Taps& columns, Add add) {
  A sum = 0;
  PYOPS_UNROLL
  for (int j = 0; j < Taps::kCount; ++j) {
    A column = 0;
    PYOPS_UNROLL
    for (int i = 0; i < Taps::kCount; ++i) {
      column = add(column, rows.weight[i], A(plane[rows.offset[i] + columns.offset[j]]));
    }
    sum = add(sum, columns.weight[j], column);
  }
  return sum;
}

// The slow path after a sum that is not finite: a tap of weight 0 on an infinite value must not
// make it NaN.
template <class A, class Taps, class In>
[[gnu::noinline]] A sum_skipping_zero_weights(const In* plane, const Taps& rows,
                                              const Taps& columns) {
  return weighted_sum<A>(plane, rows, columns, add_weighted<A, A>);
}

template <int kSamples, class In, class Out>
PYOPS_INLINE void pool_box(const Problem& problem, int k, Latch* latch) {
  using A = Acc<Out>;
  const Region<A> region =
      locate<A>(problem, k, [&](const WrongValue& wrong) { cpu::report(latch, wrong); });
  const int channels = problem.channels(), bins_y = problem.bins_y(), bins_x = problem.bins_x();
  if (!region.valid() || region.y.samples == 0 || region.x.samples == 0) {
    const Out value(region.valid() ? A(0) : kNaN<A>);
    std::fill_n(problem.pooled.at<Out>(k), channels * bins_y * bins_x, value);
    return;
  }
  const View& map = problem.level[region.level].map;
  FixedTaps<kSamples, A> rows, columns[kMaxBinsAcross];
  for (int j = 0; j < bins_x; ++j) columns[j].place(region.x, j, map.stride[3]);
  for (int i = 0; i < bins_y; ++i) {
    rows.place(region.y, i, map.stride[2]);
    for (int c = 0; c < channels; ++c) {
      const In* const plane = map.at<In>(region.image, c);
      Out* const pooled = problem.pooled.at<Out>(k, c, i);
      for (int j = 0; j < bins_x; ++j) {
        A sum = weighted_sum<A>(plane, rows, columns[j], [](A sum, A weight, A value) {
          return multiply_add(weight, value, sum);
        });
        if (!is_finite(sum)) sum = sum_skipping_zero_weights<A>(plane, rows, columns[j]);
        pooled[j * problem.pooled.stride[3]] = Out(sum);
      }
    }
  }
}

double taps_per_box(const Problem& problem) {
  const double taps = 2 * problem.sampling_ratio;
  return taps * taps * problem.bins_y() * problem.bins_x() * problem.channels();
}

}  // namespace

bool has_few_samples(const Problem& problem) {
  const bool fits = (problem.sampling_ratio == 1 || problem.sampling_ratio == 2) &&
                    problem.channels() > 0 && problem.bins_x() <= kMaxBinsAcross;
  if (!fits) return false;
  if (problem.channels() <= kFewChannels) return taps_per_box(problem) <= kMaxTapsForFewChannels;
  // The general kernel reads channels-last maps in place, and is then quicker.
  const bool channels_last = problem.level[0].map.stride[1] == 1;
  return !channels_last && taps_per_box(problem) <= kMaxTaps;
}

void pool_few_samples(const Problem& problem, Context& context) {
  const double cost = problem.box_count() * (kCostPerBox + kCostPerTap * taps_per_box(problem));
  const cpu::Tasks tasks(problem.box_count(), cost, 256);
  dispatch_forward(problem, [&]<class In, class Out>() {
    if (problem.sampling_ratio == 1) {
      tasks.run([&](int64_t k, int) { pool_box<1, In, Out>(problem, k, context.latch); });
    } else {
      tasks.run([&](int64_t k, int) { pool_box<2, In, Out>(problem, k, context.latch); });
    }
  });
}

}  // namespace pyops::roi_align
