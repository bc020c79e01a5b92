// The RoIPool kernels' interface.
#pragma once

#include "common/context.h"

namespace pyops::roi_pool {

struct Problem {
  View map;     // [N, C, H, W]. Forward reads it. Backward writes it, contiguous or channels-last.
  View boxes;   // [K, 5].
  View pooled;  // [K, C, height, width]. Forward writes it, in either layout. Backward reads it.
  // The argmax of each output: its flat index in the plane, or -1. They are stored box by box, so
  // that vmap can split them. Each backend chooses the order within a box. Backward does not trust
  // the values. Null if no backward follows.
  int* sources;
  double scale;

  PYOPS_INLINE int bins() const { return int(pooled.size[2] * pooled.size[3]); }
};

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);

}  // namespace pyops::roi_pool
