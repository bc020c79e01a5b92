// The gradient of one tile of logits that are not resized. Backward uses it, and so does a forward
// pass that writes the gradient as it goes.
#pragma once

#include "cross_entropy/cpu_pixels.h"

namespace pyops::cross_entropy {

// The tiles that a worker takes at a time.
constexpr int kTilesPerRun = 16;

// `gradients` has one for each of the tile's vectors. Each result is multiplied by `factor`.
template <class T, class A = Acc<T>>
void write_gradient(const Problem& problem, const cpu::Tile<A>& tile,
                    const Gradient<cpu::Vec<A>>* gradients, A factor);

}  // namespace pyops::cross_entropy
