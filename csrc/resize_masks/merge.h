// The arithmetic of merging masks, for host and device.
//
// A mask bids its score times its activation for each pixel, and the highest bid wins. Bounds on
// the bids in a tile show that most masks can win nothing there, and those are not resized. The
// others bid in the order of their upper bounds, so that the first few often rule out the rest.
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

// A pixel's best bid so far and the bits of its Claim, for scalars or vectors. As in torch, the
// first mask wins a tie and NaN is highest. Only masks that may bid NaN must come in their own
// order.
template <class V, class I>
struct TopBid {
  V value;
  I claim;

  template <class A>
  static PYOPS_INLINE TopBid none() {
    return {splat<V>(-kInfinity<A>), I{} + std::numeric_limits<int>::max()};
  }

  PYOPS_INLINE void offer(V bid, I bidder) {
    const auto is_higher = (!(bid <= value)) & (value == value);
    const auto wins = is_higher | ((bid == value) & (bidder < claim));
    value = wins ? bid : value;
    claim = wins ? bidder : claim;
  }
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

  // The same, once no pixel's best bid is below `floor`.
  PYOPS_INLINE bool matters_above(A floor) const { return may_be_inside || bids.high >= floor; }

  // Whether this mask, number `index`, bids before another. Unknown bounds come first, in order.
  PYOPS_INLINE bool precedes(int index, const Bidder& other, int other_index) const {
    return bids.high > other.bids.high || (bids.high == other.bids.high && index < other_index);
  }
};

}  // namespace pyops::resize_masks
