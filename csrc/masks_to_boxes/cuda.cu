// Masks' boxes on CUDA. A mask is read as one run of aligned vectors, of which most are clear and
// need no position. Warps meet through atomic maxima of integers, whose order does not matter.
#include "common/cuda/kernel.cuh"
#include "masks_to_boxes/math.h"

namespace pyops::masks_to_boxes {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // The vectors that a thread has in flight.
constexpr int kFields = sizeof(Bounds) / sizeof(int);
using Quad = Vector<unsigned>;

struct Params {
  Problem problem;
  Divisor by_width;
  Quad value_bits;  // Those of every element of a vector.
  Bounds* bounds;
};

// Adds the pixels at `positions`, in row-major order, one by one.
template <class Word>
__device__ __forceinline__ void add_each(const Params& params, const Word* mask, Range positions,
                                         Bounds& bounds) {
  const View& masks = params.problem.masks;
  const Word value_bits = bit_cast<Vector<Word>>(params.value_bits).item[0];
#pragma unroll 4
  for (int position = positions.begin; position < positions.end; ++position) {
    const auto [y, x] = params.by_width(position);
    if (mask[y * masks.stride[1] + x * masks.stride[2]] & value_bits) bounds.add(y, x, x);
  }
}

// The first and last element of a vector that has a bit set, which one must have.
template <class Word>
__device__ __forceinline__ Range set_elements(const Quad& quad) {
  int first_bit = 0, last_bit = 0;
  unrolled<Quad::kSize>(Quad::kSize, [&](int i) {
    const int j = Quad::kSize - 1 - i;
    if (quad.item[j]) first_bit = 32 * j + __ffs(quad.item[j]) - 1;
    if (quad.item[i]) last_bit = 32 * i + 31 - __clz(quad.item[i]);
  });
  constexpr int kBits = 8 * sizeof(Word);
  return {first_bit / kBits, last_bit / kBits + 1};
}

template <class Word>
__global__ void __launch_bounds__(kThreads, 4) find_bounds(const __grid_constant__ Params params) {
  constexpr int kSize = Vector<Word>::kSize;
  const View& masks = params.problem.masks;
  const int width = int(masks.size[2]), pixels = int(masks.size[1]) * width;
  const bool is_dense = masks.stride[2] == 1 && (masks.size[1] == 1 || masks.stride[1] == width);

  for (int64_t n = blockIdx.y; n < masks.size[0]; n += gridDim.y) {
    const Word* const mask = masks.at<Word>(n);
    const int skew = int(reinterpret_cast<uintptr_t>(mask) / sizeof(Word) % kSize);
    const auto start_of = [&](int load) {
      return int((blockIdx.x * kLoads + load) * kThreads + threadIdx.x) * kSize - skew;
    };
    const auto is_whole = [&](int start) {
      return is_dense && start >= 0 && start + kSize <= pixels;
    };

    Quad quads[kLoads] = {};
    unrolled<kLoads>(kLoads, [&](int load) {
      if (!is_whole(start_of(load))) return;
      quads[load] =
          load_vector<Quad::kSize>(reinterpret_cast<const unsigned*>(mask + start_of(load)));
    });
    Bounds bounds;
    unrolled<kLoads>(kLoads, [&](int load) {
      const int start = start_of(load);
      Range left_over = Range{start, start + kSize}.intersect({0, pixels});
      if (is_whole(start)) {
        unsigned any = 0;
        unrolled<Quad::kSize>(
            Quad::kSize, [&](int i) { any |= quads[load].item[i] &= params.value_bits.item[i]; });
        if (!any) return;
        const Range set = set_elements<Word>(quads[load]);
        const auto [y, x] = params.by_width(start + set.begin);
        if (x + set.size() <= width) return bounds.add(y, x, x + set.size() - 1);
        left_over = {start + set.begin, start + set.end};  // They run on into another row.
      }
      add_each(params, mask, left_over, bounds);
    });

    if (!__any_sync(kAllLanes, !bounds.empty())) continue;
    // A lane takes each field, so that one instruction merges them all.
    const auto fields = bit_cast<Vector<int>>(bounds);
    int largest = 0;
    unrolled<kFields>(kFields, [&](int i) {
      const int value = warp_max(fields.item[i]);
      if (lane_index() == i) largest = value;
    });
    if (largest > 0) atomicMax(reinterpret_cast<int*>(params.bounds + n) + lane_index(), largest);
  }
}

__global__ void __launch_bounds__(kThreads) write_boxes(const __grid_constant__ Params params) {
  const int n = blockIdx.x * kThreads + threadIdx.x;
  if (n < params.problem.masks.size[0]) params.bounds[n].write(params.problem, n);
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const View& masks = problem.masks;
  const int64_t count = masks.size[0], pixels = masks.size[1] * masks.size[2];
  Params params{problem, Divisor(masks.size[2]), {}, context.scratch<Bounds>(count)};
  fill_bytes(context, params.bounds, 0, count * sizeof(Bounds));
  dispatch_value_bits(masks.dtype, [&]<class Word>(Word value_bits) {
    Vector<Word> repeated;
    std::fill_n(repeated.item, repeated.kSize, value_bits);
    params.value_bits = bit_cast<Quad>(repeated);
    // A mask that is not aligned reaches into one more vector.
    const int64_t vectors = pixels > 0 ? ceil_div(pixels, repeated.kSize) + 1 : 0;
    launch(context, find_bounds<Word>, ceil_div(vectors, kThreads * kLoads), count, kThreads, 0,
           params);
  });
  launch(context, write_boxes, ceil_div(count, kThreads), 1, kThreads, 0, params);
}

}  // namespace pyops::masks_to_boxes
