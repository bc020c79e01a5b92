// Resized masks as bits. A block takes one tile of a few masks, and resizes only those whose cells
// reach the threshold there.
#pragma once

#include "common/cuda/mask_bits.cuh"
#include "resize_masks/cuda_tile.cuh"

namespace pyops::resize_masks {
namespace {

constexpr int kLanesPerWord = MaskBits::kWordBits / kPixelsPerLane;

template <class A>
struct BitsParams {
  Tiling<A> tiling;
  MaskBits bits;
  int masks_per_block;
};

template <class A, int K>
struct BitsShared {
  TileMemory<A, K> tile;
  unsigned votes[kWarps];
};

// Writes the words of the staged mask, number n, for `pixels` of `tile`.
template <class A, int K>
__device__ __forceinline__ void write_words(const BitsParams<A>& params,
                                            const TileResizer<A, K>& resizer, int n,
                                            const Window& tile, const Window& pixels) {
  const MaskBits& bits = params.bits;
  const int x = tile.columns.begin + lane_index() * kPixelsPerLane;
  unsigned column_bits[kPixelsPerLane];
  unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
    column_bits[i] = pixels.columns.contains(x + i) ? 1u << (x + i) % MaskBits::kWordBits : 0;
  });
#pragma unroll 2
  for (int y = pixels.rows.begin + warp_index(); y < pixels.rows.end; y += kWarps) {
    const auto logits = resizer.logits(y - tile.rows.begin);
    unsigned word = 0;
    unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
      if (logits.item[i] > params.tiling.threshold) word |= column_bits[i];
    });
#pragma unroll
    for (int distance = 1; distance < kLanesPerWord; distance *= 2) {
      word |= __shfl_xor_sync(kAllLanes, word, distance);
    }
    if (word && lane_index() % kLanesPerWord == 0) {
      bits.of(n)[bits.index(y, x / MaskBits::kWordBits)] = word;
    }
  }
  if (threadIdx.x != 0) return;
  constexpr int kRows = MaskBits::kGroupRows;
  const int begin = bits.index(pixels.rows.begin / kRows * kRows, 0);
  atomicMax(&bits.summaries[n].from_end, bits.size - begin);
  atomicMax(&bits.summaries[n].end, bits.index(ceil_div(pixels.rows.end, kRows) * kRows, 0));
}

template <class A, int K>
__global__ void __launch_bounds__(kThreads, sizeof(A) == 8 ? 4 : 6)
    resize_to_bits(const __grid_constant__ BitsParams<A> params) {
  const Tiling<A>& tiling = params.tiling;
  BitsShared<A, K>& shared = *shared_memory<BitsShared<A, K>>();
  const Window tile = tiling.tile(blockIdx.x);
  const TileResizer<A, K> resizer(tiling, shared.tile, tile.columns.begin, tile);
  const int count = int(tiling.problem.count()), step = params.masks_per_block;
  for (int first = blockIdx.y * step; first < count; first += gridDim.y * step) {
    const Range masks{first, std::min(first + step, count)};
    const unsigned present = find_present(resizer, masks, tiling.threshold, shared.votes);
    for (unsigned waiting = present; waiting; waiting &= waiting - 1) {
      const int n = first + __ffs(waiting) - 1;
      const Window pixels = tile.intersect(tiling.window(n));
      if (pixels.empty()) continue;
      resizer.stage(n);
      write_words(params, resizer, n, tile, pixels);
      __syncthreads();
    }
    __syncthreads();  // Before the next masks' votes.
  }
}

// The areas in the result's summaries are not filled in.
MaskBits resize_as_bits(const Problem& problem, Context& context) {
  const int64_t count = problem.count();
  const int strips = ceil_div(problem.width, MaskBits::kWordBits);
  const int size = ceil_div(problem.height, MaskBits::kGroupRows) * MaskBits::kGroupRows * strips;
  // The words and the summaries lie together, so that one call zeros both.
  const int64_t bytes = count * (size * sizeof(unsigned) + sizeof(MaskBits::Summary));
  unsigned* const words = reinterpret_cast<unsigned*>(context.scratch<char>(bytes));
  const MaskBits bits{strips, size, words,
                      reinterpret_cast<MaskBits::Summary*>(words + count * size)};
  fill_bytes(context, words, 0, bytes);

  const int masks_per_block = choose_masks_per_block(problem);
  const int64_t blocks_per_tile = ceil_div(count, masks_per_block);
  dispatch_tile(problem, [&]<class A, int K>() {
    const Tiling<A> tiling(problem, blocks_per_tile);
    launch(context, resize_to_bits<A, K>, tiling.tiles(), blocks_per_tile, kThreads,
           sizeof(BitsShared<A, K>), BitsParams<A>{tiling, bits, masks_per_block});
  });
  return bits;
}

}  // namespace
}  // namespace pyops::resize_masks
