// The latches through which CUDA kernels report wrong values.
#include <map>
#include <mutex>
#include <string_view>

#include "common/cuda/status.h"
#include "common/torch/backend.h"

namespace pyops::backend {
namespace {

std::mutex mutex;
// Never freed: a captured graph may write to a latch for as long as the process lives.
std::map<std::pair<int, std::string_view>, Latch*> latches;

Latch* allocate_latch() {
  // An op's first call may come during graph capture, which forbids allocation unless relaxed.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cuda::check(cudaThreadExchangeStreamCaptureMode(&mode));
  void* memory = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&memory, sizeof(Latch), cudaHostAllocMapped | cudaHostAllocPortable);
  cuda::check(cudaThreadExchangeStreamCaptureMode(&mode));
  cuda::check(status);
  return new (memory) Latch{};  // With unified addressing the device uses the same pointer.
}

}  // namespace

const bool kAsynchronous = true;

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  cuda::check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

Latch* latch(const char* op, int device) {
  const std::lock_guard lock(mutex);
  Latch*& latch = latches[{device, op}];
  if (!latch) latch = allocate_latch();
  return latch;
}

void raise_latched(int device) {
  const std::lock_guard lock(mutex);
  for (const auto& [key, latch] : latches) {
    if (key.first == device && latch) raise_if_set(key.second.data(), *latch);
  }
}

}  // namespace pyops::backend
