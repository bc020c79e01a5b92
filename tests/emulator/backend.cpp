// The backend of the emulated library: CUDA's kernels and latches, on CPU tensors.
#include "common/torch/backend.h"

namespace pyops::backend {

const char* const kNamespace = PYOPS_NAMESPACE;
const char* const kDispatchKey = "CPU";

void* current_stream(int) { return nullptr; }

// An element that no kernel writes is then NaN, or -1.
void prepare(void* data, int64_t bytes) {
  if (bytes > 0) memset(data, 0xff, bytes);
}

}  // namespace pyops::backend
