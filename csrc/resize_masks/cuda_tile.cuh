// Resizing a tile of a mask on CUDA. A block first resizes the tile's mask rows across, into shared
// memory, a thread to a column. Then a warp mixes those into a row of pixels, four to a lane.
#pragma once

#include "common/cuda/kernel.cuh"
#include "resize_masks/math.h"

namespace pyops::resize_masks {

using namespace cuda;

constexpr int kPixelsPerLane = 4;
constexpr int kTileColumns = kPixelsPerLane * kWarp;
constexpr int kThreads = kTileColumns, kWarps = kThreads / kWarp;
constexpr int kMinTileRows = 8, kMaxTileRows = 64;
constexpr int kStagedRows = 32;
constexpr int kLoadsInFlight = 16;  // For each thread.
// Tiles are made shorter until there are this many blocks, so that every SM has several.
constexpr int kEnoughBlocks = 1024;
// A single resize has weight only on the first two taps.
constexpr int kSingleTaps = 2;

// Calls f.operator()<A, K>() with the type of sums, and the number of taps that can have weight.
template <class F>
void dispatch_tile(const Problem& problem, F f) {
  const auto is_single = [](int64_t cells, Crop crop, int pixels) {
    return crop.padded == cells || crop.kept == pixels;
  };
  const bool are_single = is_single(problem.masks.size[2], problem.down, problem.height) &&
                          is_single(problem.masks.size[3], problem.across, problem.width);
  dispatch_sum_type(problem, [&]<class A>() {
    if (are_single) return f.template operator()<A, kSingleTaps>();
    f.template operator()<A, kTaps>();
  });
}

// How the images are cut into tiles.
template <class A>
struct Tiling {
  Problem problem;
  Axes<A> axes;
  A threshold;
  int tiles_across, tile_rows;
  Divisor by_tiles_across, by_channels;

  // There will be `blocks_per_tile` blocks for each tile of an image.
  Tiling(const Problem& resize, int64_t blocks_per_tile, int max_rows = kMaxTileRows)
      : problem(resize),
        axes(resize),
        threshold(A(resize.threshold)),
        tiles_across(ceil_div(resize.width, kTileColumns)),
        tile_rows(choose_tile_rows(blocks_per_tile, max_rows)),
        by_tiles_across(tiles_across),
        by_channels(resize.masks.size[1]) {}

  int tiles() const { return ceil_div(problem.height, tile_rows) * tiles_across; }

  __device__ __forceinline__ Window tile(int index) const {
    const auto [row, column] = by_tiles_across(index);
    const int top = row * tile_rows, left = column * kTileColumns;
    return {{top, std::min(top + tile_rows, problem.height)},
            {left, std::min(left + kTileColumns, problem.width)}};
  }

  __device__ __forceinline__ Window window(int n) const {
    const auto [image, channel] = by_channels(n);
    return window_of(problem, image, channel);
  }

  template <class T>
  __device__ __forceinline__ const char* mask(int n) const {
    const auto [image, channel] = by_channels(n);
    return reinterpret_cast<const char*>(problem.masks.template at<T>(image, channel));
  }

 private:
  // Only a tile of at most kMinTileRows may read more than kStagedRows rows of its mask.
  int choose_tile_rows(int64_t blocks_per_tile, int max_rows) const {
    const int height = problem.height;
    const double first_scale = double(problem.masks.size[2]) / problem.down.padded;
    const double scale = first_scale * problem.down.kept / height;
    // Beyond a tile's first and last rows, each resize reaches up to one more row of its input.
    const double reach = 2 + (problem.down.kept == height ? 0 : 2 * first_scale);
    const double rows_that_fit = (kStagedRows - reach) / scale;
    const double rows_to_fill_gpu = double(blocks_per_tile) * tiles_across * height / kEnoughBlocks;
    const int limit =
        clamp_to_int(std::min(rows_that_fit, rows_to_fill_gpu), kMinTileRows, max_rows);
    const int rows = ceil_div(height, ceil_div(height, limit));
    // Rounding can defeat the estimate on a very tall mask.
    for (int top = 0; rows > kMinTileRows && top < height; top += rows) {
      const Range first = axes.down.taps(top).cells();
      const Range last = axes.down.taps(std::min(top + rows, height) - 1).cells();
      if (first.hull(last).size() > kStagedRows) return kMinTileRows;
    }
    return rows;
  }
};

// The first K taps of a pixel, aligned so that shared memory gives them in 16-byte loads.
template <class A, int K>
struct alignas(16) FirstTaps {
  int cell[K];
  A weight[K];

  static __device__ __forceinline__ FirstTaps of(const Taps<A>& taps) {
    FirstTaps first;
    unrolled<K>(K, [&](int k) { first.cell[k] = taps.cell[k], first.weight[k] = taps.weight[k]; });
    return first;
  }

  __device__ __forceinline__ int last_cell() const {
    int last = 0;
    unrolled<K>(K, [&](int k) { last = std::max(last, cell[k]); });
    return last;
  }
};

// One column of pixels, for every row of a mask. Its addresses are in bytes, so that each load
// costs one 64-bit addition.
template <class T, int K>
class Column {
  using A = Acc<T>;

 public:
  __device__ __forceinline__ Column(const Tiling<A>& tiling, int n, FirstTaps<A, K> across)
      : across_(across), row_bytes_(tiling.problem.masks.stride[2] * sizeof(T)) {
    const char* const mask = tiling.template mask<T>(n);
    const size_t cell_bytes = tiling.problem.masks.stride[3] * sizeof(T);
    unrolled<K>(K, [&](int k) { cells_[k] = mask + unsigned(across.cell[k]) * cell_bytes; });
  }

  // Mask row `row`, resized across.
  __device__ __forceinline__ A operator[](unsigned row) const {
    A values[K];
    unrolled<K>(K, [&](int k) {
      values[k] = A(*reinterpret_cast<const T*>(cells_[k] + row * row_bytes_));
    });
    return weighted_sum<K>(across_.weight, [&](int k) { return values[k]; });
  }

 private:
  FirstTaps<A, K> across_;
  size_t row_bytes_;
  const char* cells_[K];
};

// The part of a block's shared memory that a TileResizer uses.
template <class A, int K>
struct TileMemory {
  A staged[kStagedRows * kTileColumns];
  FirstTaps<A, K> down[kMaxTileRows];
  Range cell_columns;
};

// Resizes some pixels of a tile, for one mask after another.
template <class A, int K>
class TileResizer {
 public:
  using Logits = Vector<A, kPixelsPerLane>;

  // The whole block calls this. `pixels` is not empty, and is in the tile that starts at `left`.
  __device__ __forceinline__ TileResizer(const Tiling<A>& tiling, TileMemory<A, K>& memory,
                                         int left, const Window& pixels)
      : tiling_(tiling), memory_(memory), pixels_(pixels) {
    const int thread = threadIdx.x, rows = pixels.rows.size(), x = left + thread;
    if (thread < rows) {
      memory.down[thread] = FirstTaps<A, K>::of(tiling.axes.down.taps(pixels.rows.begin + thread));
    }
    across_ = FirstTaps<A, K>::of(tiling.axes.across.taps(std::min(x, pixels.columns.end - 1)));
    has_column_ = pixels.columns.contains(x);
    if (x == pixels.columns.begin) memory.cell_columns.begin = across_.cell[0];
    if (x == pixels.columns.end - 1) memory.cell_columns.end = across_.last_cell() + 1;
    __syncthreads();

    cell_rows_ = {memory.down[0].cell[0], memory.down[rows - 1].last_cell() + 1};
    mixes_ = memory.down;
    int first_staged = cell_rows_.begin;
    if (shrinks()) {
      mixes_ += kMinTileRows, first_staged = 0;
      if (thread < rows) memory.down[kMinTileRows + thread] = {{thread}, {1}};
    }
    lane_origin_ = lane_index() * kPixelsPerLane - first_staged * kTileColumns;
  }

  // Makes the logits of the tile's other columns NaN, which is above no threshold.
  __device__ __forceinline__ void blank_other_columns() const {
    if (has_column_) return;
    unrolled<kStagedRows>(kStagedRows, [&](int row) { staged(row) = kNaN<A>; });
  }

  // Of mask n's logits at the pixels. One whole warp calls this, and each run of kLanes lanes gives
  // one n. A lane has kRows by kColumns loads in flight.
  template <int kLanes, int kRows, int kColumns>
  __device__ __forceinline__ Bounds<A> bounds(int n) const {
    const Window cells{cell_rows_, memory_.cell_columns};
    if (!are_bounds_cheap(cells, pixels_)) return Bounds<A>::unknown();
    const View& masks = tiling_.problem.masks;
    A low = kInfinity<A>, high = -kInfinity<A>, zero_if_finite = 0;
    dispatch_mask_type<A>(masks.dtype, [&](auto zero) {
      using T = decltype(zero);
      const char* const mask = tiling_.template mask<T>(n);
      const size_t row_bytes = masks.stride[2] * sizeof(T),
                   cell_bytes = masks.stride[3] * sizeof(T);
#pragma unroll 1
      for (int left = cells.columns.begin + lane_index() % kLanes; left < cells.columns.end;
           left += kColumns * kLanes) {
        const char* columns[kColumns];
        unrolled<kColumns>(kColumns, [&](int j) {
          const unsigned x = std::min(left + j * kLanes, cells.columns.end - 1);
          columns[j] = mask + x * cell_bytes;
        });
#pragma unroll 1
        for (int top = cells.rows.begin; top < cells.rows.end; top += kRows) {
          unrolled<kRows>(kRows, [&](int i) {
            const size_t offset = unsigned(std::min(top + i, cells.rows.end - 1)) * row_bytes;
            unrolled<kColumns>(kColumns, [&](int j) {
              const A cell = A(*reinterpret_cast<const T*>(columns[j] + offset));
              low = std::fmin(low, cell), high = std::fmax(high, cell);
              zero_if_finite = multiply_add(cell, A(0), zero_if_finite);
            });
          });
        }
      }
    });
    if (zero_if_finite != 0) low = -kInfinity<A>, high = kInfinity<A>;
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      low = std::fmin(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = std::fmax(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    return Bounds<A>{low, high}.widened();
  }

  // The whole block calls this, when no warp is still reading the last mask's rows.
  __device__ __forceinline__ void stage(int n) const {
    if (has_column_) {
      dispatch_mask_type<A>(tiling_.problem.masks.dtype, [&](auto zero) {
        const Column<decltype(zero), K> column(tiling_, n, across_);
        shrinks() ? stage_pixel_rows(column) : stage_mask_rows(column);
      });
    }
    __syncthreads();
  }

  // The lane's logits in a row of the staged mask. Rows count from the first of the pixels.
  __device__ __forceinline__ Logits logits(int row) const {
    const FirstTaps<A, K> down = mixes_[row];
    Logits sums = {};
    unrolled<K>(K, [&](int k) {
      // This is `weighted_sum`, but a row without weight is not even read.
      const A weight = down.weight[k];
      if (k > 0 && weight == 0) return;
      const Logits values = load_vector<kPixelsPerLane>(
          memory_.staged + (lane_origin_ + down.cell[k] * kTileColumns));
      unrolled<kPixelsPerLane>(kPixelsPerLane, [&](int i) {
        sums.item[i] =
            k == 0 ? weight * values.item[i] : multiply_add(weight, values.item[i], sums.item[i]);
      });
    });
    return sums;
  }

 private:
  // Whether the mask shrinks so much that the pixels do not share its rows.
  __device__ __forceinline__ bool shrinks() const { return cell_rows_.size() > kStagedRows; }

  __device__ __forceinline__ A& staged(int row) const {
    return memory_.staged[row * kTileColumns + threadIdx.x];
  }

  // A batch of rows is loaded before any is stored, so that the loads wait for memory together.
  template <class T>
  __device__ __forceinline__ void stage_mask_rows(const Column<T, K>& column) const {
    constexpr int kBatch = kLoadsInFlight / K;
    static_assert(kStagedRows % kBatch == 0);
#pragma unroll 1
    for (int first = 0; first < cell_rows_.size(); first += kBatch) {
      A values[kBatch];
      unrolled<kBatch>(kBatch, [&](int i) {
        values[i] = column[std::min(cell_rows_.begin + first + i, cell_rows_.end - 1)];
      });
      unrolled<kBatch>(kBatch, [&](int i) { staged(first + i) = values[i]; });
    }
  }

  // Stages finished rows, which `logits` then reads with a single tap.
  template <class T>
  __device__ __forceinline__ void stage_pixel_rows(const Column<T, K>& column) const {
#pragma unroll 2
    for (int row = 0; row < pixels_.rows.size(); ++row) {
      const FirstTaps<A, K> down = memory_.down[row];
      A values[K];
      unrolled<K>(K, [&](int k) { values[k] = column[down.cell[k]]; });
      staged(row) = weighted_sum<K>(down.weight, [&](int k) { return values[k]; });
    }
  }

  const Tiling<A>& tiling_;
  TileMemory<A, K>& memory_;
  Window pixels_;
  FirstTaps<A, K> across_;  // Of the thread's column.
  bool has_column_;         // Whether that column is among the pixels.
  Range cell_rows_;
  const FirstTaps<A, K>* mixes_;  // Each row's taps on the staged rows.
  int lane_origin_;               // Where the lane's values of mask row 0 would be staged.
};

// Kernels that skip most tiles give a block several masks, which share its taps. Each of its
// warps then bounds one or two.
constexpr int kMaxMasksPerBlock = 2 * kWarps;

inline int choose_masks_per_block(const Problem& problem) {
  const double tiles = double(problem.count()) * ceil_div(problem.height, kMaxTileRows) *
                       ceil_div(problem.width, kTileColumns);
  if (tiles < kEnoughBlocks) return 1;
  return tiles < 32 * kEnoughBlocks ? kWarps : kMaxMasksPerBlock;
}

// Gives the whole block a bit for each of up to 32 `masks`, set if it may be above `threshold` at a
// pixel. Each warp looks at other masks. `votes` is a word of shared memory for each warp.
template <class A, int K>
__device__ __forceinline__ unsigned find_present(const TileResizer<A, K>& resizer, Range masks,
                                                 A threshold, unsigned* votes) {
  unsigned present = 0;
#pragma unroll 1
  for (int i = warp_index(); i < masks.size(); i += kWarps) {
    const Bounds<A> logits = resizer.template bounds<kWarp, kLoadsInFlight / 2, 1>(masks.begin + i);
    if (logits.high > threshold) present |= 1u << i;
  }
  if (lane_index() == 0) votes[warp_index()] = present;
  __syncthreads();
  unrolled<kWarps>(kWarps, [&](int warp) { present |= votes[warp]; });
  return present;
}

}  // namespace pyops::resize_masks
