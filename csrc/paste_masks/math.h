// The arithmetic of mask paste, for host and device, forward and backward.
//
// Both conventions sample the mask bilinearly, with zeros round it, at an affine function of the
// pixel. They differ in that function, in the window of pixels sampled, and in > against >=.
#pragma once

#include "common/boxes.h"
#include "paste_masks/kernels.h"

namespace pyops::paste_masks {

// One axis of a mask on its image.
template <class A>
struct Axis {
  Range window;  // Pixels outside it have probability zero.
  A origin, scale;
  int padding;  // Torchvision pads the mask with this many cells of zeros on each side.
  int cells;

  // Where `pixel` lies on the mask. The cell is from -2 to `cells`, and does not decrease with
  // `pixel`.
  PYOPS_INLINE Sample<A> sample(int pixel) const {
    const A position = (A(pixel) - origin + A(0.5)) * scale - A(0.5);
    const A below = std::floor(position);
    const int cell = clamp_to_int(below, padding - 2, cells + padding) - padding;
    return {cell, -2 < cell && cell < cells ? position - below : A(0)};
  }

  // The pixels with a weight on `cell`.
  PYOPS_INLINE Range pixels_touching(int cell) const {
    const int begin = first_where(window, [&](int p) { return sample(p).cell >= cell - 1; });
    return {begin, first_where({begin, window.end}, [&](int p) { return sample(p).cell > cell; })};
  }
};

// `B` is the type of the box. Torchvision truncates the corners, so its rounding is followed step
// by step: an error in the last place would move an edge by a pixel.
template <class A, class B>
PYOPS_INLINE Axis<A> place_axis(const Problem& problem, B low, B high, int cells, int size) {
  if (problem.convention == Convention::kTorchvision) {
    const double mask_width = double(problem.masks.size[2]);  // Torchvision uses it for both axes.
    const B half = (high - low) * B(0.5) * B((mask_width + 2) / mask_width);
    const B centre = (high + low) * B(0.5);
    const B first = std::trunc(centre - half), last = std::trunc(centre + half);
    const A length = A(last - first + 1);
    if (!(length >= 1 && is_finite(length))) return {};
    return {{clamp_to_int(first, 0, size), clamp_to_int(last + 1, 0, size)},
            A(first),
            A(cells + 2) / length,
            1,
            cells};
  }
  const A length = A(high - low), scale = A(cells) / length;
  if (!(scale > 0 && is_finite(scale))) return {};
  const A margin = length / A(2 * cells) + 1;  // Values fade out over half a cell beyond the box.
  return {{clamp_to_int(A(low) - margin, 0, size), clamp_to_int(A(high) + margin + 1, 0, size)},
          A(low),
          scale,
          0,
          cells};
}

// A mask on its image.
template <class A>
struct Placement {
  Axis<A> y, x;
  bool finite;  // Whether the box is finite. If not, the mask is empty at any threshold.
};

template <class A, class B>
PYOPS_INLINE Placement<A> place_as(const Problem& problem, int64_t n) {
  const auto box = Box<B>::read(problem.boxes, n);
  if (!box.finite()) return {};
  Placement<A> placement{place_axis<A>(problem, box.y1, box.y2, int(problem.masks.size[1]),
                                       int(problem.images.size[1])),
                         place_axis<A>(problem, box.x1, box.x2, int(problem.masks.size[2]),
                                       int(problem.images.size[2])),
                         true};
  if (placement.y.window.empty() || placement.x.window.empty()) {
    placement.y.window = placement.x.window = {0, 0};
  }
  return placement;
}

template <class A>
PYOPS_INLINE Placement<A> place(const Problem& problem, int64_t n) {
  return problem.boxes.dtype == DType::Float64 ? place_as<A, double>(problem, n)
                                               : place_as<A, float>(problem, n);
}

// Cell (row, column) of mask n, or zero outside it.
template <class T>
PYOPS_INLINE Acc<T> cell_value(const View& masks, int64_t n, int row, int column) {
  const bool inside =
      unsigned(row) < unsigned(masks.size[1]) && unsigned(column) < unsigned(masks.size[2]);
  return inside ? Acc<T>(*masks.at<T>(n, row, column)) : Acc<T>(0);
}

// One row of mask n, interpolated across.
template <class T>
PYOPS_INLINE Acc<T> row_value(const View& masks, int64_t n, int row, Sample<Acc<T>> x) {
  return interpolate(cell_value<T>(masks, n, row, x.cell), cell_value<T>(masks, n, row, x.cell + 1),
                     x.fraction);
}

// Turns a probability into an element of the output.
template <class Out, class A>
struct Finish {
  A least;  // The lowest probability that counts as foreground.

  explicit Finish(const Problem& problem) : least(A(problem.threshold)) {
    if (problem.convention == Convention::kTorchvision) least = std::nextafter(least, kInfinity<A>);
    // Avoid a subnormal threshold, which flush-to-zero mode would treat as 0.
    if (least > 0) least = std::max(least, std::numeric_limits<A>::min());
  }

  PYOPS_INLINE Out operator()(A probability) const {
    if constexpr (std::is_same_v<Out, bool>) {
      return probability >= least;
    } else {
      return Out(probability);
    }
  }

  PYOPS_INLINE Out background(const Placement<A>& placement) const {
    return placement.finite ? (*this)(0) : Out(A(0));
  }
};

}  // namespace pyops::paste_masks
