// What the CUDA kernels read for a run of pixels, apart from its logits.
#pragma once

#include "common/cuda/logits.cuh"
#include "cross_entropy/math.h"

namespace pyops::cross_entropy {

// A Problem, with the values that the host computes once for all threads.
template <class A>
struct DeviceProblem : Problem {
  Weighting<A> weighting;
  A *maxima, *sums;  // The first two rows of the statistics, or null.

  explicit DeviceProblem(const Problem& problem)
      : Problem(problem),
        weighting(problem),
        maxima(static_cast<A*>(statistics)),
        sums(maxima ? maxima + logits.pixels() : nullptr) {}
};

// Reads the pixels' weights, or sets them to 1 if there is no weight map.
template <class A, int N>
__device__ __forceinline__ void read_pixel_weights(const View& map, const cuda::Elements& pixels,
                                                   A (&weights)[N]) {
  for (A& weight : weights) weight = 1;
  if (!map.data) return;
  switch (map.dtype) {
    case DType::Float32:
      return pixels.read<float>(map.data, weights);
    case DType::Float64:
      return pixels.read<double>(map.data, weights);
    case DType::Float16:
      return pixels.read<Half>(map.data, weights);
    case DType::BFloat16:
      return pixels.read<BFloat16>(map.data, weights);
    default:
      return pixels.read<uint8_t>(map.data, weights);
  }
}

template <class A>
__device__ __forceinline__ Target<A> target_of(int label, A pixel_weight,
                                               const Weighting<A>& weighting) {
  return {A(label), label < 0 ? A(1) : weighting.of(label), pixel_weight};
}

// Where a run of pixels lies in each map that backward reads.
struct PixelOffsets {
  cuda::Elements statistics, upstream, labels, pixel_weights;

  template <class Run>
  __device__ __forceinline__ PixelOffsets(const Problem& problem, const Run& pixels)
      : statistics(pixels.flat(problem.logits)),
        upstream(pixels.in(problem.upstream)),
        labels(pixels.in(problem.target.values)),
        pixel_weights(pixels.in(problem.pixel_weight)) {}

  // Moves the run on by one pixel.
  __device__ __forceinline__ void advance() {
    statistics.first += statistics.step, upstream.first += upstream.step;
    labels.first += labels.step, pixel_weights.first += pixel_weights.step;
  }
};

// The per-pixel inputs to the gradients of N pixels. `load` only issues the loads, so that a kernel
// can hide their latency with other work before it calls `gradient`.
template <class A, int N>
struct GradientInputs {
  int64_t labels[N] = {};
  A pixel_weights[N] = {}, upstream[N] = {}, maxima[N] = {}, sums[N] = {};

  __device__ __forceinline__ void load(const DeviceProblem<A>& problem,
                                       const PixelOffsets& offsets) {
    offsets.statistics.read<A>(problem.maxima, maxima);
    offsets.statistics.read<A>(problem.sums, sums);
    offsets.upstream.read<A>(problem.upstream.data, upstream);
    offsets.labels.read_integers(problem.target.values, labels);
    read_pixel_weights(problem.pixel_weight, offsets.pixel_weights, pixel_weights);
  }

  __device__ __forceinline__ Gradient<A> gradient(int i, const DeviceProblem<A>& problem,
                                                  const Scaling<A>& scaling) const {
    const int label = problem.target.classify(labels[i]);
    return Gradient<A>::of(target_of(label, pixel_weights[i], problem.weighting), upstream[i],
                           maxima[i], sums[i], problem.weighting, scaling);
  }
};

}  // namespace pyops::cross_entropy
