// Deformable attention on CUDA. A group of lanes sums the taps of one query and head in registers.
#include "deformable_attention/cuda_queries.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

template <class T>
__device__ __forceinline__ Terms<Acc<T>> find_terms(const QueryParams& params, const Query& query,
                                                    int index) {
  const Problem& problem = params.problem;
  if (!query.exists || index >= problem.points()) return {{kNoRow, kNoRow, kNoRow, kNoRow}, {}};
  const auto point = read_point<T>(problem, query.row * problem.points() + index);
  const Level level = params.levels[params.levels.level_of_point(index)];
  const auto place = find_place(point, level);
  const auto weights = place.fractions.tap_weights(point.weight);
  Terms<Acc<T>> terms{
      find_cells(place, level),
      {weights.top_left, weights.top_right, weights.bottom_left, weights.bottom_right}};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    // The weight may not be finite.
    if (terms.rows.item[tap] == kNoRow) terms.weights.item[tap] = 0;
  }
  return terms;
}

template <class T, int V>
__global__ void __launch_bounds__(kGroupThreads, 3)
    attend(const __grid_constant__ QueryParams params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const Groups groups = params.groups;
  const int channels = problem.channels();

  for_each_head(problem, [&](const Head& head) {
    const Query query = find_query(params, head);
    for (int slab = 0; slab < channels; slab += groups.size() * V) {
      // Lanes past the last channel read the slab's first, and write nothing.
      const int channel = slab + groups.member() * V;
      const Rows<T, V> values(
          problem.value.at<T>(head.image, 0, head.head) + (channel < channels ? channel : slab),
          problem.value.stride[1]);
      Vector<A, V> sums;
#pragma unroll
      for (A& sum : sums.item) sum = params.levels.refused() ? kNaN<A> : 0;
      add_terms(groups, values, problem.points(), sums,
                [&](int index) { return find_terms<T>(params, query, index); });
      if (query.exists && channel < channels) {
        store_row(problem.output.at<T>() + query.row * channels + channel, sums);
      }
    }
  });
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  const LevelTable levels(problem, context);
  dispatch_lanes({problem.value, problem.output}, [&]<class T, int V>() {
    launch_queries<T, V>(attend<T, V>, problem, levels, context);
  });
}

}  // namespace pyops::deformable_attention
