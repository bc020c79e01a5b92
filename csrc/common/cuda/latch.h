// The latch as CUDA kernels see it.
#pragma once

#include "common/context.h"

namespace pyops::cuda {

// This latch is in device memory, where an atomic on its state elects the one thread that reports.
// Atomics on mapped host memory would cross the bus one at a time, and the host would not see them
// as atomic.
struct DeviceLatch : Latch {
  Latch* host;  // In mapped memory, which the host polls without synchronising.
};

}  // namespace pyops::cuda
