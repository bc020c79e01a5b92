// The gradients of deformable attention's locations and weights on CUDA. As in forward, a group
// takes one query and head, and a lane one of eight points. All three gradients of a point follow
// from the dot products of its four taps with the result's gradient, which the group finds
// together.
#include "deformable_attention/cuda_queries.cuh"
#include "deformable_attention/cuda_value_gradient.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

// This lane's part of the dot products of one point.
template <class T>
__device__ __forceinline__ PerTap<Acc<T>> multiply(const Rows<T>& values, PerTap<int> cells,
                                                   const LoadedChannels<T>& grad) {
  using A = Acc<T>;
  PerTap<A> dots = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const LoadedChannels<T> row = values[cells.item[tap]];
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      dots.item[tap] = multiply_add(row[c], grad[c], dots.item[tap]);
    }
  }
  return dots;
}

// Sums two points' parts over the two lanes that are `distance` apart, with one shuffle for each
// tap. The lower lane gets the first point's sums, and the higher lane the second's.
template <class A>
__device__ __forceinline__ PerTap<A> sum_pair(const PerTap<A>& first, const PerTap<A>& second,
                                              int distance) {
  const bool is_higher = threadIdx.x & distance;
  PerTap<A> sums;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const A kept = is_higher ? second.item[tap] : first.item[tap];
    const A given = is_higher ? first.item[tap] : second.item[tap];
    sums.item[tap] = kept + __shfl_xor_sync(kAllLanes, given, distance);
  }
  return sums;
}

// Sums the parts of N points from `first` on over N lanes. A lane gets the sums of the point
// `first + lane % N`. This takes a third of the shuffles of summing each point by itself. Points
// from `count` on are skipped.
template <int N, class A, class F>
__device__ __forceinline__ PerTap<A> sum_parts(int first, int count, F parts_of) {
  if constexpr (N == 1) {
    return parts_of(first);
  } else {
    if (first >= count) return {};
    const PerTap<A> lower = sum_parts<N / 2, A>(first, count, parts_of);
    const PerTap<A> higher = sum_parts<N / 2, A>(first + N / 2, count, parts_of);
    return sum_pair(lower, higher, N / 2);
  }
}

// The dot products of this lane's point, whose taps are at `cells`. At most the group's first
// `count` lanes have a point.
template <class T>
__device__ __forceinline__ Taps<Acc<T>> find_dots(const Problem& problem, const Query& query,
                                                  PerTap<int> cells, int count) {
  using A = Acc<T>;
  PerTap<int>* const group_cells = group_memory<SharedTerms<A>>().rows;
  __syncwarp();  // Other lanes may still be reading the last cells.
  group_cells[member_index()] = cells;
  __syncwarp();

  PerTap<A> dots = {};
  for (int slab = 0; slab < problem.channels(); slab += kSlabChannels) {
    const int channel = slab + member_index() * kLaneChannels;
    const Rows<T> values(problem.value, query.head, channel);
    const Rows<T> grads(problem.output, query.head, channel);
    const LoadedChannels<T> grad = grads[query.exists ? query.index : kNoRow];
    const PerTap<A> sums = sum_parts<kGroupSize, A>(
        0, count, [&](int point) { return multiply(values, group_cells[point], grad); });
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) dots.item[tap] += sums.item[tap];
  }
  // Off the map, a gradient that is not finite has turned the zeros into NaN.
  const PerTap<int> own_cells = group_cells[member_index()];
  const auto dot = [&](int tap) { return own_cells.item[tap] == kNoRow ? A(0) : dots.item[tap]; };
  return {dot(0), dot(1), dot(2), dot(3)};
}

// Writes to the gradient of `argument`, if it is wanted.
template <class T>
__device__ __forceinline__ void write_element(void* grad, const View& argument, int64_t index,
                                              Acc<T> value) {
  if (!grad) return;
  if (sizeof(T) == 2 && argument.dtype != DType::Float32) {
    static_cast<T*>(grad)[index] = T(value);
  } else {
    static_cast<Acc<T>*>(grad)[index] = value;
  }
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm<T>(3))
    differentiate_points(const __grid_constant__ QueryParams params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const Query query(params);

  for (int first = 0; first < problem.points(); first += kGroupSize) {
    const LanePoint<T> point(params, query, first);
    const Taps<A> dots = find_dots<T>(problem, query, find_cells(point.place, point.level),
                                      problem.points() - first);
    PointGradient<A> gradient = point_gradient(dots, point.place.fractions, point.weight,
                                               A(point.level.height), A(point.level.width));
    if (!point.place.reaches_map) gradient = {};
    if (point.exists) {
      write_element<T>(problem.locations_grad, problem.locations, 2 * point.index, gradient.x);
      write_element<T>(problem.locations_grad, problem.locations, 2 * point.index + 1, gradient.y);
      write_element<T>(problem.weights_grad, problem.weights, point.index, gradient.weight);
    }
  }
}

}  // namespace

void backward(const Problem& given, Context& context) {
  const LevelTable levels(given, context);
  Problem problem = given;
  problem.output = with_vector_rows(given.output, context);
  if (problem.locations_grad || problem.weights_grad) {
    problem.value = with_vector_rows(given.value, context);
    dispatch_float(problem.value.dtype, [&]<class T>() {
      launch_queries<T>(context, differentiate_points<T>, problem, levels);
    });
  }
  if (problem.value_grad) write_value_gradient(problem, levels, context);
}

}  // namespace pyops::deformable_attention
