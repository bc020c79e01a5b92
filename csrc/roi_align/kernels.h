// The RoIAlign kernels' interface. One level is the single-scale op.
#pragma once

#include "common/context.h"

namespace pyops::roi_align {

constexpr int kMaxLevels = 16;
constexpr int kMaxSamplingRatio = 1024;

struct Level {
  View map;  // [N, C, H, W]. Forward reads it, at any strides; backward writes it, densely.
  double scale;
  int octave;  // round(-log2(scale)): 2 for a map at stride 4.
};

struct Problem {
  Level level[kMaxLevels];
  int levels;
  View boxes;       // [K, 5]: batch index, x1, y1, x2, y2.
  View box_levels;  // [K], or absent: a box's area then chooses its level.
  View pooled;      // [K, C, bins, bins]. Forward writes it, densely; backward reads it.
  int sampling_ratio;
  bool aligned;
  double canonical_scale, canonical_level;

  PYOPS_INLINE int64_t images() const { return level[0].map.size[0]; }
  PYOPS_INLINE int box_count() const { return int(pooled.size[0]); }
  PYOPS_INLINE int channels() const { return int(pooled.size[1]); }
  PYOPS_INLINE int bins_y() const { return int(pooled.size[2]); }
  PYOPS_INLINE int bins_x() const { return int(pooled.size[3]); }
};

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);

// Calls f.operator()<In, Out>() with the element types of forward's maps and output.
template <class F>
void dispatch_forward(const Problem& problem, F&& f) {
  const DType dtype = problem.level[0].map.dtype;
  if (dtype == DType::UInt8 || dtype == DType::Bool) return f.template operator()<uint8_t, float>();
  dispatch_float(dtype, [&]<class T>() { f.template operator()<T, T>(); });
}

}  // namespace pyops::roi_align
