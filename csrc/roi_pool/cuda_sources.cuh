// The order in which the CUDA kernels keep `sources`.
#pragma once

#include "roi_pool/kernels.h"

namespace pyops::roi_pool {

// Where one bin's sources start. They are [box][bin][channel].
PYOPS_INLINE int64_t source_offset(const Problem& problem, int64_t box, int bin) {
  return (box * problem.bins() + bin) * problem.pooled.size[1];
}

}  // namespace pyops::roi_pool
