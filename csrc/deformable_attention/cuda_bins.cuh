// Each head's points, sorted into bins by where they lie, so that a cell can find the points that
// touch it. A bin is the square between the centres of four cells, and its points have those cells
// as their taps. Within a bin, points keep the order that they have in the arguments.
#pragma once

#include "deformable_attention/cuda_heads.cuh"
#include "deformable_attention/cuda_levels.cuh"

namespace pyops::deformable_attention {

// A level has bins all round its edge as well.
PYOPS_INLINE int count_bins(const Level& level) { return (level.height + 1) * (level.width + 1); }

// The bin whose top left tap is there. Both are from -1 on.
PYOPS_INLINE int bin_at(const Level& level, int top, int left) {
  return (top + 1) * (level.width + 1) + left + 1;
}

// Where a level's bins start among a head's. The host may not know the shapes, but no level with
// cells has more than 2 * cells + 2 bins.
PYOPS_INLINE unsigned first_bin(int cells_before, int levels_before) {
  return 2 * unsigned(cells_before + levels_before);
}

template <class A>
struct alignas(16) BinnedPoint {
  Fractions<A> fractions;
  A weight;
  int query;
};

// Aligned, so that it moves in one access.
struct alignas(8) BinRange : Range {};

// Work that follows the number of points is handed out in windows of a head's sorted list.
constexpr int kWindow = 32;
constexpr unsigned kNoBin = 0xffffffff;

// An array in scratch memory for each head of a batch.
template <class T>
struct PerHead {
  T* data;
  int64_t size;

  __device__ __forceinline__ T* of_block() const { return data + blockIdx.y * size; }
};

template <class A>
struct Bins {
  PerHead<BinnedPoint<A>> points;  // Those that miss the map are in no bin, and are not written.
  PerHead<BinRange> ranges;        // Each bin's positions in `points`.
  PerHead<unsigned> window_bins;   // The bin of each window's first point, or kNoBin.

  Bins(const Problem& problem, int batch_size, Context& context) {
    points.size = problem.queries() * problem.points();
    ranges.size = first_bin(problem.cells(), problem.level_count);
    window_bins.size = count_windows(problem);
    points.data = context.scratch<BinnedPoint<A>>(batch_size * points.size);
    ranges.data = context.scratch<BinRange>(batch_size * ranges.size);
    window_bins.data = context.scratch<unsigned>(batch_size * window_bins.size);
  }

  static int64_t count_windows(const Problem& problem) {
    return ceil_div(problem.queries() * problem.points(), kWindow);
  }
};

// The working memory that `sort_into_bins` needs for each head.
int64_t sorting_bytes(const Problem& problem);

template <class A>
void sort_into_bins(const Problem& problem, const LevelTable& levels, const HeadBatch& heads,
                    const Bins<A>& bins, void* working_memory, Context& context);

}  // namespace pyops::deformable_attention
