// The loss on the CPU: one sweep over the logits, resized or not, with a running softmax.
#include <numeric>

#include "cross_entropy/cpu_pixels.h"

namespace pyops::cross_entropy {
namespace {

constexpr double kCostPerLogit = 0.2;

template <class A, class Read>
PYOPS_INLINE void add_tile(const Problem& problem, const cpu::Tile<A>& tile, Read read,
                           Latch* latch, Partial& sums) {
  using V = cpu::Vec<A>;
  const Weighting<A> options(problem);
  const Targets<A> targets(problem, tile, latch);
  Softmax<V> softmax[cpu::kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v) softmax[v].start();
  cpu::Prefetcher next = tile.next_labels(problem.target.values);
  read([&](int v, int first, auto count, auto logit) {
    next.step();
    softmax[v].add(first, count, logit, targets.label(v), options);
  });

  A* const largest = static_cast<A*>(problem.statistics);
  A* const sum = largest + problem.logits.pixels();
  V losses{}, shares{};
  tile.for_each_vector([&](int v, int64_t y, int64_t x, int count) {
    const int64_t pixel = problem.logits.flat(tile.n, y, x);
    const V loss = softmax[v].loss(targets[v], options);
    losses += loss;
    shares += targets[v].share();
    cpu::store_up_to(largest + pixel, count, softmax[v].largest);
    cpu::store_up_to(sum + pixel, count, softmax[v].sum);
    if (problem.reduction == Reduction::kNone) {
      cpu::store_up_to(static_cast<A*>(problem.loss) + pixel, count, loss);
    }
  });
  sums.loss += cpu::lane_sum(losses);
  sums.share += cpu::lane_sum(shares);
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.logits.values.dtype, [&]<class T>() {
    using A = Acc<T>;
    const cpu::Sweep<T> sweep(problem.logits, kCostPerLogit);
    std::vector<Partial> partials(sweep.count());
    sweep.run(context, [&](int64_t task, int, const cpu::Tile<A>& tile, auto read) PYOPS_FLATTEN {
      add_tile(problem, tile, read, context.latch, partials[task]);
    });

    Partial sums{};
    for (const Partial& partial : partials) sums.loss += partial.loss, sums.share += partial.share;
    const A* weights = static_cast<const A*>(problem.weight);
    const int classes = problem.logits.classes();
    finish<A>(problem, sums, weights ? std::accumulate(weights, weights + classes, 0.0) : classes);
  });
}

}  // namespace pyops::cross_entropy
