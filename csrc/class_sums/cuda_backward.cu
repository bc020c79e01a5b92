// The gradient of logits that are not resized. A softmax reads its logits twice, the second time
// from a cache.
#include "class_sums/cuda_pixels.cuh"

namespace pyops::class_sums {
namespace {

using namespace cuda;

template <class T, class A>
__device__ __forceinline__ void write_softmaxes(const DeviceProblem<A>& problem,
                                                const PlanarPixels<T>& pixels) {
  Softmax<A> softmax[kPixels];
  int64_t unreported = 0;
  take_softmax<FlatGroup<T>, true>(problem, pixels, softmax, unreported);
  SoftmaxGradient<A> gradients[kPixels];
  A scales[kPixels];
  for_pixels([&](int i) {
    gradients[i] = gradient_of(problem, pixels.n, softmax[i]), scales[i] = softmax[i].scale();
  });
  for_class_groups(problem.logits, [&](int first, int count) {
    FlatGroup<T> group(problem.logits.values, pixels, first, count);
    A of_predicted[kClasses] = {};
    unrolled<kClasses>(count, [&](int j) {
      of_predicted[j] = problem.sums.template at<A>(pixels.n)[(first + j) * kSums + kPredicted];
    });
    for_pixels([&](int i) {
      unrolled<kClasses>(kClasses, [&](int j) {
        const A p = softmax_exp(group.at(pixels, j, i) - softmax[i].largest) * scales[i];
        const A value = gradients[i].at(problem.options, first + j, p, of_predicted[j]);
        group.values[j][i] = T(gradients[i].label == kIgnored ? A(0) : value);
      });
    });
    group.write(problem.gradient, pixels, first, count);
  });
}

template <class T, class A>
__device__ __forceinline__ void write_sigmoids(const DeviceProblem<A>& problem,
                                               const PlanarPixels<T>& pixels) {
  SigmoidTargets<T> targets;
  int64_t unreported = 0;
  for_class_groups(problem.logits, [&](int first, int count) {
    FlatGroup<T> group(problem.logits.values, pixels, first, count);
    targets.read(problem, pixels, first, count, unreported);
    unrolled<kClasses>(count, [&](int j) {
      const auto upstream = Upstream<A>::of(problem, pixels.n, first + j);
      A weights[kPixels];
      targets.read_weights(problem, pixels, first + j, weights);
      if (problem.losses.data) {
        A of_losses[kPixels] = {};
        in_channel(pixels, problem.losses, first + j)
            .template read<A>(problem.losses.data, of_losses);
        for_pixels([&](int i) { weights[i] *= of_losses[i]; });
      }
      A gradients[kPixels];
      targets.sigmoids(problem.options, group, pixels, first, j)
          .differentiate(upstream, weights, gradients);
      for_pixels([&](int i) { group.values[j][i] = T(gradients[i]); });
    });
    group.write(problem.gradient, pixels, first, count);
  });
}

// Blocks take their tasks in reverse order, because what forward read last may still be in L2.
template <class T, bool kSoftmax, class A = Acc<T>>
__global__ void __launch_bounds__(kSweepThreads, kBlocksPerSm<FlatGroup<T>, kSoftmax>)
    write_gradient(const __grid_constant__ DeviceProblem<A> problem) {
  using Pixels = PlanarPixels<T>;
  for (int64_t task = Pixels::tasks(problem.logits) - 1 - blockIdx.x; task >= 0;
       task -= gridDim.x) {
    Pixels::for_task(problem.logits, task, [&](const Pixels& pixels) {
      if constexpr (kSoftmax) {
        write_softmaxes(problem, pixels);
      } else {
        write_sigmoids(problem, pixels);
      }
    });
  }
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    const DeviceProblem<Acc<T>> split(with_split_plane(problem));
    launch(context, problem.softmax ? write_gradient<T, true> : write_gradient<T, false>,
           PlanarPixels<T>::tasks(split.logits), 1, kSweepThreads, FlatGroup<T>::kSharedBytes,
           split);
  });
}

}  // namespace pyops::class_sums
