// Soft-argmax on CUDA. Forward reads each map once, rescaling its sums as the maximum rises.
#include "heatmaps/cuda_planes.cuh"
#include "heatmaps/moments.h"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

struct Params {
  SoftArgmax problem;
  Divisor by_width;
};

template <class A>
__device__ __forceinline__ void rescale(Moments<A>& moments, A largest, A inverse_temperature) {
  const A factor = weight_of(moments.largest, largest, inverse_temperature);
  moments = {largest, moments.sum * factor, moments.x * factor, moments.y * factor};
}

// Calls f(i, x, y) for the pixels of the run from `first` on.
template <class A, class F>
__device__ __forceinline__ void for_coordinates(const Params& params, int first, F f) {
  const int width = int(params.problem.maps.size[3]);
  const auto start = params.by_width(first);
  int y = start.quotient, x = start.remainder;
  unrolled<kRun>(kRun, [&](int i) {
    f(i, A(x), A(y));
    if (++x == width) x = 0, ++y;
  });
}

template <class T>
__global__ void __launch_bounds__(kMapThreads, 2)
    write_moments(const __grid_constant__ Params params) {
  using A = Acc<T>;
  const SoftArgmax& problem = params.problem;
  const A inverse_temperature = A(1 / problem.temperature);
  reduce_maps<Moments<A>>(
      problem.maps,
      [&](int64_t index, int part) {
        Moments<A> moments{std::numeric_limits<A>::lowest(), 0, 0, 0};
        Plane<T>(problem.maps, index).for_each_run(part, [&](int first, const A(&values)[kRun]) {
          A largest = moments.largest;
          unrolled<kRun>(kRun, [&](int i) { largest = std::max(largest, values[i]); });
          rescale(moments, largest, inverse_temperature);
          for_coordinates<A>(params, first, [&](int i, A x, A y) {
            const A weight = weight_of(values[i], largest, inverse_temperature);
            moments = {largest, moments.sum + weight, multiply_add(weight, x, moments.x),
                       multiply_add(weight, y, moments.y)};
          });
        });
        return moments;
      },
      [&](int64_t index, Moments<A> moments) {
        rescale(moments, warp_max(moments.largest), inverse_temperature);
        moments = {moments.largest, warp_sum(moments.sum), warp_sum(moments.x),
                   warp_sum(moments.y)};
        if (lane_index() == 0) moments.write(problem, index);
      });
}

template <class T>
__global__ void __launch_bounds__(kMapThreads, 2)
    write_gradient(const __grid_constant__ Params params) {
  using A = Acc<T>;
  const SoftArgmax& problem = params.problem;
  const MapAssignment assignment(problem.maps);
  for (int64_t index = int64_t(blockIdx.x) * kMaps + assignment.map;
       index < count_maps(problem.maps); index += int64_t(gridDim.x) * kMaps) {
    const MapGradient<A> gradient(problem, index);
    const Plane<T> result(problem.gradient, index);
    const bool has_vectors = result.has_vectors();
    Plane<T>(problem.maps, index)
        .for_each_run(assignment.part, [&](int first, const A(&values)[kRun]) {
          Vector<T, kRun> run;
          for_coordinates<A>(params, first, [&](int i, A x, A y) {
            run.item[i] = T(gradient.at(values[i], x, y));
          });
          if (has_vectors) return store_vector(result.data + first, run);
          unrolled<kRun>(count_pixels(problem.maps) - first,
                         [&](int i) { result[first + i] = run.item[i]; });
        });
  }
}

}  // namespace

void soft_argmax(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    launch(context, write_moments<T>, ceil_div(count_maps(problem.maps), kMaps), 1, kMapThreads,
           kMapThreads * sizeof(Moments<Acc<T>>), Params{problem, Divisor(problem.maps.size[3])});
  });
}

void soft_argmax_backward(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    launch(context, write_gradient<T>, ceil_div(count_maps(problem.maps), kMaps), 1, kMapThreads, 0,
           Params{problem, Divisor(problem.maps.size[3])});
  });
}

}  // namespace pyops::heatmaps
