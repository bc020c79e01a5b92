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

// A warp takes a pair.
__global__ void __launch_bounds__(kThreads, 2) count_pairs(const __grid_constant__ Params params) {
  const int64_t columns = params.problem.b.size[0], b = int64_t(blockIdx.x) * kWarps + warp_index();
  for (int64_t a = blockIdx.y; a < params.problem.a.size[0] && b < columns; a += gridDim.y) {
    const Range common = params.a.used(a).intersect(params.b.used(b));
    const unsigned *first = params.a.of(a), *second = params.b.of(b);
    int both = 0;
#pragma unroll 2
    for (int i = common.begin + lane_index() * kWords; i < common.end; i += kWarp * kWords) {
      const auto of_a = load_vector<kWords>(first + i), of_b = load_vector<kWords>(second + i);
      unrolled<kWords>(kWords, [&](int k) { both += __popc(of_a.item[k] & of_b.item[k]); });
    }
    both = warp_sum(both);
    if (lane_index() != 0) continue;
    params.problem.result[a * columns + b] = ratio(both, params.a.area(a), params.b.area(b));
  }
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const Params params{problem, pack_masks(problem.a, context), pack_masks(problem.b, context)};
  launch(context, count_pairs, ceil_div(problem.b.size[0], kWarps), problem.a.size[0], kThreads, 0,
         params);
}

}  // namespace pyops::mask_iou
