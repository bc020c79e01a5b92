// The IoU of rotated boxes on CUDA. A block takes a tile of the result, and a thread one column.
//
// Few pairs are near each other, but most warps have one in most rows. So a thread first notes the
// rows that are near its box, and then visits only those, while the other lanes visit their own.
#include "common/cuda/kernel.cuh"
#include "rotated_iou/math.h"

namespace pyops::rotated_iou {
namespace {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kMaxTileRows = 32;  // A bit for each fills a word.
// Tiles are made lower until there are this many, so that a small result occupies every SM too.
constexpr int kEnoughTiles = 512;

template <class A>
struct Params {
  Problem problem;
  Metric<A> metric;
  int tile_rows;
};

template <class A>
__global__ void __launch_bounds__(kThreads, 4)
    write_ious(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.problem;
  const int rows = int(problem.a.size[0]), columns = int(problem.b.size[0]);
  const int column = blockIdx.x * kThreads + threadIdx.x;
  const RotatedBox<A> b = params.metric.read(problem.b, std::min(column, columns - 1));
  RotatedBox<A>* const a = shared_memory<RotatedBox<A>>();

  for (int top = blockIdx.y * params.tile_rows; top < rows; top += gridDim.y * params.tile_rows) {
    const int count = std::min(rows - top, params.tile_rows);
    __syncthreads();  // The last tile's boxes are no longer read.
    if (int(threadIdx.x) < count) a[threadIdx.x] = params.metric.read(problem.a, top + threadIdx.x);
    __syncthreads();
    if (column >= columns) continue;

    A* const results = problem.result.at<A>(top, column);
    unsigned near_rows = 0;
#pragma unroll 8
    for (int row = 0; row < count; ++row) {
      near_rows |= unsigned(are_near(a[row], b)) << row;
      results[int64_t(row) * columns] = iou_when_apart(a[row], b);
    }
    for (; near_rows; near_rows &= near_rows - 1) {
      const int row = __ffs(near_rows) - 1;
      results[int64_t(row) * columns] = params.metric.iou_when_near(a[row], b);
    }
  }
}

template <class A>
void compute_as(const Problem& problem, Context& context) {
  const int64_t rows = problem.a.size[0], tiles_across = ceil_div(problem.b.size[0], kThreads);
  const int tile_rows =
      int(std::clamp<int64_t>(rows * tiles_across / kEnoughTiles, 1, kMaxTileRows));
  launch(context, write_ious<A>, tiles_across, ceil_div(rows, tile_rows), kThreads,
         tile_rows * sizeof(RotatedBox<A>),
         Params<A>{problem, Metric<A>(problem.overlap, 0), tile_rows});
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  if (problem.result.dtype == DType::Float64) return compute_as<double>(problem, context);
  compute_as<float>(problem, context);
}

}  // namespace pyops::rotated_iou
