// Reading boxes, for host and device.
#pragma once

#include "common/context.h"

namespace pyops {

template <class A>
struct Box {
  A x1, y1, x2, y2;

  // Reads the four coordinates that start at column `first` of a row.
  static PYOPS_INLINE Box read(const View& boxes, int64_t row, int first = 0) {
    return {boxes.read<A>(row, first), boxes.read<A>(row, first + 1), boxes.read<A>(row, first + 2),
            boxes.read<A>(row, first + 3)};
  }

  PYOPS_INLINE bool finite() const {
    return is_finite(x1) && is_finite(y1) && is_finite(x2) && is_finite(y2);
  }
  PYOPS_INLINE A area() const { return (x2 - x1) * (y2 - y1); }
};

// Reads the batch index in column 0 of a row. If it is not a whole number below `images`, calls
// report(WrongValue) and returns -1.
template <class Report>
PYOPS_INLINE int batch_index(const View& boxes, int row, int64_t images, Report report) {
  const double image = boxes.read<double>(row, 0);
  if (image >= 0 && image < double(images) && image == std::floor(image)) return int(image);
  report(WrongValue{WrongValue::kBatchIndex, row, image, images});
  return -1;
}

}  // namespace pyops
