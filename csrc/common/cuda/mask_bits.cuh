// Dense masks as bits: the one pass over their bytes.
//
// A word holds one row of a strip of 32 columns. Eight rows of a strip lie together and fill a
// 32-byte sector, so that a strip is as cheap to read downwards as a row is to write across.
#pragma once

#include "common/cuda/kernel.cuh"

namespace pyops::cuda {

struct MaskBits {
  static constexpr int kWordBits = 32, kGroupRows = 8;

  // A mask's area, and the range of its words that are not zero. It is cleared by a memset and
  // grown by atomicMax, so the range's start is stored as a distance from the end.
  struct Summary {
    int area;
    int from_end, end;
  };

  int strips;
  int size;  // The words of one mask. The bits beyond its last row and column are zero.
  unsigned* words;
  Summary* summaries;

  PYOPS_INLINE unsigned* of(int64_t mask) const { return words + mask * size; }
  PYOPS_INLINE int area(int64_t mask) const { return summaries[mask].area; }
  // The words outside this range are zero. Both its ends are multiples of kGroupRows.
  PYOPS_INLINE Range used(int64_t mask) const {
    return {size - summaries[mask].from_end, summaries[mask].end};
  }
  // The words of other rows are zero. It may end after the mask's last row.
  PYOPS_INLINE Range used_rows(int64_t mask) const {
    const Range range = used(mask);
    if (range.empty()) return {};
    const int group = strips * kGroupRows;
    return {range.begin / group * kGroupRows, ceil_div(range.end, group) * kGroupRows};
  }
  PYOPS_INLINE int index(int y, int strip) const {
    return (y / kGroupRows * strips + strip) * kGroupRows + y % kGroupRows;
  }
};

namespace {

constexpr int kPackThreads = 256;
// Three aligned vectors cover a word's pixels, wherever they start.
constexpr int kCoverBytes = 48;

struct PackParams {
  View masks;
  MaskBits bits;
  Divisor by_strips;
};

// Reads kCoverBytes from an aligned address, and returns a bit for each byte that is not zero.
__device__ __forceinline__ uint64_t bits_of_bytes(const uint8_t* source) {
  constexpr int kWords = kCoverBytes / sizeof(unsigned);
  const auto words = load_vector<kWords>(reinterpret_cast<const unsigned*>(source));
  unsigned any = 0;
  unrolled<kWords>(kWords, [&](int i) { any |= words.item[i]; });
  if (!any) return 0;  // Most of a mask is background.
  uint64_t bits = 0;
  unrolled<kWords>(kWords, [&](int i) {
    // The sum carries into the top bit of each byte that is set, and the product gathers those.
    const unsigned word = words.item[i];
    const unsigned high_bits = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    bits |= uint64_t(high_bits * 0x00204081 >> 28) << 4 * i;
  });
  return bits;
}

// Packs the 32 pixels of row y from column `left` on.
__device__ __forceinline__ unsigned pack_word(const View& masks, int64_t n, int y, int left) {
  const int count = std::min(int(masks.size[2]) - left, +MaskBits::kWordBits);
  const uint8_t* const mask = masks.at<uint8_t>(n);
  const int64_t offset = y * masks.stride[1] + left * masks.stride[2];
  const int64_t extent = (masks.size[1] - 1) * masks.stride[1] + masks.size[2];
  const int misalignment = int(reinterpret_cast<uintptr_t>(mask + offset) % 16);
  // The vectors may run into other rows, but not out of the mask.
  if (masks.stride[2] == 1 && offset >= misalignment &&
      offset - misalignment + kCoverBytes <= extent) {
    const unsigned word = unsigned(bits_of_bytes(mask + offset - misalignment) >> misalignment);
    return word & ~0u >> (MaskBits::kWordBits - count);
  }
  unsigned word = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) word |= unsigned(mask[offset + i * masks.stride[2]] != 0) << i;
  return word;
}

__global__ void __launch_bounds__(kPackThreads, 4)
    pack_words(const __grid_constant__ PackParams params) {
  const MaskBits& bits = params.bits;
  const int index = blockIdx.x * kPackThreads + threadIdx.x;
  const auto [group, strip] = params.by_strips(index / MaskBits::kGroupRows);
  const int y = group * MaskBits::kGroupRows + index % MaskBits::kGroupRows;
  for (int64_t n = blockIdx.y; n < params.masks.size[0]; n += gridDim.y) {
    const unsigned word =
        y < params.masks.size[1] ? pack_word(params.masks, n, y, strip * MaskBits::kWordBits) : 0;
    if (index < bits.size) bits.of(n)[index] = word;
    if (!__ballot_sync(kAllLanes, word != 0)) continue;
    const int area = warp_sum(int(__popc(word)));
    if (lane_index() != 0) continue;
    atomicAdd(&bits.summaries[n].area, area);
    atomicMax(&bits.summaries[n].from_end, bits.size - index);
    atomicMax(&bits.summaries[n].end, std::min(index + kWarp, bits.size));
  }
}

// `masks` is [N, H, W] bytes, set where they are not zero.
MaskBits pack_masks(const View& masks, Context& context) {
  const int strips = int(ceil_div(masks.size[2], MaskBits::kWordBits));
  const int size =
      int(ceil_div(masks.size[1], MaskBits::kGroupRows)) * MaskBits::kGroupRows * strips;
  const MaskBits bits{strips, size, context.scratch<unsigned>(masks.size[0] * size),
                      context.scratch<MaskBits::Summary>(masks.size[0])};
  fill_bytes(context, bits.summaries, 0, masks.size[0] * sizeof(MaskBits::Summary));
  launch(context, pack_words, ceil_div(size, kPackThreads), masks.size[0], kPackThreads, 0,
         PackParams{masks, bits, Divisor(strips)});
  return bits;
}

}  // namespace
}  // namespace pyops::cuda
