// Masks' boxes on the CPU. A task reads a band of one mask.
#include "common/cpu/mask_bits.h"
#include "masks_to_boxes/math.h"

namespace pyops::masks_to_boxes {
namespace {

using namespace cpu;

constexpr int kBandPixels = 1 << 18;
constexpr double kCostPerByte = 0.03, kCostPerRow = 2;
constexpr int kPrefetchBytes = 2048;

// Elements are read as bytes, since they may be floats.
template <class Word>
PYOPS_INLINE bool is_set(const Word* element, Word value_bits) {
  return load_bits<Word>(element) & value_bits;
}

// A bit for each of up to kWordBits elements that is set.
template <class Word>
PYOPS_INLINE uint64_t set_bits(const Word* elements, int64_t step, int count, Word value_bits) {
  if constexpr (sizeof(Word) == 1) return pack_word(elements, step, count);
  uint64_t bits = 0;
  for (int i = 0; i < std::min(count, kWordBits); ++i) {
    bits |= uint64_t(is_set(elements + i * step, value_bits)) << i;
  }
  return bits;
}

// word_at(y, x) has a bit for each of the kWordBits pixels from there on.
template <class WordAt>
PYOPS_FLATTEN Bounds bounds_of_words(Range rows, int width, WordAt word_at) {
  Bounds bounds;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = 0; x < width; x += kWordBits) {
      if (const uint64_t word = word_at(y, x)) {
        bounds.add(y, x + std::countr_zero(word), x + int(std::bit_width(word)) - 1);
      }
    }
  }
  return bounds;
}

// For rows of adjacent elements, at least a vector long. All are merged into `columns`, a vector at
// a time. A row's last vector may overlap the one before.
template <class Word>
Bounds bounds_of_vectors(const Word* mask, int64_t row_step, Range rows, int width, Word value_bits,
                         Vec<Word>* columns) {
  constexpr int L = kLanes<Word>;
  const int last = (width - 1) / L;
  std::fill_n(columns, last + 1, Vec<Word>{});
  Range used{};
  for (int y = rows.begin; y < rows.end; ++y) {
    const Word* const row = mask + y * row_step;
    Vec<Word> merged = load_bits<Vec<Word>>(row + width - L);
    columns[last] |= merged;
    for (int i = 0; i < last; ++i) {
      prefetch(row + i * L, kPrefetchBytes / sizeof(Word));
      const auto values = load_bits<Vec<Word>>(row + i * L);
      columns[i] |= values;
      merged |= values;
    }
    if (any((merged & value_bits) != 0)) used = used.hull({y, y + 1});
  }
  Bounds bounds;
  for (int i = 0; i <= last; ++i) {
    const uint64_t bytes = byte_bits((columns[i] & value_bits) != 0);
    if (!bytes) continue;
    const int x = i < last ? i * L : width - L;
    const int left = x + std::countr_zero(bytes) / int(sizeof(Word));
    const int right = x + (int(std::bit_width(bytes)) - 1) / int(sizeof(Word));
    bounds.add(used.begin, left, right);
    bounds.add(used.end - 1, left, right);
  }
  return bounds;
}

// For masks that lie as a dense [H, W, N] array, from which they cannot be read one at a time.
template <class Word>
MaskBits pack_interleaved(const View& masks, Word value_bits, Context& context) {
  if constexpr (sizeof(Word) == 1) return pack_masks(masks, context);
  const int64_t height = masks.size[1], row_size = masks.size[0] * masks.size[2];
  View bytes = masks;
  bytes.data = context.scratch<uint8_t>(height * row_size);
  bytes.stride[1] = row_size;
  Tasks(height, kCostPerByte * sizeof(Word) * height * row_size, 16).run([&](int64_t y, int) {
    const Word* const source = masks.at<Word>(0, y);
    uint8_t* const target = bytes.at<uint8_t>(0, y);
    const Word bits = value_bits;  // Copies, which stores of bytes cannot change.
    for (int64_t i = 0, end = row_size; i < end; ++i) target[i] = is_set(source + i, bits);
  });
  return pack_masks(bytes, context);
}

template <class Word>
void compute_as(const Problem& problem, Word value_bits, Context& context) {
  const View& masks = problem.masks;
  const int64_t count = masks.size[0], step = masks.stride[2];
  const int height = int(masks.size[1]), width = int(masks.size[2]);
  const int band_rows = ceil_div(kBandPixels, std::max(width, 1));
  const int bands = width > 0 ? ceil_div(height, band_rows) : 0;
  const bool is_packed = bands > 0 && are_interleaved(masks) && step == count;
  const MaskBits bits = is_packed ? pack_interleaved(masks, value_bits, context) : MaskBits{};

  Bounds* const parts = context.scratch<Bounds>(count * bands);
  const double cost = count * height * (kCostPerRow + kCostPerByte * sizeof(Word) * width);
  const Tasks tasks(count * bands, cost, 16);
  const PerWorker<Vec<Word>> columns(context, tasks, ceil_div(width, kLanes<Word>));
  tasks.run([&](int64_t task, int worker) {
    const int64_t n = task / bands;
    const int top = int(task % bands) * band_rows;
    const Range rows{top, std::min(top + band_rows, height)};
    const Word* const mask = masks.at<Word>(n);
    if (is_packed) {
      parts[task] = bounds_of_words(rows, width,
                                    [&](int y, int x) { return bits[n].strip(x / kWordBits)[y]; });
    } else if (step == 1 && width >= kLanes<Word>) {
      parts[task] =
          bounds_of_vectors(mask, masks.stride[1], rows, width, value_bits, columns[worker]);
    } else {
      parts[task] = bounds_of_words(rows, width, [&](int y, int x) {
        return set_bits(mask + y * masks.stride[1] + x * step, step, width - x, value_bits);
      });
    }
  });
  for (int64_t n = 0; n < count; ++n) {
    Bounds bounds;
    for (int band = 0; band < bands; ++band) bounds.merge(parts[n * bands + band]);
    bounds.write(problem, n);
  }
}

}  // namespace

void compute(const Problem& problem, Context& context) {
  dispatch_value_bits(problem.masks.dtype,
                      [&](auto value_bits) { compute_as(problem, value_bits, context); });
}

}  // namespace pyops::masks_to_boxes
