// What the CUDA kernels read for a run of pixels, apart from its logits. Constructors only start
// the loads, so that a kernel can do other work before it asks for a value.
#pragma once

#include "common/cuda/logits.cuh"
#include "cross_entropy/math.h"

namespace pyops::cross_entropy {

// Leaves `weights` alone if there are none.
template <class Run, class A>
__device__ __forceinline__ void read_pixel_weights(const View& map, const Run& pixels,
                                                   A (&weights)[Run::kSize]) {
  if (!map.data) return;
  switch (map.dtype) {
    case DType::Float32:
      return pixels.template read<float>(map, weights);
    case DType::Float64:
      return pixels.template read<double>(map, weights);
    case DType::Float16:
      return pixels.template read<Half>(map, weights);
    case DType::BFloat16:
      return pixels.template read<BFloat16>(map, weights);
    default:
      return pixels.template read<uint8_t>(map, weights);
  }
}

template <class A>
__device__ __forceinline__ Target<A> target_of(int label, A pixel_weight,
                                               const Weighting<A>& options) {
  return {A(label), label < 0 ? A(1) : options.of(label), pixel_weight};
}

// What the gradients of N pixels follow from.
template <class A, int N>
struct GradientInputs {
  int64_t labels[N] = {};
  A pixel_weights[N], upstream[N] = {}, largest[N] = {}, sums[N];

  template <class Run>
  __device__ __forceinline__ GradientInputs(const Problem& problem, const Run& pixels) {
    cuda::unrolled<N>(N, [&](int i) { pixel_weights[i] = sums[i] = 1; });
    cuda::unrolled<N>(pixels.count, [&](int i) {
      const A* statistics = static_cast<A*>(problem.statistics) + pixels.flat(problem.logits, i);
      largest[i] = *statistics, sums[i] = statistics[problem.logits.pixels()];
    });
    pixels.template read<A>(problem.upstream, upstream);
    pixels.read_integers(problem.target.values, labels);
    read_pixel_weights(problem.pixel_weight, pixels, pixel_weights);
  }

  __device__ __forceinline__ Gradient<A> gradient(int i, const Problem& problem,
                                                  const Weighting<A>& options,
                                                  const Scaling<A>& scaling) const {
    const int label = problem.target.classify(labels[i]);
    return Gradient<A>::of(target_of(label, pixel_weights[i], options), upstream[i], largest[i],
                           sums[i], options, scaling);
  }
};

// Calls f(class_gradient), where class_gradient(j, logit) is the gradient of class j of `classes`
// at a pixel that is not ignored. Past their end it is harmless but meaningless. The test for
// smoothing is made once, and not for every logit.
template <class A, class F>
__device__ __forceinline__ void with_class_gradient(const Gradient<A>& gradient, Range classes,
                                                    const Weighting<A>& options, F f) {
  const A target = gradient.label - A(classes.begin);
  const auto run = [&](auto smoothed) {
    f([&](int j, A logit) {
      const auto weight = [&] { return options.of(std::min(classes.begin + j, classes.end - 1)); };
      return gradient.if_counted(target == A(j), smoothed, weight, logit);
    });
  };
  options.spread != 0 ? run(std::true_type()) : run(std::false_type());
}

}  // namespace pyops::cross_entropy
