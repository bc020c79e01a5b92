#include "cross_entropy/cpu_gradient.h"

namespace pyops::cross_entropy {
namespace {

using namespace cpu;

constexpr int kClassesAhead = 2;

// For many adjacent classes, which then go on the lanes.
template <class T, class A>
PYOPS_FLATTEN void write_pixels(const Problem& problem, const Tile<A>& tile,
                                const Gradient<Vec<A>>* gradients, A factor) {
  constexpr int L = kLanes<A>;
  const View &logits = problem.logits.values, &result = problem.gradient;
  const Weighting<A> options(problem);
  const int classes = problem.logits.classes();
  for (int i = 0; i < tile.columns; ++i) {
    const Gradient<Vec<A>>& all = gradients[i / L];
    const auto own = [&](const Vec<A>& values) { return broadcast(values[i % L]); };
    const Gradient<Vec<A>> gradient{own(all.label), own(all.largest), own(all.of_exp),
                                    own(all.of_target), own(all.of_weight)};
    const T* source = logits.at<T>(tile.n, 0, 0, tile.x + i);
    T* target = result.at<T>(tile.n, 0, 0, tile.x + i);
    Vec<A> numbers = lane_numbers<A>();
    for (int c = 0; c < classes; c += L, numbers += L) {
      const auto weights = [&] { return weights_from(c, classes, options); };
      store_up_to(
          target + c, classes - c,
          factor * gradient.at(numbers, weights, load_up_to(source + c, classes - c), options));
    }
  }
}

template <class T, class A>
PYOPS_FLATTEN void write_tile(const Problem& problem, const Tile<A>& tile,
                              const Gradient<Vec<A>>* gradients, A factor) {
  const View &logits = problem.logits.values, &result = problem.gradient;
  const Weighting<A> options(problem);

  const int whole = logits.stride[3] == 1 && result.stride[3] == 1 ? tile.columns / kLanes<A> : 0;
  const int classes = problem.logits.classes();
  const int64_t pixels = problem.logits.pixels();
  Prefetcher next = tile.next_labels(problem.target.values);
  const A* const statistics = static_cast<const A*>(problem.statistics);
  const int64_t next_pixel = problem.logits.flat(tile.n, 0, tile.x + tile.columns);
  const bool streams = is_streamed<T>(problem.logits);
  for (int c = 0; c < classes && whole > 0; ++c) {
    const T* source = logits.at<T>(tile.n, c, 0, tile.x);
    T* target = result.at<T>(tile.n, c, 0, tile.x);
    const int later = (c + kClassesAhead) % classes;
    const int64_t ahead = (later - c) * logits.stride[1] + (later <= c ? tile.columns : 0);
    for (int v = 0; v < whole; ++v, source += kLanes<A>, target += kLanes<A>) {
      prefetch(source, ahead);
      next.step();
      if (c == 1) {
        prefetch(statistics, next_pixel + v * kLanes<A>);
        prefetch(statistics, next_pixel + v * kLanes<A> + pixels);
      }
      const Vec<A> value = factor * gradients[v].at(c, load(source), options);
      streams ? stream(target, value) : store(target, value);
    }
  }
  if (streams) finish_streams();
  for_each_transposed<T>(logits, result, tile, whole, [&](int v, Range run, A* values, int step) {
    const Gradient<Vec<A>> gradient = gradients[v];
    for (int i = 0; i < run.size(); ++i) {
      A* value = values + i * step;
      store(value, factor * gradient.at(run.begin + i, load(value), options));
    }
  });
}

}  // namespace

template <class T, class A>
void write_gradient(const Problem& problem, const Tile<A>& tile, const Gradient<Vec<A>>* gradients,
                    A factor) {
  const bool along_classes = problem.logits.classes() >= kLanes<A> * 3 / 4 &&
                             problem.logits.values.stride[1] == 1 &&
                             problem.gradient.stride[1] == 1;
  along_classes ? write_pixels<T>(problem, tile, gradients, factor)
                : write_tile<T>(problem, tile, gradients, factor);
}

template void write_gradient<float>(const Problem&, const Tile<float>&, const Gradient<Vec<float>>*,
                                    float);
template void write_gradient<double>(const Problem&, const Tile<double>&,
                                     const Gradient<Vec<double>>*, double);
template void write_gradient<Half>(const Problem&, const Tile<float>&, const Gradient<Vec<float>>*,
                                   float);
template void write_gradient<BFloat16>(const Problem&, const Tile<float>&,
                                       const Gradient<Vec<float>>*, float);

}  // namespace pyops::cross_entropy
