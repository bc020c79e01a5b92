// Puts the levels into device memory. They go as a kernel's parameters, because a copy from the
// host's memory would wait for the stream, and could not be captured in a graph.
#include "deformable_attention/cuda_levels.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

constexpr int kLevelsPerLaunch = 128;  // Parameters are limited to 4 KB.

struct Params {
  Level piece[kLevelsPerLaunch];
  Range indices;
  Level* table;
  // The launch that completes the table measures `shapes`, if there are any.
  View shapes, starts;
  int cells;
  bool* refused;
  Latch* latch;
};

__global__ void __launch_bounds__(kLevelsPerLaunch)
    store_levels(const __grid_constant__ Params params) {
  Level* const table = params.table;
  const int thread = threadIdx.x;
  if (thread < params.indices.size()) table[params.indices.begin + thread] = params.piece[thread];
  __syncthreads();
  if (thread > 0 || !params.shapes.data || params.indices.end < params.shapes.size[0]) return;

  const auto set_shape = [&](int index, int height, int width, int start) {
    table[index].height = height;
    table[index].width = width;
    table[index].start = start;
  };
  const bool fits = measure_levels(params.shapes, params.starts, params.cells, set_shape,
                                   [&](const WrongValue& wrong) {
                                     if (params.latch) report(params.latch, wrong);
                                   });
  *params.refused = !fits;
  if (fits) return;
  for (int index = 0; index < params.indices.end; ++index) set_shape(index, 0, 0, 0);
}

}  // namespace

LevelTable::LevelTable(const Problem& problem, Context& context) : size_(problem.level_count) {
  if (!problem.shapes.data && size_ <= kFew) {
    std::copy_n(problem.levels, size_, few_);
    return;
  }
  Params params{};
  stored_ = params.table = context.scratch<Level>(size_);
  if (problem.shapes.data) refused_ = params.refused = context.scratch<bool>(1);
  params.shapes = problem.shapes;
  params.starts = problem.starts;
  params.cells = problem.cells();
  params.latch = context.latch;
  for (int first = 0; first < size_; first += kLevelsPerLaunch) {
    params.indices = {first, std::min(first + kLevelsPerLaunch, size_)};
    std::copy_n(problem.levels + first, params.indices.size(), params.piece);
    launch(context, store_levels, 1, 1, kLevelsPerLaunch, 0, params);
  }
}

}  // namespace pyops::deformable_attention
