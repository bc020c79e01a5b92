// Per-pixel class scores and their labels, as the loss and the confusion matrix read them. The
// scores may be stored at a lower resolution than the labels, and are then resized on the fly.
#pragma once

#include "common/context.h"

namespace pyops {

// One axis of torch's bilinear resize. A "cell" is a position in the source, and a "pixel" is a
// position in the resized result.
template <class A>
struct ResizeAxis {
  int cells, pixels;
  A scale, half;

  PYOPS_INLINE ResizeAxis(int64_t from, int64_t to, bool align_corners)
      : cells(int(from)), pixels(int(to)), half(align_corners ? 0 : A(0.5)) {
    scale = align_corners ? A(cells - 1) / A(std::max(pixels - 1, 1)) : A(cells) / A(pixels);
  }

  // Where `pixel` lies in the source. The cell does not decrease with `pixel`, which makes binary
  // search possible. In the last cell the fraction is 0.
  PYOPS_INLINE Sample<A> sample(int pixel) const {
    const A position = std::max(scale * (A(pixel) + half) - half, A(0));
    const int cell = std::min(int(position), cells - 1);
    return {cell, cell == cells - 1 ? A(0) : position - A(cell)};
  }

  PYOPS_INLINE int next(int cell) const { return std::min(cell + 1, cells - 1); }

  // The first pixel that is sampled in `cell` or a later one.
  PYOPS_INLINE int first_pixel(int cell) const {
    return first_where({0, pixels}, [&](int pixel) { return sample(pixel).cell >= cell; });
  }

  // The pixels that are sampled in `cell`.
  PYOPS_INLINE Range band(int cell) const { return {first_pixel(cell), first_pixel(cell + 1)}; }
};

// Logits that are not resized have their spatial dimensions flattened into the last, so their
// height is 1. Maps with one value for each pixel, such as labels, are [N, 1, height, width] in the
// same way.
struct Logits {
  View values;  // [N, C, h, w].
  int64_t height, width;
  bool resized, align_corners;
  bool is_table;  // True for a classifier's logits, where each image has one pixel or a few.

  PYOPS_INLINE int classes() const { return int(values.size[1]); }
  PYOPS_INLINE int64_t pixels() const { return values.size[0] * height * width; }
  PYOPS_INLINE int64_t flat(int64_t n, int64_t y, int64_t x) const {
    return (n * height + y) * width + x;
  }

  template <class A>
  PYOPS_INLINE ResizeAxis<A> down() const {
    return {values.size[2], height, align_corners};
  }
  template <class A>
  PYOPS_INLINE ResizeAxis<A> across() const {
    return {values.size[3], width, align_corners};
  }
};

// Kernels process the classes in groups of this size in every memory layout, so that all layouts
// round the same way.
constexpr int kGroup = 8;

// Calls f(first, count) for each group. For a whole group `count` is a compile-time constant.
template <class F>
PYOPS_INLINE void for_each_group(Range classes, F f) {
  int first = classes.begin;
  for (; first + kGroup <= classes.end; first += kGroup) {
    f(first, std::integral_constant<int, kGroup>());
  }
  if (first < classes.end) f(first, classes.end - first);
}

// What `Labels::classify` returns for `ignore_index`, and for a label that is out of range.
constexpr int kIgnored = -1, kWrong = -2;

struct Labels {
  View values;
  int classes;
  bool ignores;
  int64_t ignore_index;
  WrongValue::Kind kind;

  PYOPS_INLINE int classify(int64_t label) const {
    const int checked = uint64_t(label) < uint64_t(classes) ? int(label) : kWrong;
    return ignores & (label == ignore_index) ? kIgnored : checked;
  }

  PYOPS_INLINE int read(int64_t n, int64_t y, int64_t x) const {
    return classify(values.read<int64_t>(n, 0, y, x));
  }

  // The error to report for the label at a flat pixel index.
  PYOPS_INLINE WrongValue wrong(int64_t pixel) const {
    const int64_t line = pixel / values.size[3], x = pixel % values.size[3];
    return {kind, pixel, values.read<double>(line / values.size[2], 0, line % values.size[2], x),
            classes};
  }
};

}  // namespace pyops
