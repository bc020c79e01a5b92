#include "common/cpu/mask_bits.h"
#include "mask_iou/kernels.h"

namespace pyops::mask_iou {
namespace {

using namespace cpu;

// Masks packed into bits, with each one's area and the strips and rows that it occupies.
struct Masks {
  struct Summary {
    Range strips{}, rows{};
    int area = 0;
  };

  MaskBits bits;
  Summary* summaries;

  Masks(const View& masks, Context& context)
      : bits(pack_masks(masks, context)), summaries(context.scratch<Summary>(masks.size[0])) {
    Tasks(masks.size[0], 0.5 * masks.size[0] * bits.size(), 16).run([&](int64_t n, int) {
      Summary summary;
      if (is_tiny()) {
        summary = {{0, 1}, {0, fold(bits[n].words)}};
        for (int y = 0; y < summary.rows.end; ++y) summary.area += std::popcount(bits[n].words[y]);
      }
      for (int strip = 0; strip < bits.strips() && !is_tiny(); ++strip) {
        const uint64_t* words = bits[n].strip(strip);
        const Range rows = set_rows(words, bits.height);
        for (int y = rows.begin; y < rows.end; ++y) summary.area += std::popcount(words[y]);
        summary.rows = summary.rows.hull(rows);
        if (!rows.empty()) summary.strips = summary.strips.hull({strip, strip + 1});
      }
      summaries[n] = summary;
    });
  }

  // For tiny masks, intersecting the bounds costs more than scanning every word.
  bool is_tiny() const {
    return bits.strips() == 1 && bits.height <= 16 * (kWordBits / bits.width);
  }

  // Packs as many narrow rows into each word as fit, in place. Returns the new number of words.
  int fold(uint64_t* words) const {
    int count = 0;
    for (int y = 0; y < bits.height; ++count) {
      uint64_t joined = 0;
      for (int x = 0; x + bits.width <= kWordBits && y < bits.height; x += bits.width)
        joined |= words[y++] << x;
      words[count] = joined;
    }
    return count;
  }
};

#ifdef __aarch64__
// The bits that are set in both `a` and `b`, over `rows`. ARM counts bits only in vector registers,
// so the counts stay there until the end.
PYOPS_INLINE int count_common_bits(const uint64_t* a, const uint64_t* b, Range rows) {
  const auto counts_at = [=](int y) {
    return vcntq_u8(uint8x16_t(vld1q_u64(a + y) & vld1q_u64(b + y)));
  };
  uint32x4_t sums{};
  int y = rows.begin;
  for (; y + 4 <= rows.end; y += 4) {
    sums = vpadalq_u16(sums, vpaddlq_u8(counts_at(y) + counts_at(y + 2)));
  }
  int count = vaddvq_u32(sums);
  for (; y < rows.end; ++y) count += std::popcount(a[y] & b[y]);
  return count;
}
#endif

}  // namespace

void compute(const Problem& problem, Context& context) {
  const Masks a(problem.a, context), b(problem.b, context);
  const int64_t count = problem.a.size[0], columns = problem.b.size[0];
  Tasks(count, count * columns * (5 + 0.05 * a.bits.size()), 8).run([&](int64_t i, int) {
    const Masks::Summary summary_a = a.summaries[i];
    const int64_t size = b.bits.size(), height = b.bits.height;
    const uint64_t *words_a = a.bits[i].words, *words_b = b.bits.words;
    float* const results = problem.result + i * columns;
    for (int64_t j = 0; j < columns; ++j, words_b += size) {
      const Masks::Summary summary_b = b.summaries[j];
      const Range strips = summary_a.strips.intersect(summary_b.strips),
                  rows = summary_a.rows.intersect(summary_b.rows);
      int intersection = 0;
      for (int64_t strip_start = strips.begin * height; strip_start < strips.end * height;
           strip_start += height) {
#ifdef __aarch64__
        intersection += count_common_bits(words_a + strip_start, words_b + strip_start, rows);
#else
        for (int y = rows.begin; y < rows.end; ++y)
          intersection += std::popcount(words_a[strip_start + y] & words_b[strip_start + y]);
#endif
      }
      results[j] = ratio(intersection, summary_a.area, summary_b.area);
    }
  });
}

}  // namespace pyops::mask_iou
