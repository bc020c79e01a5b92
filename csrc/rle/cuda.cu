// Run edges on CUDA. A block takes a strip of 32 columns, each of its warps a band of the rows, and
// each lane a column. One kernel counts the edges, a second gives each strip its place in the
// result, and a third finds the edges again and writes them.
#include "common/cuda/mask_bits.cuh"
#include "common/cuda/scan.cuh"
#include "paste_masks/cuda_sampling.cuh"
#include "rle/cuda_resized.cuh"
#include "rle/kernels.h"

namespace pyops::rle {
namespace {

using namespace cuda;

// A lane holds 32 rows of its column in a word. The first is only there to be compared with.
constexpr int kTileRows = kWarp - 1;
constexpr int kMaxBands = 16;
// Strips are cut into more bands until there are this many, so that every SM has many warps.
constexpr int kEnoughBands = 16384;
constexpr int kScanWarps = 4;
// Shared memory holds a pasted mask's placement, and then each thread's count.
constexpr int kCountsOffset = sizeof(paste_masks::Placement<double>);

// A word with the bits of `range` set, which must be within the word and not empty.
__device__ __forceinline__ unsigned bits_of(Range range) {
  return ~0u >> (kWarp - range.size()) << range.begin;
}

// Gives bit j of lane i to lane j as bit i, by swapping ever smaller blocks across the diagonal.
__device__ __forceinline__ unsigned transpose_bits(unsigned word) {
  unsigned low_halves = 0x0000ffff;
#pragma unroll
  for (int size = kWarp / 2; size > 0; size /= 2, low_halves ^= low_halves << size) {
    const unsigned other = __shfl_xor_sync(kAllLanes, word, size);
    word = lane_index() & size ? (word & ~low_halves) | (other >> size & low_halves)
                               : (word & low_halves) | (other << size & ~low_halves);
  }
  return word;
}

// A Source gives a whole block the Mask for each n. A Mask is zero outside its `rows` and
// `columns`. For a whole warp, bits(strip, top) gives each lane 32 rows of its column, from `top`.
struct Dense {
  MaskBits packed;
  int width;

  struct Mask {
    const MaskBits& packed;
    const unsigned* words;
    Range rows, columns;

    __device__ __forceinline__ unsigned bits(int strip, int top) const {
      const int y = top + lane_index();
      return transpose_bits(rows.contains(y) ? words[packed.index(y, strip)] : 0);
    }
  };

  __device__ __forceinline__ Mask operator[](int64_t n) const {
    return {packed, packed.of(n), packed.used_rows(n), {0, width}};
  }
};

template <class In>
struct Pasted {
  using A = Acc<In>;

  paste_masks::Problem problem;
  paste_masks::Finish<bool, A> finish;

  struct Mask {
    const Pasted& source;
    int64_t n;
    paste_masks::Placement<A> placement;
    Range rows, columns;

    __device__ __forceinline__ unsigned bits(int strip, int top) const {
      const int x = strip * kWarp + lane_index();
      const Range tile{top, top + kWarp};
      const auto bits_at = [&](Range part) { return bits_of({part.begin - top, part.end - top}); };
      const bool is_filled = source.finish.background(placement) && columns.contains(x);
      const unsigned background = is_filled ? bits_at(rows.intersect(tile)) : 0;
      const Range inside = placement.y.window.intersect(tile);
      if (inside.empty()) return background;

      unsigned sampled = 0, bit = 1u << (inside.begin - top);
      paste_masks::walk_column<In>(source.problem.masks, n, placement, inside, x,
                                   [&](A probability) {
                                     if (source.finish(probability)) sampled |= bit;
                                     bit <<= 1;
                                   });
      if (!placement.x.window.contains(x)) return background;
      return (background & ~bits_at(inside)) | sampled;
    }
  };

  __device__ __forceinline__ Mask operator[](int64_t n) const {
    const auto placement = paste_masks::place_once<A>(problem, n);
    const bool is_filled = finish.background(placement);
    const int64_t* const size = problem.images.size;
    return {*this, n, placement, is_filled ? Range{0, int(size[1])} : placement.y.window,
            is_filled ? Range{0, int(size[2])} : placement.x.window};
  }
};

struct Strip {
  int count;  // Of its edges.
  int start;  // Where they start among their mask's.
};

// What the three kernels share.
struct Plan {
  Edges result;
  int64_t masks;
  int height, width, strips_across, bands;
  Strip* strips;  // [mask][strip].
  // [mask][band][column]: where a thread's edges start among its strip's, or -1 if it has none. It
  // is not written for strips without edges.
  int* offsets;
  unsigned long long* used;  // The edges that have been given a place.

  __device__ __forceinline__ Strip& strip(int64_t n, int index) const {
    return strips[n * strips_across + index];
  }
  __device__ __forceinline__ int& offset(int64_t n, int band, int x) const {
    return offsets[(n * bands + band) * width + x];
  }
};

template <class Source>
struct Params {
  Source source;
  Plan plan;
};

// Calls f(y, edges) down the thread's part of its column. Bit i of `edges` is an edge at row y + i.
template <class Mask, class F>
__device__ __forceinline__ void for_each_tile(const Mask& mask, int bands, F f) {
  // There can be an edge just below the last row.
  const int band_rows = ceil_div(ceil_div(mask.rows.size() + 1, kTileRows), bands) * kTileRows;
  const int top = mask.rows.begin + warp_index() * band_rows;
  const int bottom = std::min(top + band_rows, mask.rows.end + 1);
#pragma unroll 1
  for (int y = top; y < bottom; y += kTileRows) {
    const unsigned bits = mask.bits(blockIdx.x, y - 1);
    f(y, (bits ^ bits >> 1) & bits_of({0, kTileRows}));
  }
}

template <class Source>
__global__ void __launch_bounds__(kMaxBands* kWarp, 1)
    count_edges(const __grid_constant__ Params<Source> params) {
  const Plan& plan = params.plan;
  int* const counts = shared_memory<int>(kCountsOffset);  // [band][lane].
  const int left = blockIdx.x * kWarp, x = left + lane_index();
  for (int64_t n = blockIdx.y; n < plan.masks; n += gridDim.y) {
    const auto mask = params.source[n];
    int count = 0;
    if (!mask.rows.empty() && !mask.columns.intersect({left, left + kWarp}).empty()) {
      for_each_tile(mask, plan.bands, [&](int, unsigned edges) { count += __popc(edges); });
    }
    counts[threadIdx.x] = count;
    if (!__syncthreads_or(count)) {
      if (threadIdx.x == 0) plan.strip(n, blockIdx.x).count = 0;
      continue;
    }
    int above = 0, in_column = 0;
    for (int band = 0; band < plan.bands; ++band) {
      if (band == warp_index()) above = in_column;
      in_column += counts[band * kWarp + lane_index()];
    }
    const int column_end = warp_inclusive_sum(in_column);
    if (x < plan.width)
      plan.offset(n, warp_index(), x) = count ? column_end - in_column + above : -1;
    if (threadIdx.x == kWarp - 1) plan.strip(n, blockIdx.x).count = column_end;
    __syncthreads();  // Before the next mask's counts are written.
  }
}

// A warp takes a mask.
__global__ void __launch_bounds__(kScanWarps* kWarp, 4)
    place_strips(const __grid_constant__ Plan plan) {
  const int64_t n = int64_t(blockIdx.x) * kScanWarps + warp_index();
  if (n >= plan.masks) return;
  int total = 0;
  for (int first = 0; first < plan.strips_across; first += kWarp) {
    const int index = first + lane_index();
    const int count = index < plan.strips_across ? plan.strip(n, index).count : 0;
    const int end = total + warp_inclusive_sum(count);
    if (index < plan.strips_across) plan.strip(n, index).start = end - count;
    total = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  if (lane_index() != 0) return;
  const unsigned long long start = atomicAdd(plan.used, (unsigned long long)total);
  plan.result.spans[2 * n] = int(std::min<unsigned long long>(start, plan.result.capacity));
  plan.result.spans[2 * n + 1] = total;
}

template <class Source>
__global__ void __launch_bounds__(kMaxBands* kWarp, 1)
    write_edges(const __grid_constant__ Params<Source> params) {
  const Plan& plan = params.plan;
  const Edges& result = plan.result;
  const int x = blockIdx.x * kWarp + lane_index();
  for (int64_t n = blockIdx.y; n < plan.masks; n += gridDim.y) {
    const Strip strip = plan.strip(n, blockIdx.x);
    const int start = result.spans[2 * n], total = result.spans[2 * n + 1];
    if (strip.count == 0 || total > result.capacity - start) continue;
    const int offset = x < plan.width ? plan.offset(n, warp_index(), x) : -1;
    const auto mask = params.source[n];
    if (__all_sync(kAllLanes, offset < 0) || mask.rows.empty()) continue;
    int next = offset < 0 ? result.capacity : start + strip.start + offset;
    for_each_tile(mask, plan.bands, [&](int y, unsigned edges) {
      // The bound matters only if another stream is writing to the masks.
      for (; edges && next < result.capacity; edges &= edges - 1) {
        result.edges[next++] = x * plan.height + y + __ffs(edges) - 1;
      }
    });
  }
}

template <class Source>
void find_edges(const Source& source, const View& images, const Edges& result, Context& context) {
  const int64_t masks = images.size[0];
  const int height = int(images.size[1]), width = int(images.size[2]);
  const int strips_across = ceil_div(width, kWarp);
  const int64_t strips = masks * strips_across;
  const int bands =
      int(std::min<int64_t>({ceil_div<int64_t>(kEnoughBands, std::max<int64_t>(strips, 1)),
                             ceil_div(height + 1, kTileRows), kMaxBands}));
  const Plan plan{result,
                  masks,
                  height,
                  width,
                  strips_across,
                  bands,
                  context.scratch<Strip>(strips),
                  context.scratch<int>(masks * bands * width),
                  context.scratch<unsigned long long>(1)};
  const Params<Source> params{source, plan};
  const int threads = bands * kWarp, shared_bytes = kCountsOffset + threads * sizeof(int);
  fill_bytes(context, plan.used, 0, sizeof(*plan.used));
  launch(context, count_edges<Source>, strips_across, masks, threads, shared_bytes, params);
  launch(context, place_strips, ceil_div(masks, kScanWarps), 1, kScanWarps * kWarp, 0, plan);
  launch(context, write_edges<Source>, strips_across, masks, threads, shared_bytes, params);
}

}  // namespace

void of_dense(const View& masks, const Edges& result, Context& context) {
  find_edges(Dense{pack_masks(masks, context), int(masks.size[2])}, masks, result, context);
}

void of_pasted(const paste_masks::Problem& problem, const Edges& result, Context& context) {
  dispatch_float(problem.masks.dtype, [&]<class In>() {
    find_edges(Pasted<In>{problem, paste_masks::Finish<bool, Acc<In>>(problem)}, problem.images,
               result, context);
  });
}

void of_resized(const resize_masks::Problem& problem, const Edges& result, Context& context) {
  const View images{nullptr, {problem.count(), problem.height, problem.width, 1}, {}, DType::Bool};
  find_edges(Dense{resize_masks::resize_as_bits(problem, context), problem.width}, images, result,
             context);
}

}  // namespace pyops::rle
