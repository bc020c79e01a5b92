// The interface of the kernels that resize whole-image mask logits, and never store the result.
#pragma once

#include "common/context.h"

namespace pyops::resize_masks {

// An axis is resized to `padded` pixels. Of those, `kept` from `offset` on are resized to the
// image's. With `padded` and `kept` equal to the image's side, the second resize changes nothing.
struct Crop {
  int padded, offset, kept;
};

// No kernel is called without masks or without pixels.
struct Problem {
  View masks;  // [N, C, h, w], at any strides. Results number them as n * C + c.
  View boxes;  // [N, C, 4], or absent. No pixel outside a mask's box is set.
  int height, width;
  Crop down, across;
  double threshold;

  PYOPS_INLINE int64_t count() const { return masks.size[0] * masks.size[1]; }
  PYOPS_INLINE int64_t pixels() const { return int64_t(height) * width; }
};

// `images` is [N, C, H, W] and contiguous.
void threshold_masks(const Problem& problem, bool* images, Context& context);

// The results are contiguous, with an entry for each mask.
struct Statistics {
  double stability_offset;
  int64_t* areas;
  float* boxes;
  void *mean_scores, *stability;  // In the masks' Acc type.
};

void measure_masks(const Problem& problem, const Statistics& statistics, Context& context);

// What a resized value goes through before it is multiplied by its mask's score.
enum class Activation { kSigmoid, kIdentity, kStep };

// The C masks of each of the N images compete for its pixels. The results are contiguous.
struct Merge {
  // The rows of an image's `areas`.
  enum Area { kAboveThreshold, kWon, kWonInside, kAreaKinds };

  View scores;  // [N, C].
  Activation activation;
  int64_t* indices;  // [N, H, W]: the winners.
  bool* inside;      // [N, H, W]: whether the winner is above the threshold.
  int64_t* areas;    // [N, kAreaKinds, C]. It starts as zeros.

  PYOPS_INLINE int64_t& area(int64_t image, Area kind, int mask) const {
    return areas[(image * kAreaKinds + kind) * scores.size[1] + mask];
  }
};

void merge_masks(const Problem& problem, const Merge& merge, Context& context);

}  // namespace pyops::resize_masks
