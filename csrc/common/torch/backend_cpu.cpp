#include <sys/mman.h>

#include "common/torch/backend.h"

namespace pyops::backend {

const char* const kNamespace = PYOPS_NAMESPACE;
const char* const kDispatchKey = "CPU";
const bool kAsynchronous = false;

void* current_stream(int) { return nullptr; }

Latch* open_latch(const char*, int, void*) {
  thread_local Latch latch;
  latch.state = Latch::kClear;
  return &latch;
}

void raise_latched(int, void*) {}

void raise_device_error(void*) {}

// Faulting a fresh output in 4 KB at a time costs more than most kernels' arithmetic.
void prepare([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t(2 * kHugePage)) return;
  const uintptr_t begin = ceil_div(uintptr_t(data), kHugePage) * kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only a hint.
#endif
}

}  // namespace pyops::backend
