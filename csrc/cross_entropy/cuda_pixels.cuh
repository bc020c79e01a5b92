// What the CUDA kernels read for a pixel, apart from its logits.
#pragma once

#include "common/cuda/logits.cuh"
#include "cross_entropy/math.h"

namespace pyops::cross_entropy {

template <class A>
__device__ __forceinline__ Target<A> target_at(const Problem& problem, int label, int64_t n,
                                               int64_t y, int64_t x) {
  const View& weights = problem.pixel_weight;
  return {A(label), label < 0 ? A(1) : Weighting<A>(problem).of(label),
          weights.data ? weights.read<A>(n, 0, y, x) : A(1)};
}

template <class A>
__device__ __forceinline__ Gradient<A> gradient_at(const Problem& problem,
                                                   const Weighting<A>& options,
                                                   const Scaling<A>& scaling, int64_t n, int64_t y,
                                                   int64_t x) {
  const A* largest = static_cast<const A*>(problem.statistics) + problem.logits.flat(n, y, x);
  return Gradient<A>::of(target_at<A>(problem, problem.target.read(n, y, x), n, y, x),
                         *problem.upstream.at<A>(n, 0, y, x), *largest,
                         largest[problem.logits.pixels()], options, scaling);
}

}  // namespace pyops::cross_entropy
