#include "cross_entropy/cpu_gradient.h"

namespace pyops::cross_entropy {
namespace {

using namespace cpu;

constexpr int kClassesAhead = 2;

// For channels-last logits with many classes: one pixel at a time, with its classes on the lanes.
template <class T, class A>
PYOPS_FLATTEN void write_pixels(const Problem& problem, const Tile<A>& tile,
                                const Gradient<Vec<A>>* gradients, A factor) {
  constexpr int L = kLanes<A>;
  const View &logits = problem.logits.values, &result = problem.gradient;
  const Weighting<A> weighting(problem);
  const int classes = problem.logits.classes();
  for (int i = 0; i < tile.columns; ++i) {
    const Gradient<Vec<A>>& vector = gradients[i / L];
    const auto this_pixel = [&](const Vec<A>& values) { return broadcast(values[i % L]); };
    const Gradient<Vec<A>> gradient{
        this_pixel(vector.label), this_pixel(vector.largest), this_pixel(vector.softmax_scale),
        this_pixel(vector.target_scale), this_pixel(vector.smoothing_scale)};
    const T* source = logits.at<T>(tile.n, 0, 0, tile.x + i);
    T* target = result.at<T>(tile.n, 0, 0, tile.x + i);
    Vec<A> class_ids = lane_numbers<A>();
    for (int c = 0; c < classes; c += L, class_ids += L) {
      const auto weights = [&] { return weights_from(c, classes, weighting); };
      store_up_to(
          target + c, classes - c,
          factor * gradient.at(class_ids, weights, load_up_to(source + c, classes - c), weighting));
    }
  }
}

// For any other logits, with pixels on the lanes. Planar ones are read in place, and the rest
// through a transposed copy.
template <class T, class A>
PYOPS_FLATTEN void write_tile(const Problem& problem, const Tile<A>& tile,
                              const Gradient<Vec<A>>* gradients, A factor) {
  const View &logits = problem.logits.values, &result = problem.gradient;
  const Weighting<A> weighting(problem);

  const int direct_vectors =
      logits.stride[3] == 1 && result.stride[3] == 1 ? tile.columns / kLanes<A> : 0;
  const int classes = problem.logits.classes();
  const int64_t pixels = problem.logits.pixels();
  Prefetcher next_labels = tile.next_labels(problem.target.values);
  const A* const statistics = static_cast<const A*>(problem.statistics);
  const int64_t next_pixel = problem.logits.flat(tile.n, 0, tile.x + tile.columns);
  const bool non_temporal = is_streamed<T>(problem.logits);
  for (int c = 0; c < classes && direct_vectors > 0; ++c) {
    const T* source = logits.at<T>(tile.n, c, 0, tile.x);
    T* target = result.at<T>(tile.n, c, 0, tile.x);
    const int prefetched_class = (c + kClassesAhead) % classes;
    const int64_t ahead =
        (prefetched_class - c) * logits.stride[1] + (prefetched_class <= c ? tile.columns : 0);
    for (int v = 0; v < direct_vectors; ++v, source += kLanes<A>, target += kLanes<A>) {
      prefetch(source, ahead);
      next_labels.step();
      // Once for each tile, prefetch the next tile's statistics.
      if (c == 1) {
        prefetch(statistics, next_pixel + v * kLanes<A>);
        prefetch(statistics, next_pixel + v * kLanes<A> + pixels);
      }
      const Vec<A> value = factor * gradients[v].at(c, load(source), weighting);
      non_temporal ? stream(target, value) : store(target, value);
    }
  }
  if (non_temporal) finish_streams();
  for_each_transposed<T>(
      logits, result, tile, direct_vectors, [&](int v, Range run, A* values, int step) {
        const Gradient<Vec<A>> gradient = gradients[v];
        for (int i = 0; i < run.size(); ++i) {
          A* value = values + i * step;
          store(value, factor * gradient.at(run.begin + i, load(value), weighting));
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
