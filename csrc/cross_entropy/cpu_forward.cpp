// The loss on the CPU: one sweep over the logits, resized or not.
#include <numeric>

#include "cross_entropy/cpu_gradient.h"
#include "cross_entropy/cpu_softmax.h"

namespace pyops::cross_entropy {
namespace {

constexpr double kCostPerLogit = 0.2, kCostPerLabel = 0.5;

// A table with this many classes has them on the lanes, and not its few or far-apart pixels. The
// sums round differently, so the choice must not depend on the layout.
constexpr int kManyClasses = 128;

// Sets one lane of `softmax` from a pixel's adjacent logits.
template <class T, class A>
PYOPS_INLINE void reduce_pixel(const T* logits, int classes, int label, const Weighting<A>& options,
                               Softmax<cpu::Vec<A>>& softmax, int lane) {
  using V = cpu::Vec<A>;
  constexpr int L = cpu::kLanes<A>, kChunk = 64 * L;
  // As in Softmax it is finite, and a NaN shows in the sum.
  const A largest = std::max(std::numeric_limits<A>::lowest(), cpu::largest_of(logits, classes));
  V sum{}, shortfall{}, weights{};
  for (int first = 0; first < classes; first += kChunk) {
    V part{};
    for (int c = first; c < std::min(first + kChunk, classes); c += L) {
      cpu::prefetch(logits, c + 4096 / sizeof(T));
      part += Math<V>::exp(cpu::load_up_to(logits + c, classes - c, -kInfinity<A>) - largest);
    }
    sum += part;
  }
  for (int c = 0; options.spread != 0 && c < classes; c += L) {
    const V weight = weights_from(c, classes, options);
    shortfall += weight * (largest - cpu::load_up_to(logits + c, classes - c, largest));
    weights += weight;
  }
  softmax.largest[lane] = largest, softmax.sum[lane] = cpu::lane_sum(sum);
  softmax.picked[lane] = label < 0 ? A(0) : A(logits[label]);
  if (options.spread == 0) return;
  softmax.shortfall[lane] = cpu::lane_sum(shortfall), softmax.weights = cpu::lane_sum(weights);
}

// `row` has room for one pixel's logits, unless they are adjacent already.
template <class T, class A>
[[gnu::noinline]] PYOPS_FLATTEN void reduce_table(const Problem& problem, const cpu::Tile<A>& tile,
                                                  const Targets<A>& targets, A* row,
                                                  Softmax<cpu::Vec<A>>* softmax) {
  constexpr int L = cpu::kLanes<A>;
  const View& map = problem.logits.values;
  const Weighting<A> options(problem);
  const int classes = problem.logits.classes();
  for (int i = 0; i < tile.columns; ++i) {
    const T* logits = map.at<T>(tile.n, 0, 0, tile.x + i);
    if (map.stride[1] == 1) {
      reduce_pixel(logits, classes, targets.labels[i], options, softmax[i / L], i % L);
    } else {
      cpu::pack<1>(cpu::Strip<const T>{logits, 0, map.stride[1], 1, classes}, row);
      reduce_pixel(row, classes, targets.labels[i], options, softmax[i / L], i % L);
    }
  }
  if (!problem.gradient.data) return;
  Gradient<cpu::Vec<A>> gradients[cpu::kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v)
    gradients[v] = unit_gradient(problem, targets[v], softmax[v]);
  write_gradient<T>(problem, tile, gradients, A(1));
}

// reduce(targets, softmax) adds the logits to the softmax of each of the tile's vectors.
template <class A, class Reduce>
PYOPS_INLINE void add_tile(const Problem& problem, const cpu::Tile<A>& tile, Latch* latch,
                           Partial& sums, Reduce reduce) {
  using V = cpu::Vec<A>;
  const Weighting<A> options(problem);
  const Targets<A> targets(problem, tile, latch);
  Softmax<V> softmax[cpu::kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v) softmax[v].start();
  reduce(targets, softmax);

  A* const largest = static_cast<A*>(problem.statistics);

  V losses{};
  tile.for_each_vector([&](int v, int64_t y, int64_t x, int count) {
    const int64_t pixel = problem.logits.flat(tile.n, y, x);
    const V loss = softmax[v].loss(targets[v], options);
    losses += loss;
    if (largest) {
      cpu::store_up_to(largest + pixel, count, softmax[v].largest);
      cpu::store_up_to(largest + problem.logits.pixels() + pixel, count, softmax[v].sum);
    }
    if (problem.reduction == Reduction::kNone) {
      cpu::store_up_to(static_cast<A*>(problem.loss) + pixel, count, loss);
    }
  });
  sums.loss += cpu::lane_sum(losses);
  sums.share += targets.shares(tile);
}

Partial sum_of(const std::vector<Partial>& partials) {
  Partial sums{};
  for (const Partial& partial : partials) sums.loss += partial.loss, sums.share += partial.share;
  return sums;
}

// The mean's denominator from the labels alone, summed as the sweep sums it.
template <class A>
double total_share(const Problem& problem) {
  const cpu::FlatTiles<A> tiles(problem.logits.values);
  std::vector<Partial> partials(tiles.count());
  cpu::Tasks(tiles.count(), kCostPerLabel * problem.logits.pixels(), 64)
      .run([&](int64_t task, int) {
        partials[task].share = Targets<A>(problem, tiles[task], nullptr).shares(tiles[task]);
      });
  return sum_of(partials).share;
}

// Resized logits exist only in registers, so they go through a running softmax.
template <class T, class A = Acc<T>>
Partial sweep_resized(const Problem& problem, Context& context) {
  const Weighting<A> options(problem);
  const cpu::Sweep<T> sweep(problem.logits, kCostPerLogit);
  std::vector<Partial> partials(sweep.count());
  sweep.run_resized(context, [&](int64_t task, int, const cpu::Tile<A>& tile,
                                 auto read) PYOPS_FLATTEN {
    add_tile(problem, tile, context.latch, partials[task], [&](const auto& targets, auto* softmax) {
      read([&](int v, int first, auto count, auto logit) {
        softmax[v].add(first, count, logit, targets.label(v), options);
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
      const double share = problem.reduction == Reduction::kMean ? total_share<A>(problem) : 0;
      finish<A>(problem, {0, share}, class_weights);
    }
    const auto sweep = problem.logits.resized ? sweep_resized<T> : sweep_full_size<T>;
    finish<A>(problem, sweep(problem, context), class_weights);
  });
}

}  // namespace pyops::cross_entropy
