#include <bit>

#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"
#include "mask_iou/kernels.h"

namespace pyops::mask_iou {
namespace {

using namespace cpu;

constexpr int kWordBits = 64;

uint64_t pack_word(const uint8_t* pixels, int64_t step, int count) {
  uint64_t word = 0;
  int x = 0;
  for (; step == 1 && x + kVectorBytes <= count; x += kVectorBytes) {
    word |= byte_bits(load_bits<Vec<uint8_t>>(pixels + x) != 0) << x;
  }
  for (; x < count; ++x) word |= uint64_t(pixels[x * step] != 0) << x;
  return word;
}

// Words go down each strip of 64 columns in turn. `spans` gets the rows that each strip has set.
int pack_mask(const Problem& problem, int64_t mask, uint64_t* words, Range* spans) {
  const int height = problem.a.size[1], width = problem.a.size[2];
  const int64_t step = problem.holder(mask).stride[2];
  std::fill_n(spans, ceil_div(width, kWordBits), Range{height, 0});
  int area = 0;
  for (int y = 0; y < height; ++y) {
    const uint8_t* row = problem.row(mask, y);
    for (int x = 0, strip = 0; x < width; x += kWordBits, ++strip) {
      // A last, short strip is read from further left, and shifted.
      const int first = std::max(std::min(x, width - kWordBits), 0);
      const uint64_t word =
          pack_word(row + first * step, step, std::min(width, kWordBits)) >> (x - first);
      words[strip * height + y] = word;
      if (!word) continue;
      area += std::popcount(word);
      spans[strip] = {std::min(spans[strip].begin, y), y + 1};
    }
  }
  return area;
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  const int64_t rows = problem.a.size[0], columns = problem.b.size[0], height = problem.a.size[1];
  const int64_t strips = ceil_div(problem.a.size[2], kWordBits), size = strips * height;
  uint64_t* const words = context.scratch<uint64_t>(problem.masks() * size);
  Range* const spans = context.scratch<Range>(problem.masks() * strips);
  int* const areas = context.scratch<int>(problem.masks());
  Tasks(problem.masks(), 4.0 * problem.masks() * size).run([&](int64_t mask, int) {
    areas[mask] = pack_mask(problem, mask, words + mask * size, spans + mask * strips);
  });
  Tasks(rows * columns, rows * columns * (5 + 0.05 * size), 64).run([&](int64_t pair, int) {
    const int64_t a = pair / columns, b = rows + pair % columns;
    int both = 0;
    for (int64_t strip = 0; strip < strips; ++strip) {
      const Range common = spans[a * strips + strip].intersect(spans[b * strips + strip]);
      const uint64_t *first = words + a * size + strip * height,
                     *second = words + b * size + strip * height;
      for (int y = common.begin; y < common.end; ++y) both += std::popcount(first[y] & second[y]);
    }
    problem.result[pair] = ratio(both, areas[a], areas[b]);
  });
}

}  // namespace pyops::mask_iou
