// The RoIPool kernels' interface.
#pragma once

#include "common/context.h"

namespace pyops::roi_pool {

struct Problem {
  View map;     // [N, C, H, W]. Forward reads it. Backward writes it, contiguous or channels-last.
  View boxes;   // [K, 5].
  View pooled;  // [K, C, height, width]. Forward writes it, in either layout. Backward reads it.
  // [K, height, width, C]: each maximum's flat index in its plane, or -1. Backward checks them.
  int* sources;
  double scale;

  PYOPS_INLINE int bins() const { return int(pooled.size[2] * pooled.size[3]); }
  PYOPS_INLINE int* sources_of(int64_t box, int bin, int64_t channel) const {
    return sources + (box * bins() + bin) * pooled.size[1] + channel;
  }
};

void forward(const Problem& problem, Context& context);
void backward(const Problem& problem, Context& context);

}  // namespace pyops::roi_pool
