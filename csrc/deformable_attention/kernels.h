// The interface of the kernels for multi-scale deformable attention.
#pragma once

#include "common/context.h"

namespace pyops::deformable_attention {

constexpr int kMaxLevels = 1 << 16;

// One of the feature maps that lie end to end along the value's second axis.
struct Level {
  int height, width;
  int start;     // The number of cells in the levels before it.
  Range points;  // Which of a query's points sample it.
};

// Kernels are called only if no size is zero, though a level may have no cells or no points. Cells,
// queries * points and heads * channels are each at most 2^30, and channels at most 2^24. Tensors
// are aligned only to their elements.
struct Problem {
  // [N, cells, heads, channels]. Channels are adjacent, or for CPU kernels cells may be instead.
  // The other strides are arbitrary.
  View value;
  // [N, queries, heads, 2 * points] as (x, y), and [N, queries, heads, points]. Both are
  // contiguous, and each has the value's type T or else Acc<T>.
  View locations, weights;
  // [N, queries, heads, channels], contiguous, of type T. Forward writes the result here, and
  // backward reads its gradient.
  View output;

  // In host memory. With `shapes`, only their `points` are filled in. Without, they fit the value.
  const Level* levels;
  int level_count;
  // Integers in device memory, with any strides: [level_count, 2] as (height, width), and
  // optionally the [level_count] starts that the caller believes in. CPU kernels never get them.
  // If `measure_levels` refuses them, the result is NaN and the gradients are zero.
  View shapes, starts;

  // What backward writes, in full: contiguous, and of the shape and type of the tensors above.
  // Null if not wanted.
  void *value_grad, *locations_grad, *weights_grad;

  PYOPS_INLINE int64_t images() const { return value.size[0]; }
  PYOPS_INLINE int cells() const { return int(value.size[1]); }
  PYOPS_INLINE int heads() const { return int(value.size[2]); }
  PYOPS_INLINE int channels() const { return int(value.size[3]); }
  PYOPS_INLINE int64_t queries() const { return weights.size[1]; }
  PYOPS_INLINE int points() const { return int(weights.size[3]); }
};

inline bool has_adjacent_channels(const View& value) {
  return value.size[3] <= 1 || value.stride[3] == 1;
}

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);

}  // namespace pyops::deformable_attention
