// Keypoint R-CNN's decoding on CUDA, in one launch: a block for each map, a thread for each row of
// its resized form.
#include "heatmaps/bicubic.h"
#include "heatmaps/cuda_planes.cuh"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

struct Params {
  Keypoints problem;
  Latch* latch;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    find_keypoints(const __grid_constant__ Params params) {
  using A = Acc<T>;
  const View& maps = params.problem.maps;
  const int height = int(maps.size[2]), width = int(maps.size[3]);
  Best<A, int>* const warp_bests = shared_memory<Best<A, int>>();
  for (int64_t index = blockIdx.x; index < count_maps(maps); index += gridDim.x) {
    const int64_t n = index / maps.size[1];
    const Roi<A> roi(params.problem.rois, n);
    const Plane<T> plane(maps, index);
    Best<A, int> best{-kInfinity<A>, 0};
    for (int y = threadIdx.x; y < roi.rows; y += kThreads) {
      const auto down = Cubic<A>::at(y, A(height) / A(roi.rows));
      const A step = A(width) / A(roi.columns);
      const Best<A> row = best_in_rows<A>(
          roi.columns, width, [&](int x) { return Cubic<A>::at(x, step); },
          [&](int j) {
            return Neighbours<A>::of(down.cell, height, [&](int r) { return A(plane(r, j)); })
                .mix(down);
          });
      best.offer(row.value, y * roi.columns + int(row.index));
    }
    best = warp_best(best);
    if (lane_index() == 0) warp_bests[warp_index()] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < kWarps; ++warp) best.merge(warp_bests[warp]);
      roi.write(params.problem, index, best);
      if (roi.is_too_large()) report(params.latch, roi.wrong(n));
    }
    __syncthreads();
  }
}

}  // namespace

void keypoints(const Keypoints& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    launch(context, find_keypoints<T>, count_maps(problem.maps), 1, kThreads,
           kWarps * sizeof(Best<Acc<T>, int>), Params{problem, context.latch});
  });
}

}  // namespace pyops::heatmaps
