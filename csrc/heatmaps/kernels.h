// The heatmap kernels' interface. Maps are [N, K, H, W] at any strides, with H and W at least 1.
// The untyped pointers are to contiguous values of Acc<T>, for maps of type T.
#pragma once

#include "common/context.h"

namespace pyops::heatmaps {

enum class Refine { kNone, kGaussian, kQuarter, kDark, kUdp, kVitPose };

constexpr int kMaxBlurRadius = 15;
constexpr int kMaxBoxSide = 16384;
constexpr int kMaxPeaks = 1024;

struct Decode {
  View maps;
  Refine refine;
  int blur_radius;
  double blur_sigma;  // 0 selects the refinement's default.
  void *xy, *scores;
};
void decode(const Decode& problem, Context& context);

struct SoftArgmax {
  View maps;
  double temperature;
  void* moments;  // One Moments for each map: forward writes them, and backward reads them.
  void* xy;       // Forward.
  View upstream;  // Backward: [N, K, 2].
  View gradient;  // Backward: contiguous or channels-last.
};
void soft_argmax(const SoftArgmax& problem, Context& context);
void soft_argmax_backward(const SoftArgmax& problem, Context& context);

struct Keypoints {
  View maps;
  View rois;        // [N, 4].
  void* keypoints;  // [N, K, 3].
  void* scores;
};
void keypoints(const Keypoints& problem, Context& context);

struct Peaks {
  View maps;  // An image has at most 2^30 values.
  int count;  // The peaks wanted from each image.
  void *xy, *scores;
  int64_t* classes;
};
void peaks(const Peaks& problem, Context& context);

PYOPS_INLINE int64_t count_maps(const View& maps) { return maps.size[0] * maps.size[1]; }
PYOPS_INLINE int count_pixels(const View& maps) { return int(maps.size[2] * maps.size[3]); }
PYOPS_INLINE bool is_channels_last(const View& maps) {
  return maps.size[1] > 1 && maps.stride[1] == 1;
}

}  // namespace pyops::heatmaps
