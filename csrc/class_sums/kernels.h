// The interface of the kernels that sum, for each class of each image, what the Dice loss and the
// binary cross-entropy are made of. csrc/loss_from_sums turns these sums into a loss.
#pragma once

#include "common/logits.h"

namespace pyops::class_sums {

// The sums over an image's pixels, for probabilities p and targets t. Ignored pixels add nothing.
enum Sum {
  kIntersection,  // Of p * t.
  kPredicted,     // Of p.
  kTarget,        // Of t.
  kLoss,          // Of the cross-entropy. Under a softmax a pixel's loss goes to its label's class.
  kWeight,        // Of the weights of the pixels that are in kLoss.
  kSums
};

enum class Overlap {
  kNone,     // The first three sums are not wanted.
  kProduct,  // They are as above.
  kMinimum,  // The intersection is of min(p, t), which differs only for soft targets.
  kSquared,  // kPredicted and kTarget are of squares.
};

// "Acc" is Acc<T>, for logits of type T. A map is [N, C, height, width] like resized logits, or has
// one channel at stride 0. Its dtype is T, Acc, int64, uint8 or bool.
struct Problem {
  Logits logits;
  View target;          // A map.
  View pixel_weight;    // A map, or absent. Sigmoid only.
  View pos_weight;      // [C] of Acc, contiguous, or absent. Sigmoid only.
  bool softmax;         // Otherwise each logit has its own sigmoid.
  bool has_indices;     // Whether the target has class numbers, rather than probabilities.
  double ignore_index;  // NaN if there is none.
  Overlap overlap;
  bool with_loss;
  double gamma;
  double positive_share, negative_share;  // The focal loss's alpha and 1 - alpha, or 1 and 1.
  // Whether the focal loss takes the probability of a soft target to be exp(-cross-entropy), rather
  // than p * t + (1 - p) * (1 - t).
  bool focal_from_loss;

  // Forward writes one of these two, and backward reads the upstream gradient of one.
  View sums;    // [N, C, kSums] of Acc, contiguous.
  View losses;  // A map of Acc, with each logit's cross-entropy. Sigmoid only.

  View gradient;  // Contiguous or channels-last.
};

// These need at least one pixel.
void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);
void backward_resized(const Problem& problem, Context& context);

// Sets every byte to 0.
void clear(void* data, int64_t bytes, Context& context);

}  // namespace pyops::class_sums
