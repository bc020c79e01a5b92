// What the CPU kernels read for each pixel of a tile, apart from its logits.
#pragma once

#include "common/cpu/sweep.h"
#include "cross_entropy/math.h"

namespace pyops::cross_entropy {

// The weights of a vector of classes from `first` on, and 0 past the last.
template <class A>
PYOPS_INLINE cpu::Vec<A> weights_from(int first, int classes, const Weighting<A>& weighting) {
  if (weighting.weights) return cpu::load_up_to(weighting.weights + first, classes - first);
  return cpu::lane_numbers<A>() < A(classes - first) ? cpu::broadcast(A(1)) : cpu::Vec<A>{};
}

// Whether the gradient is too large to stay in the caches, so that non-temporal stores are quicker.
template <class T>
bool is_streamed(const Logits& logits) {
  constexpr int64_t kStreamedBytes = 32 << 20;
  return logits.pixels() * logits.classes() >= kStreamedBytes / int64_t(sizeof(T));
}

// The labels, class weights and pixel weights of a tile.
template <class A>
class Targets {
  using V = cpu::Vec<A>;

 public:
  Targets(const Problem& problem, const cpu::Tile<A>& tile, Latch* latch)
      : has_class_weights_(problem.weight), has_pixel_weights_(problem.pixel_weight.data) {
    const int entries = tile.vectors() * cpu::kLanes<A>;
    if (tile.read(problem.target, labels)) {
      tile.report(latch, problem.target, std::find(labels, labels + entries, kWrong) - labels);
    }
    if (const A* weights = static_cast<const A*>(problem.weight)) {
      // An ignored or wrong pixel reads class 0's weight, which is never used.
      for (int i = 0; i < entries; ++i) class_weights_[i] = weights[std::max(labels[i], 0)];
    }
    if (has_pixel_weights_) tile.read(problem.pixel_weight, pixel_weights_);
  }

  PYOPS_INLINE V label(int vector) const {
    using Labels32 = cpu::Vec<int, cpu::kLanes<A>>;
    return __builtin_convertvector(cpu::load_bits<Labels32>(labels + vector * cpu::kLanes<A>), V);
  }

  PYOPS_INLINE Target<V> operator[](int vector) const {
    const int i = vector * cpu::kLanes<A>;
    return {label(vector), has_class_weights_ ? cpu::load(class_weights_ + i) : splat<V>(A(1)),
            has_pixel_weights_ ? cpu::load(pixel_weights_ + i) : splat<V>(A(1))};
  }

  // The tile's part of the mean's denominator.
  PYOPS_INLINE A denominator(const cpu::Tile<A>& tile) const {
    V sums{};
    for (int v = 0; v < tile.vectors(); ++v) sums += (*this)[v].mean_weight();
    return cpu::lane_sum(sums);
  }

  alignas(64) int labels[cpu::kTilePixels];

 private:
  alignas(64) A class_weights_[cpu::kTilePixels], pixel_weights_[cpu::kTilePixels];
  bool has_class_weights_, has_pixel_weights_;
};

// The gradient of a reduced loss for an upstream gradient of 1. `problem.totals` must be set.
template <class V, class A = typename Math<V>::Scalar>
PYOPS_INLINE Gradient<V> unit_gradient(const Problem& problem, Target<V> target,
                                       const Softmax<V>& softmax) {
  if (problem.gamma != 0) [[unlikely]] {
    target.pixel_weight = softmax.focal_weights(target.pixel_weight, A(problem.gamma)).of_gradient;
  }
  return Gradient<V>::of(target, splat<V>(A(1)), softmax.largest, softmax.sum,
                         Weighting<A>(problem), Scaling<A>(*problem.totals));
}

// Fills `out` with the Gradient of each of the tile's vectors, and returns a factor by which the
// caller must multiply every result. That factor is the upstream gradient of a reduced full-size
// loss, if it is finite. Multiplying last gives the same bits as scaling the gradient that forward
// wrote.
template <class A>
A read_gradients(const Problem& problem, const cpu::Tile<A>& tile, Gradient<cpu::Vec<A>>* out) {
  const Targets<A> targets(problem, tile, nullptr);
  const Weighting<A> weighting(problem);
  const Scaling<A> scaling(*problem.totals);
  const A* largest = static_cast<const A*>(problem.statistics);
  const A* sum = largest + problem.logits.pixels();
  const bool reduced = problem.reduction != Reduction::kNone;
  const A scalar = reduced ? problem.upstream.read<A>(0) : A(1);
  const bool scales_last = !problem.logits.resized && is_finite(scalar);
  const auto uniform_upstream = cpu::broadcast(scales_last ? A(1) : scalar);
  alignas(64) A upstream[cpu::kTilePixels];
  if (!reduced) tile.read(problem.upstream, upstream);
  tile.for_each_vector([&](int v, int64_t y, int64_t x, int count) {
    const int64_t pixel = problem.logits.flat(tile.n, y, x);
    out[v] = Gradient<cpu::Vec<A>>::of(
        targets[v], reduced ? uniform_upstream : cpu::load(upstream + v * cpu::kLanes<A>),
        cpu::load_up_to(largest + pixel, count, A(0)), cpu::load_up_to(sum + pixel, count, A(1)),
        weighting, scaling);
  });
  return scales_last ? scalar : A(1);
}

}  // namespace pyops::cross_entropy
