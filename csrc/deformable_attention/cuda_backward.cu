// The gradients of deformable attention's locations and weights on CUDA. A group of lanes takes one
// query and head, as in forward, and finds each tap's dot product with the result's gradient.
#include "deformable_attention/cuda_queries.cuh"
#include "deformable_attention/cuda_value_gradient.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

// Points whose dot products are summed over a group together.
constexpr int kBatch = 4;
static_assert(kBatch <= kMinGroupSize);

template <class A>
using Dots = Vector<A, kTaps>;

// This lane's part of the dot products of one point.
template <class T, int V>
__device__ __forceinline__ Dots<Acc<T>> multiply(const Rows<T, V>& values, Vector<int, kTaps> cells,
                                                 const Vector<T, V>& grad) {
  using A = Acc<T>;
  Dots<A> dots = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const Vector<T, V> row = values[cells.item[tap]];
#pragma unroll
    for (int c = 0; c < V; ++c) {
      dots.item[tap] = multiply_add(A(row.item[c]), A(grad.item[c]), dots.item[tap]);
    }
  }
  return dots;
}

// Sums two points over the two lanes that are `distance` apart, with one shuffle for each tap. The
// lower lane gets the first point's sums, and the higher lane the second's.
template <class A>
__device__ __forceinline__ Dots<A> sum_pair(const Dots<A>& first, const Dots<A>& second,
                                            int distance) {
  const bool is_higher = threadIdx.x & distance;
  Dots<A> sums;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const A kept = is_higher ? second.item[tap] : first.item[tap];
    const A given = is_higher ? first.item[tap] : second.item[tap];
    sums.item[tap] = kept + __shfl_xor_sync(kAllLanes, given, distance);
  }
  return sums;
}

// Sums a batch of points over the group. A lane gets the sums of point `lane % kBatch`.
template <class A>
__device__ __forceinline__ Dots<A> sum_batch(Groups groups, const Dots<A> (&parts)[kBatch]) {
  Dots<A> sums = sum_pair(sum_pair(parts[0], parts[1], 1), sum_pair(parts[2], parts[3], 1), 2);
#pragma unroll 1
  for (int distance = kBatch; distance < groups.size(); distance *= 2) {
#pragma unroll
    for (A& sum : sums.item) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sums;
}

// The dot products of this lane's point, whose taps are at `cells`. The group's first `count` lanes
// have a point.
template <class T, int V>
__device__ __forceinline__ Taps<Acc<T>> find_dots(const QueryParams& params, const Head& head,
                                                  const Query& query, Vector<int, kTaps> cells,
                                                  int count) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const Groups groups = params.groups;
  const int channels = problem.channels();
  Vector<int, kTaps>* const group_cells = shared_memory<Exchange<A>>()->rows + groups.first_slot();
  __syncwarp();  // The last cells may still be in use.
  group_cells[groups.member()] = cells;
  __syncwarp();

  Dots<A> dots = {};
  for (int slab = 0; slab < channels; slab += groups.size() * V) {
    const int channel = slab + groups.member() * V;
    const Rows<T, V> values(problem.value.at<T>(head.image, 0, head.head) + channel,
                            problem.value.stride[1]);
    Vector<T, V> grad = {};
    if (channel < channels) {
      grad = load_vector<V>(problem.output.at<T>() + query.row * channels + channel);
    }
    for (int first = 0; first < count; first += kBatch) {
      Dots<A> parts[kBatch] = {};
      if (channel < channels) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) parts[i] = multiply(values, group_cells[first + i], grad);
      }
      const Dots<A> sums = sum_batch(groups, parts);
      if (Range{first, first + kBatch}.contains(groups.member())) add_row(dots, A(1), sums);
    }
  }
  // Off the map, a gradient that is not finite has made NaN of the zeros.
  const auto on_map = [&](int tap) { return cells.item[tap] == kNoRow ? A(0) : dots.item[tap]; };
  return {on_map(0), on_map(1), on_map(2), on_map(3)};
}

// Writes to the gradient of `argument`, if it is wanted.
template <class T>
__device__ __forceinline__ void write_element(void* grad, const View& argument, int64_t index,
                                              Acc<T> value) {
  if (!grad) return;
  if (is_narrow<T>(argument)) {
    static_cast<T*>(grad)[index] = T(value);
  } else {
    static_cast<Acc<T>*>(grad)[index] = value;
  }
}

template <class T, int V>
__global__ void __launch_bounds__(kGroupThreads, 2)
    differentiate_points(const __grid_constant__ QueryParams params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const Groups groups = params.groups;

  for_each_head(problem, [&](const Head& head) {
    const Query query = find_query(params, head);
    for (int first = 0; first < problem.points(); first += groups.size()) {
      const int count = std::min(problem.points() - first, groups.size());
      const bool has_point = query.exists && groups.member() < count;
      const int64_t index = query.row * problem.points() + first + groups.member();
      const Point<A> point = has_point ? read_point<T>(problem, index) : Point<A>{};
      const Level level = params.levels[params.levels.level_of_point(first + groups.member())];
      const Place<A> place = has_point ? find_place(point, level) : Place<A>{};

      const Taps<A> dots = find_dots<T, V>(params, head, query, find_cells(place, level), count);
      if (!has_point) continue;
      const PointGradient<A> gradient =
          place.reaches_map
              ? point_gradient(dots, place.fractions, point.weight, A(level.height), A(level.width))
              : PointGradient<A>{};
      write_element<T>(problem.locations_grad, problem.locations, 2 * index, gradient.x);
      write_element<T>(problem.locations_grad, problem.locations, 2 * index + 1, gradient.y);
      write_element<T>(problem.weights_grad, problem.weights, index, gradient.weight);
    }
  });
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  const LevelTable levels(problem, context);
  if (problem.locations_grad || problem.weights_grad) {
    dispatch_lanes({problem.value, problem.output}, [&]<class T, int V>() {
      launch_queries<T, V>(differentiate_points<T, V>, problem, levels, context);
    });
  }
  if (problem.value_grad) write_value_gradient(problem, levels, context);
}

}  // namespace pyops::deformable_attention
