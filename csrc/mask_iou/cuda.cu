#include "common/cuda/mask_bits.cuh"
#include "mask_iou/kernels.h"

namespace pyops::mask_iou {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
// A lane reads this many words of each mask at once.
constexpr int kWords = Vector<unsigned>::kSize;
static_assert(MaskBits::kGroupRows % kWords == 0);

struct Params {
  Problem problem;
  MaskBits a, b;
};

// Each warp counts the intersection of one pair of masks.
__global__ void __launch_bounds__(kThreads, 2) count_pairs(const __grid_constant__ Params params) {
  const int64_t columns = params.problem.b.size[0], b = int64_t(blockIdx.x) * kWarps + warp_index();
  for (int64_t a = blockIdx.y; a < params.problem.a.size[0] && b < columns; a += gridDim.y) {
    const Range overlap = params.a.used(a).intersect(params.b.used(b));
    const unsigned *words_a = params.a.of(a), *words_b = params.b.of(b);
    int intersection = 0;
#pragma unroll 2
    for (int i = overlap.begin + lane_index() * kWords; i < overlap.end; i += kWarp * kWords) {
      const auto vector_a = load_vector<kWords>(words_a + i),
                 vector_b = load_vector<kWords>(words_b + i);
      unrolled<kWords>(kWords,
                       [&](int k) { intersection += __popc(vector_a.item[k] & vector_b.item[k]); });
    }
    intersection = warp_sum(intersection);
    if (lane_index() != 0) continue;
    params.problem.result[a * columns + b] =
        ratio(intersection, params.a.area(a), params.b.area(b));
  }
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const Params params{problem, pack_masks(problem.a, context), pack_masks(problem.b, context)};
  launch(context, count_pairs, ceil_div(problem.b.size[0], kWarps), problem.a.size[0], kThreads, 0,
         params);
}

}  // namespace pyops::mask_iou
