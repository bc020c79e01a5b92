// The arithmetic of merging masks, for host and device.
//
// A mask bids its score times its activation for each pixel, and the highest bid wins. Bounds on
// the bids in a tile show that most masks can win nothing there, and those are not resized.
#pragma once

#include "resize_masks/math.h"

namespace pyops::resize_masks {

// For scalars or vectors.
template <class V, class A>
PYOPS_INLINE V activate(Activation activation, V logit, A threshold) {
  if (activation == Activation::kSigmoid) return sigmoid(logit);
  if (activation == Activation::kIdentity) return logit;
  return logit > threshold ? V{} + 1 : V{};
}

// A pixel's winner and whether that is above the threshold there, in one number.
struct Claim {
  int bits;

  static PYOPS_INLINE Claim of(int mask, bool is_inside) { return {mask << 1 | int(is_inside)}; }
  PYOPS_INLINE int mask() const { return bits >> 1; }
  PYOPS_INLINE bool is_inside() const { return bits & 1; }
};

// The highest of the masks' lowest bids in a tile, and the first mask that makes it.
template <class A>
using Leader = Best<A, int>;

// What is known of a mask in a tile before it is resized.
template <class A>
struct Bidder {
  A score;
  Bounds<A> bids;
  bool may_be_inside;

  static PYOPS_INLINE Bidder of(Bounds<A> logits, A score, Activation activation, A threshold) {
    Bounds<A> levels{activate(activation, logits.low, threshold),
                     activate(activation, logits.high, threshold)};
    if (activation == Activation::kSigmoid) levels = levels.widened();
    const A first = score * levels.low, second = score * levels.high;
    const Bounds<A> bids = score < 0 ? Bounds<A>{second, first} : Bounds<A>{first, second};
    return {score, logits.are_known() && bids.are_known() ? bids : Bounds<A>::unknown(),
            logits.high > threshold};
  }

  // Whether this mask, number `index`, may win a pixel or has an area to be counted.
  PYOPS_INLINE bool matters(int index, Leader<A> leader) const {
    return may_be_inside || bids.high > leader.value ||
           (bids.high == leader.value && index <= leader.index);
  }
};

}  // namespace pyops::resize_masks
