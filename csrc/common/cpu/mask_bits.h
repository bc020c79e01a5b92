// Packs dense masks of any layout into bits, reading each byte once.
#pragma once

#include <bit>

#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"

namespace pyops::cpu {

constexpr int kWordBits = 64;

// A bit for each of up to kWordBits bytes, set if the byte is not zero.
PYOPS_INLINE uint64_t pack_word(const uint8_t* bytes, int64_t step, int64_t count) {
  uint64_t word = 0;
  int i = 0;
  count = std::min<int64_t>(count, kWordBits);
#ifdef __AVX512F__
  if (step == 1) {
    // A full word takes a plain load, because masked loads do not trigger the hardware prefetcher.
    const __m512i values = count == kWordBits
                               ? _mm512_loadu_si512(bytes)
                               : _mm512_maskz_loadu_epi8((uint64_t(1) << count) - 1, bytes);
    return _mm512_test_epi8_mask(values, values);
  }
#else
#ifdef __aarch64__
  if (step == 1 && count == kWordBits) {
    const auto is_set = [&](int vector) {
      const uint8x16_t values = vld1q_u8(bytes + vector * kVectorBytes);
      return vtstq_u8(values, values);
    };
    return byte_bits(is_set(0), is_set(1), is_set(2), is_set(3));
  }
#endif
  for (; step == 1 && count >= kVectorBytes && i < count; i += kVectorBytes) {
    const int first = std::min<int>(i, count - kVectorBytes);  // The last vector may overlap.
    word |= byte_bits(load_bits<Vec<uint8_t>>(bytes + first) != 0) << first;
  }
#endif
  for (; i < count; ++i) word |= uint64_t(bytes[i * step] != 0) << i;
  return word;
}

// Masks as strips of kWordBits columns, with a word for each row: [mask][strip][row].
struct MaskBits {
  int height, width;
  uint64_t* words = nullptr;

  int strips() const { return ceil_div(width, kWordBits); }
  int64_t size() const { return int64_t(strips()) * height; }  // The words of one mask.
  MaskBits operator[](int64_t n) const { return {height, width, words + n * size()}; }
  uint64_t* strip(int index) const { return words + int64_t(index) * height; }

  PYOPS_INLINE void set_row(int y, const uint8_t* row, int64_t step) const {
    uint64_t* word = words + y;
    for (int x = 0, stride = height, end = width; x < end; x += kWordBits, word += stride) {
      *word = pack_word(row + x * step, step, end - x);
    }
  }
};

// The smallest range of a strip's rows that holds all its set bits.
inline Range set_rows(const uint64_t* words, int height) {
  constexpr int L = kLanes<uint64_t>;
  const auto is_clear = [&](int y) { return !any(load_bits<Vec<uint64_t>>(words + y) != 0); };
  Range rows{0, height};
  while (rows.size() >= L && is_clear(rows.begin)) rows.begin += L;
  while (rows.size() >= L && is_clear(rows.end - L)) rows.end -= L;
  while (!rows.empty() && !words[rows.begin]) ++rows.begin;
  while (!rows.empty() && !words[rows.end - 1]) --rows.end;
  return rows;
}

namespace detail {

// Transposes a 64 x 64 bit matrix: bit j of word i trades places with bit i of word j.
inline void transpose_bits(uint64_t (&words)[kWordBits]) {
  uint64_t low_halves = 0xffffffff;
  PYOPS_UNROLL
  for (int run = kWordBits / 2; run > 0; run /= 2, low_halves ^= low_halves << run) {
    for (int first = 0; first < kWordBits; first += 2 * run) {
      for (int i = first; i < first + run; ++i) {
        const uint64_t differing_bits = (words[i] >> run ^ words[i + run]) & low_halves;
        words[i] ^= differing_bits << run;
        words[i + run] ^= differing_bits;
      }
    }
  }
}

// Packs bytes whose columns are far apart, while `count` rows or masks are adjacent in memory. It
// packs along the adjacent axis and transposes the bits, which gives one word for each row or mask.
inline void pack_across(const uint8_t* bytes, int64_t column_step, int columns, int64_t count,
                        uint64_t* target, int64_t target_step) {
  for (int64_t first = 0; first < count; first += kWordBits) {
    uint64_t words[kWordBits] = {}, any = 0;
    for (int x = 0; x < std::min(columns, kWordBits); ++x) {
      any |= words[x] = pack_word(bytes + x * column_step + first, 1, count - first);
    }
    if (any) transpose_bits(words);
    for (int i = 0; i < std::min<int64_t>(count - first, kWordBits); ++i) {
      target[(first + i) * target_step] = words[i];
    }
  }
}

}  // namespace detail

// In what follows, `masks` is [N, H, W] bytes.

// Whether the masks are stored as [H, W, N]. Reading one of them then touches every cache line, so
// they are packed together.
inline bool are_interleaved(const View& masks) { return masks.size[0] > 1 && masks.stride[0] == 1; }

// An estimate in nanoseconds, for `Tasks`.
inline double packing_cost(const View& masks) {
  return masks.size[0] * (100 + masks.size[1] * (2 + masks.size[2] * 0.03));
}

inline void pack_mask(const View& masks, int64_t n, const MaskBits& bits) {
  if (masks.stride[1] == 1 && masks.stride[2] != 1) {
    for (int x = 0; x < bits.width; x += kWordBits) {
      detail::pack_across(masks.at<uint8_t>(n, 0, x), masks.stride[2], bits.width - x, bits.height,
                          bits.strip(x / kWordBits), 1);
    }
    return;
  }
  for (int y = 0; y < bits.height; ++y) bits.set_row(y, masks.at<uint8_t>(n, y), masks.stride[2]);
}

inline MaskBits pack_masks(const View& masks, Context& context) {
  MaskBits bits{int(masks.size[1]), int(masks.size[2])};
  bits.words = context.scratch<uint64_t>(masks.size[0] * bits.size());
  if (!are_interleaved(masks)) {
    Tasks(masks.size[0], packing_cost(masks), 16).run([&](int64_t n, int) {
      pack_mask(masks, n, bits[n]);
    });
    return bits;
  }
  constexpr int kRows = 8;  // Their words fill a cache line.
  const int bands = ceil_div(bits.height, kRows);
  Tasks(bands, packing_cost(masks) + 64.0 * bits.size(), 4).run([&](int64_t band, int) {
    for (int x = 0; x < bits.width; x += kWordBits) {
      for (int y = band * kRows; y < std::min<int>((band + 1) * kRows, bits.height); ++y) {
        detail::pack_across(masks.at<uint8_t>(0, y, x), masks.stride[2], bits.width - x,
                            masks.size[0], bits.strip(x / kWordBits) + y, bits.size());
      }
    }
  });
  return bits;
}

}  // namespace pyops::cpu
