#include "common/cuda/kernel.cuh"
#include "mask_iou/kernels.h"

namespace pyops::mask_iou {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kRowsPerWarp = 4, kWordsInFlight = 8;

// Of one packed mask. It starts as zeros, so the first row is counted from the bottom.
struct Summary {
  int area;
  int from_bottom, end;  // The rows with a set pixel.
};

struct Params {
  Problem problem;
  int row_words;
  unsigned* words;  // [mask][row][word]
  Summary* summaries;
};

__global__ void __launch_bounds__(kThreads, 2) pack_rows(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int height = int(problem.a.size[1]), width = int(problem.a.size[2]);
  const int top = (blockIdx.x * kWarps + warp_index()) * kRowsPerWarp;
  for (int64_t mask = blockIdx.y; mask < problem.masks(); mask += gridDim.y) {
    const int64_t step = problem.holder(mask).stride[2];
    for (int y = top; y < std::min(top + kRowsPerWarp, height); ++y) {
      const uint8_t* row = problem.row(mask, y);
      unsigned* const words = params.words + (mask * height + y) * params.row_words;
      int area = 0;
      for (int first = 0; first < params.row_words; first += kWordsInFlight) {
        uint8_t pixels[kWordsInFlight];
        unrolled<kWordsInFlight>(kWordsInFlight, [&](int i) {
          const int x = (first + i) * kWarp + lane_index();
          pixels[i] = x < width ? row[x * step] : 0;
        });
        unrolled<kWordsInFlight>(params.row_words - first, [&](int i) {
          const unsigned word = __ballot_sync(kAllLanes, pixels[i]);
          area += __popc(word);
          if (lane_index() == 0) words[first + i] = word;
        });
      }
      if (lane_index() != 0 || area == 0) continue;
      Summary& summary = params.summaries[mask];
      atomicAdd(&summary.area, area);
      atomicMax(&summary.from_bottom, height - y);
      atomicMax(&summary.end, y + 1);
    }
  }
}

// A warp takes a pair.
__global__ void __launch_bounds__(kThreads, 2) count_pairs(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t rows = problem.a.size[0], columns = problem.b.size[0], height = problem.a.size[1];
  for (int64_t pair = int64_t(blockIdx.x) * kWarps + warp_index(); pair < rows * columns;
       pair += int64_t(gridDim.x) * kWarps) {
    const int64_t a = pair / columns, b = rows + pair % columns;
    const Summary one = params.summaries[a], other = params.summaries[b];
    const unsigned* first = params.words + a * height * params.row_words;
    const unsigned* second = params.words + b * height * params.row_words;
    const int begin =
        (int(height) - std::min(one.from_bottom, other.from_bottom)) * params.row_words;
    const int end = std::min(one.end, other.end) * params.row_words;
    int both = 0;
#pragma unroll 4
    for (int i = begin + lane_index(); i < end; i += kWarp) both += __popc(first[i] & second[i]);
    both = warp_sum(both);
    if (lane_index() == 0) problem.result[pair] = ratio(both, one.area, other.area);
  }
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const int row_words = int(ceil_div(problem.a.size[2], kWarp));
  const Params params{problem, row_words,
                      context.scratch<unsigned>(problem.masks() * problem.a.size[1] * row_words),
                      context.scratch<Summary>(problem.masks())};
  fill_bytes(context, params.summaries, 0, problem.masks() * sizeof(Summary));
  launch(context, pack_rows, ceil_div(problem.a.size[1], kWarps * kRowsPerWarp), problem.masks(),
         kThreads, 0, params);
  launch(context, count_pairs, ceil_div(problem.a.size[0] * problem.b.size[0], kWarps), 1, kThreads,
         0, params);
}

}  // namespace pyops::mask_iou
