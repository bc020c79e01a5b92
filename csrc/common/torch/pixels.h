// Checking per-pixel tensors of any number of dimensions, and viewing them as kernels want them.
#pragma once

#include "common/logits.h"
#include "common/torch/call.h"

namespace pyops {

// Class numbers are held in float lanes, and a block of threads counts pixels in 32 bits.
constexpr int64_t kMaxClasses = 1 << 20;
constexpr int64_t kMaxBatchPixels = int64_t(1) << 40;

// The pixel grid of one call. It checks tensors against the grid, and views them for the kernels.
class PixelGrid {
 public:
  // `shape` is [N, *spatial], and `name` is the argument that it comes from.
  PixelGrid(Call& call, const char* name, Shape shape);

  // Call this before the other methods. Without `align_corners`, the logits cannot be resized.
  Logits logits(const Tensor& tensor, const char* name, std::optional<bool> align_corners,
                int min_classes = 2);

  // A tensor of the logits' shape.
  View like_logits(const Tensor& tensor, DType dtype) { return flatten(tensor, dtype, 2); }

  // A tensor of the grid's shape.
  View map(const Tensor& tensor, const char* name, Accept accept);

  Labels labels(const Tensor& tensor, WrongValue::Kind kind, int64_t classes,
                std::optional<int64_t> ignore_index);

  const Shape& shape() const { return shape_; }

 private:
  View flatten(const Tensor& tensor, DType dtype, size_t leading);

  Call& call_;
  const char* name_;
  Shape shape_;
  bool resized_ = false;
};

}  // namespace pyops
