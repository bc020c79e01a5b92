// The loss on the CPU: one sweep over the logits, resized or not.
#include <numeric>

#include "cross_entropy/cpu_gradient.h"
#include "cross_entropy/cpu_softmax.h"

namespace pyops::cross_entropy {
namespace {

constexpr double kCostPerLogit = 0.2, kCostPerLabel = 0.5;

// From this many classes on, a classifier's logits are vectorized across classes, because it has
// too few pixels to fill the lanes. The sums then round differently, so the choice depends only on
// the shape, never on the layout.
constexpr int kManyClasses = 128;

// Sets one lane of `softmax` from a pixel's adjacent logits.
template <class T, class A>
PYOPS_INLINE void reduce_pixel(const T* logits, int classes, int label,
                               const Weighting<A>& weighting, Softmax<cpu::Vec<A>>& softmax,
                               int lane) {
  using V = cpu::Vec<A>;
  constexpr int L = cpu::kLanes<A>, kChunk = 64 * L;
  // As in Softmax, the maximum is never -inf or NaN. A NaN logit makes the sum NaN.
  const A largest = std::max(std::numeric_limits<A>::lowest(), cpu::largest_of(logits, classes));
  V sum{}, smoothing_sum{}, weight_sum{};
  for (int first = 0; first < classes; first += kChunk) {
    V chunk_sum{};
    for (int c = first; c < std::min(first + kChunk, classes); c += L) {
      cpu::prefetch(logits, c + 4096 / sizeof(T));
      chunk_sum += Math<V>::exp(cpu::load_up_to(logits + c, classes - c, -kInfinity<A>) - largest);
    }
    sum += chunk_sum;
  }
  for (int c = 0; weighting.smoothing_per_class != 0 && c < classes; c += L) {
    const V weight = weights_from(c, classes, weighting);
    smoothing_sum += weight * (largest - cpu::load_up_to(logits + c, classes - c, largest));
    weight_sum += weight;
  }
  softmax.largest[lane] = largest, softmax.sum[lane] = cpu::lane_sum(sum);
  softmax.target_logit[lane] = label < 0 ? A(0) : A(logits[label]);
  if (weighting.smoothing_per_class == 0) return;
  softmax.smoothing_sum[lane] = cpu::lane_sum(smoothing_sum),
  softmax.weight_sum = cpu::lane_sum(weight_sum);
}

// The softmax, and perhaps the gradient, of a classifier's logits, one pixel at a time. `row` is
// scratch for one pixel's logits, used if they are not adjacent.
template <class T, class A>
[[gnu::noinline]] PYOPS_FLATTEN void reduce_table(const Problem& problem, const cpu::Tile<A>& tile,
                                                  const Targets<A>& targets, A* row,
                                                  Softmax<cpu::Vec<A>>* softmax) {
  constexpr int L = cpu::kLanes<A>;
  const View& map = problem.logits.values;
  const Weighting<A> weighting(problem);
  const int classes = problem.logits.classes();
  for (int i = 0; i < tile.columns; ++i) {
    const T* logits = map.at<T>(tile.n, 0, 0, tile.x + i);
    if (map.stride[1] == 1) {
      reduce_pixel(logits, classes, targets.labels[i], weighting, softmax[i / L], i % L);
    } else {
      cpu::pack<1>(cpu::Strip<const T>{logits, 0, map.stride[1], 1, classes}, row);
      reduce_pixel(row, classes, targets.labels[i], weighting, softmax[i / L], i % L);
    }
  }
  if (!problem.gradient.data) return;
  Gradient<cpu::Vec<A>> gradients[cpu::kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v)
    gradients[v] = unit_gradient(problem, targets[v], softmax[v]);
  write_gradient<T>(problem, tile, gradients, A(1));
}

// Adds a tile's loss to `sums`, and writes its statistics. reduce(targets, softmax) must fill in
// the softmax of each of the tile's vectors.
template <class A, class Reduce>
PYOPS_INLINE void add_tile(const Problem& problem, const cpu::Tile<A>& tile, Latch* latch,
                           Partial& sums, Reduce reduce) {
  using V = cpu::Vec<A>;
  const Weighting<A> weighting(problem);
  const Targets<A> targets(problem, tile, latch);
  Softmax<V> softmax[cpu::kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v) softmax[v].start();
  reduce(targets, softmax);

  A* const maxima = static_cast<A*>(problem.statistics);

  V losses{};
  tile.for_each_vector([&](int v, int64_t y, int64_t x, int count) {
    const int64_t pixel = problem.logits.flat(tile.n, y, x);
    Target<V> target = targets[v];
    if (weighting.gamma != 0) [[unlikely]] {
      const FocalFactors<V> focal = softmax[v].focal_weights(target.pixel_weight, weighting.gamma);
      target.pixel_weight = focal.of_loss;
      if (maxima)
        cpu::store_up_to(maxima + 2 * problem.logits.pixels() + pixel, count, focal.of_gradient);
    }
    const V loss = softmax[v].loss(target, weighting);
    losses += loss;
    if (maxima) {
      cpu::store_up_to(maxima + pixel, count, softmax[v].largest);
      cpu::store_up_to(maxima + problem.logits.pixels() + pixel, count, softmax[v].sum);
    }
    if (problem.reduction == Reduction::kNone) {
      cpu::store_up_to(static_cast<A*>(problem.loss) + pixel, count, loss);
    }
  });
  sums.loss += cpu::lane_sum(losses);
  sums.denominator += targets.denominator(tile);
}

Partial sum_of(const std::vector<Partial>& partials) {
  Partial sums{};
  for (const Partial& partial : partials)
    sums.loss += partial.loss, sums.denominator += partial.denominator;
  return sums;
}

// The mean's denominator, from the labels alone. It is summed in the sweep's order, so both give
// the same bits.
template <class A>
double mean_denominator(const Problem& problem) {
  const cpu::FlatTiles<A> tiles(problem.logits.values);
  std::vector<Partial> partials(tiles.count());
  cpu::Tasks(tiles.count(), kCostPerLabel * problem.logits.pixels(), 64)
      .run([&](int64_t task, int) {
        partials[task].denominator =
            Targets<A>(problem, tiles[task], nullptr).denominator(tiles[task]);
      });
  return sum_of(partials).denominator;
}

// Resized logits exist only in registers, so they go through a running softmax.
template <class T, class A = Acc<T>>
Partial sweep_resized(const Problem& problem, Context& context) {
  const Weighting<A> weighting(problem);
  const cpu::Sweep<T> sweep(problem.logits, kCostPerLogit);
  std::vector<Partial> partials(sweep.count());
  sweep.run_resized(context, [&](int64_t task, int, const cpu::Tile<A>& tile,
                                 auto read) PYOPS_FLATTEN {
    add_tile(problem, tile, context.latch, partials[task], [&](const auto& targets, auto* softmax) {
      read([&](int v, int first, auto count, auto logit) {
        softmax[v].add(first, count, logit, targets.label(v), weighting);
      });
    });
  });
  return sum_of(partials);
}

template <class T, class A = Acc<T>>
Partial sweep_full_size(const Problem& problem, Context& context) {
  const Logits& logits = problem.logits;
  const cpu::FlatTiles<A> tiles(logits.values);
  const double cost = logits.pixels() * (1 + logits.classes() * kCostPerLogit);
  const cpu::Tasks tasks(tiles.count(), cost, kTilesPerRun);
  std::vector<Partial> partials(tiles.count());
  if (logits.is_table && logits.classes() >= kManyClasses) {
    const cpu::PerWorker<A> rows(context, tasks, logits.classes());
    tasks.run([&](int64_t task, int worker) {
      const cpu::Tile<A> tile = tiles[task];
      add_tile(problem, tile, context.latch, partials[task],
               [&](const auto& targets, auto* softmax) {
                 reduce_table<T>(problem, tile, targets, rows[worker], softmax);
               });
    });
  } else {
    const TileSoftmax<T> tile_softmax(problem, tasks, context);
    tasks.run([&](int64_t task, int worker) {
      const cpu::Tile<A> tile = tiles[task];
      add_tile(problem, tile, context.latch, partials[task],
               [&](const auto& targets, auto* softmax) {
                 tile_softmax.reduce(tile, targets, worker, softmax);
               });
    });
  }
  return sum_of(partials);
}

}  // namespace

const bool kForwardWritesGradient = true;

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.logits.values.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int classes = problem.logits.classes();
    const A* weights = static_cast<const A*>(problem.weight);
    const double class_weights =
        weights ? std::accumulate(weights, weights + classes, 0.0) : classes;
    if (problem.gradient.data) {  // Each pixel's gradient needs the totals.
      const double denominator =
          problem.reduction == Reduction::kMean ? mean_denominator<A>(problem) : 0;
      finish<A>(problem, {0, denominator}, class_weights);
    }
    const auto sweep = problem.logits.resized ? sweep_resized<T> : sweep_full_size<T>;
    finish<A>(problem, sweep(problem, context), class_weights);
  });
}

}  // namespace pyops::cross_entropy
