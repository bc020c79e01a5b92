#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <exception>
#include <mutex>

#include "common/cpu/parallel.h"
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

namespace pyops::cpu {

int max_workers() { return torch::stable::get_num_threads(); }

void run_workers(int workers, const std::function<void(int)>& work) {
  if (workers <= 1) return work(0);
  // An exception loses its type and message where it crosses torch's C interface.
  std::exception_ptr failure;
  std::mutex mutex;
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    try {
      for (int64_t worker = begin; worker < end; ++worker) work(worker);
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pyops::cpu
