// The latch as CUDA kernels see it.
#pragma once

#include "common/context.h"

namespace pyops::cuda {

// It lives in device memory, where its state elects one thread to report. Atomics on mapped memory
// would cross the bus one at a time, and are not atomic for the host.
struct DeviceLatch : Latch {
  Latch* host;  // In mapped memory, which the host polls without synchronising.
};

}  // namespace pyops::cuda
