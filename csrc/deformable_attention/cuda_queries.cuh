// The parts common to the kernels in which a group takes one head of one query. A block has
// consecutive queries of the same head. In an encoder their taps overlap, and so they hit in L1.
#pragma once

#include "deformable_attention/cuda_points.cuh"

namespace pyops::deformable_attention {

struct QueryParams {
  Problem problem;  // With vector rows in the tensors that the kernel reads.
  LevelTable levels;
  HeadBatch heads;
};

template <class T>
void launch_queries(Context& context, void (*kernel)(QueryParams), const Problem& problem,
                    const LevelTable& levels) {
  for_each_batch(problem, head_batch_size(problem), [&](const HeadBatch& heads) {
    launch_groups<SharedTerms<Acc<T>>>(context, kernel, problem.queries(),
                                       QueryParams{problem, levels, heads});
  });
}

// A group's query.
struct Query {
  Head head;
  int index;
  bool exists;  // A group past the last query only keeps step with its warp.
  int64_t row;  // Counts through [N, queries, heads].

  __device__ __forceinline__ explicit Query(const QueryParams& params)
      : head(params.heads.head_of_block()),
        index(group_index()),
        exists(index < int(params.problem.queries())),
        row((head.image * params.problem.queries() + index) * params.problem.heads() + head.head) {}
};

// A lane's point, among the query's points from `first` on.
template <class T>
struct LanePoint {
  bool exists;    // If not, it does not reach the map.
  int64_t index;  // Counts through `problem.weights`.
  Acc<T> weight;
  Level level;
  Place<Acc<T>> place;

  __device__ __forceinline__ LanePoint(const QueryParams& params, const Query& query, int first) {
    const int number = first + member_index(), points = params.problem.points();
    exists = query.exists && number < points;
    index = query.row * points + number;
    const Point<Acc<T>> point = read_point<T>(params.problem, exists ? index : 0);
    weight = point.weight;
    level = params.levels[params.levels.level_of_point(number)];
    place = find_place(point, level);
    place.reaches_map &= exists;
  }
};

}  // namespace pyops::deformable_attention
