// What the kernels share in which a group of lanes takes one head of one query. A block has
// neighbouring queries of the same head, whose taps overlap and so hit in L1.
#pragma once

#include "deformable_attention/cuda_groups.cuh"
#include "deformable_attention/cuda_points.cuh"

namespace pyops::deformable_attention {

struct QueryParams {
  Problem problem;
  LevelTable levels;
  Groups groups;
};

template <class T, int V>
void launch_queries(void (*kernel)(QueryParams), const Problem& problem, const LevelTable& levels,
                    Context& context) {
  const Groups groups(problem.channels(), V);
  cuda::launch(context, kernel, ceil_div(problem.queries(), groups.per_block()),
               problem.images() * problem.heads(), kGroupThreads, sizeof(Exchange<Acc<T>>),
               QueryParams{problem, levels, groups});
}

struct Query {
  int64_t row;  // Counts through [N, queries, heads].
  bool exists;  // A group past the last query only keeps step with its warp.
};

__device__ __forceinline__ Query find_query(const QueryParams& params, const Head& head) {
  const Problem& problem = params.problem;
  const int query = blockIdx.x * params.groups.per_block() + params.groups.index();
  const int64_t nearest = std::min<int64_t>(query, problem.queries() - 1);
  return {(head.image * problem.queries() + nearest) * problem.heads() + head.head,
          query == nearest};
}

// The cells of a point's taps, in the order of Taps, with kNoRow for those off the map.
template <class A>
__device__ __forceinline__ cuda::Vector<int, kTaps> find_cells(const Place<A>& place,
                                                               const Level& level) {
  const bool has_left = place.left >= 0, has_right = place.left + 1 < level.width;
  const bool has_top = place.reaches_map && place.top >= 0;
  const bool has_bottom = place.reaches_map && place.top + 1 < level.height;
  const int top = level.start + place.top * level.width + place.left, bottom = top + level.width;
  return {has_top && has_left ? top : kNoRow, has_top && has_right ? top + 1 : kNoRow,
          has_bottom && has_left ? bottom : kNoRow, has_bottom && has_right ? bottom + 1 : kNoRow};
}

}  // namespace pyops::deformable_attention
