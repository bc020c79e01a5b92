// The loss of one batch and its derivative, for host and device.
#pragma once

#include "loss_from_sums/kernels.h"

namespace pyops::loss_from_sums {

using enum class_sums::Sum;

// One class of one image, or of the whole batch.
struct Term {
  double sums[kSums];
  double class_weight, dice_weight;
  double dice, by_intersection, by_predicted;  // The Dice loss, and its derivatives.

  // The Tversky index is (2 I + smooth) / (2 I + 2 alpha (P - I) + 2 beta (T - I) + smooth).
  PYOPS_INLINE void score(const Problem& problem, int64_t c) {
    const double per_intersection = 2 * (1 - problem.alpha - problem.beta);
    const double numerator = 2 * sums[kIntersection] + problem.smooth;
    const double denominator = per_intersection * sums[kIntersection] +
                               2 * problem.alpha * sums[kPredicted] +
                               2 * problem.beta * sums[kTarget] + problem.smooth;
    // Nothing predicted of an absent class is a perfect score. Below this the derivative would
    // overflow float32.
    constexpr double kNothing = 1e-30;
    const double reciprocal = denominator < kNothing ? 0 : 1 / denominator;
    const double index = numerator * reciprocal;
    dice = denominator < kNothing && sums[kTarget] == 0 ? 0 : 1 - index;
    by_intersection = (per_intersection * index - 2) * reciprocal;
    by_predicted = 2 * problem.alpha * index * reciprocal;
    const bool is_left_out =
        (problem.skips_absent && sums[kTarget] == 0) || (c == 0 && !problem.includes_background);
    dice_weight = is_left_out ? 0 : class_weight;
  }
};

// The numerators and denominators of the two means.
struct Totals {
  double dice, dice_weights, loss, loss_weights;
};

// A team of `threads` threads computes one batch. add_up(totals) gives each the sum of all theirs.
template <class A, class AddUp>
PYOPS_INLINE void compute_batch(const Problem& problem, int64_t batch, int thread, int threads,
                                AddUp add_up) {
  const int64_t per_image = problem.classes * kSums, start = batch * problem.images * per_image;
  const A* const sums = static_cast<const A*>(problem.sums) + start;
  const A* const weights = static_cast<const A*>(problem.weight);
  const int64_t terms = (problem.per_image ? problem.images : 1) * problem.classes;
  const int64_t images_per_term = problem.per_image ? 1 : problem.images;
  const auto term_at = [&](int64_t index) {
    Term term{};
    for (int64_t n = 0; n < images_per_term; ++n) {
      for (int k = 0; k < kSums; ++k) term.sums[k] += sums[n * per_image + index * kSums + k];
    }
    const int64_t c = index % problem.classes;
    term.class_weight = weights ? weights[c] : 1;
    if (problem.with_dice) term.score(problem, c);
    return term;
  };

  // A term of weight 0 is multiplied too, so that the NaN from a wrong label reaches the loss.
  Totals totals{};
  for (int64_t index = thread; index < terms; index += threads) {
    const Term term = term_at(index);
    totals.dice += term.dice_weight * term.dice, totals.dice_weights += term.dice_weight;
    totals.loss += term.class_weight * term.sums[kLoss];
    totals.loss_weights += term.class_weight * term.sums[kWeight];
  }
  totals = add_up(totals);

  // A mean over nothing is 0.
  const auto reciprocal = [](double x) { return x == 0 ? 0 : 1 / x; };
  const double dice_scale = reciprocal(totals.dice_weights);
  const double loss_scale =
      problem.cross_entropy * (problem.is_mean ? reciprocal(totals.loss_weights) : 1);
  if (thread == 0) {
    static_cast<A*>(problem.loss)[batch] = A(dice_scale * totals.dice + loss_scale * totals.loss);
  }
  for (int64_t index = thread; index < terms; index += threads) {
    const Term term = term_at(index);
    for (int64_t n = 0; n < images_per_term; ++n) {
      A* const out = static_cast<A*>(problem.derivative) + start + n * per_image + index * kSums;
      out[kIntersection] = A(dice_scale * term.dice_weight * term.by_intersection);
      out[kPredicted] = A(dice_scale * term.dice_weight * term.by_predicted);
      out[kLoss] = A(loss_scale * term.class_weight);
      out[kTarget] = out[kWeight] = 0;  // They do not depend on the logits.
    }
  }
}

}  // namespace pyops::loss_from_sums
