// A block for each batch.
#include "common/cuda/kernel.cuh"
#include "loss_from_sums/math.h"

namespace pyops::loss_from_sums {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 256;

__device__ __forceinline__ Totals add_over_block(const Totals& own) {
  Totals* const by_warp = shared_memory<Totals>();
  const Totals of_warp{warp_sum(own.dice), warp_sum(own.dice_weights), warp_sum(own.loss),
                       warp_sum(own.loss_weights)};
  __syncthreads();  // Other warps may still be reading the last batch's.
  if (lane_index() == 0) by_warp[warp_index()] = of_warp;
  __syncthreads();
  Totals totals{};
  for (int warp = 0; warp < int(blockDim.x) / kWarp; ++warp) {
    totals.dice += by_warp[warp].dice, totals.dice_weights += by_warp[warp].dice_weights;
    totals.loss += by_warp[warp].loss, totals.loss_weights += by_warp[warp].loss_weights;
  }
  return totals;
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    compute_batches(const __grid_constant__ Problem problem) {
  for (int64_t batch = blockIdx.x; batch < problem.batches; batch += gridDim.x) {
    compute_batch<A>(problem, batch, threadIdx.x, blockDim.x,
                     [](const Totals& own) { return add_over_block(own); });
  }
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const int64_t terms = (problem.per_image ? problem.images : 1) * problem.classes;
  const int threads = int(std::clamp<int64_t>(ceil_div(terms, kWarp) * kWarp, kWarp, kMaxThreads));
  launch(context,
         problem.dtype == DType::Float64 ? compute_batches<double> : compute_batches<float>,
         problem.batches, 1, threads, kMaxThreads / kWarp * sizeof(Totals), problem);
}

}  // namespace pyops::loss_from_sums
