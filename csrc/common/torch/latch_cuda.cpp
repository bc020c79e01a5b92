// How errors on a GPU reach the host: wrong values through latches, and CUDA's through the stream.
#include "common/cuda/latch.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

#include "common/cuda/status.h"
#include "common/torch/backend.h"

namespace pyops::backend {
namespace {

// A graph capture in any thread forbids allocating and waiting, except to a thread in relaxed mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuda::check(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaStreamCaptureStatus capture_status(void* stream) {
  cudaStreamCaptureStatus status;
  cuda::check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status;
}

// Never freed: a captured graph may report to it for as long as the process lives.
struct LatchPair {
  Latch* host;
  cuda::DeviceLatch* device;

  // Lets kernels elect a reporter, once the work on `stream` is done. It waits for that, so that a
  // kernel started next on any stream can report.
  void arm(cudaStream_t stream) const {
    const RelaxedCapture relaxed;
    const cuda::DeviceLatch clear{{}, host};
    cuda::check(cudaMemcpyAsync(device, &clear, sizeof(clear), cudaMemcpyHostToDevice, stream));
    cuda::check(cudaStreamSynchronize(stream));
  }

  void raise_if_set(const char* op, void* stream) const {
    const std::atomic_ref state(host->state);
    if (state.load() != Latch::kSet) return;
    if (state.exchange(Latch::kClear) != Latch::kSet) return;  // Another thread raises it.
    const WrongValue wrong = host->wrong;  // No kernel writes here until the latch is armed.
    // The kernel that reported may still be running, and must not report again.
    arm(static_cast<cudaStream_t>(stream));
    raise_wrong_value(op, wrong);
  }
};

// On the current device.
LatchPair allocate_latch() {
  const RelaxedCapture relaxed;
  void *host, *device;
  cuda::check(cudaHostAlloc(&host, sizeof(Latch), cudaHostAllocMapped | cudaHostAllocPortable));
  cuda::check(cudaMalloc(&device, sizeof(cuda::DeviceLatch)));
  // With unified addressing the device uses the host's pointer.
  const LatchPair pair{new (host) Latch{}, static_cast<cuda::DeviceLatch*>(device)};
  pair.arm(cudaStreamPerThread);  // The op's own stream may be capturing.
  return pair;
}

// Guards `latches`. Never wait for a GPU while holding it: the GPU's work may depend on another
// thread's next call.
std::mutex mutex;
std::map<std::pair<int, std::string_view>, LatchPair> latches;

LatchPair latch_of(const char* op, int device) {
  std::unique_lock lock(mutex);
  if (const auto found = latches.find({device, op}); found != latches.end()) return found->second;
  lock.unlock();
  const LatchPair fresh = allocate_latch();
  lock.lock();
  return latches.try_emplace({device, op}, fresh).first->second;
}

}  // namespace

const bool kAsynchronous = true;

Latch* open_latch(const char* op, int device, void* stream) {
  const LatchPair pair = latch_of(op, device);
  if (capture_status(stream) == cudaStreamCaptureStatusNone) pair.raise_if_set(op, stream);
  return pair.device;
}

void raise_latched(int device, void* stream) {
  std::unique_lock lock(mutex);
  const auto all = latches;
  lock.unlock();
  for (const auto& [key, pair] : all) {
    if (key.first == device) pair.raise_if_set(key.second.data(), stream);
  }
}

void raise_device_error(void* stream) {
  const cudaStreamCaptureStatus capture = capture_status(stream);
  if (capture == cudaStreamCaptureStatusInvalidated) cuda::check(cudaErrorStreamCaptureInvalidated);
  if (capture == cudaStreamCaptureStatusActive) return;  // A query would invalidate it.
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaStreamQuery(static_cast<cudaStream_t>(stream));
  if (status != cudaErrorNotReady) return cuda::check(status);
  cudaGetLastError();  // Clears the error, or the next launch would report it.
}

}  // namespace pyops::backend
