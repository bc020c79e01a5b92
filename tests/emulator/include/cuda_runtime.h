// As much of CUDA as pyops' kernels use, for a host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

// The runtime. Device memory is host memory, and a stream's work is done at once.

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInsufficientDriver,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorNotReady,
  cudaErrorAssert,
  cudaErrorStreamCaptureInvalidated,
  cudaErrorStreamCaptureUnsupported,
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };
using cudaStream_t = struct Stream*;
#define cudaStreamPerThread reinterpret_cast<cudaStream_t>(2)

namespace emulator {

// Tests put the ops' stream into a state through the environment.
inline bool stream_is(std::string_view state) {
  const char* const current = getenv("PYOPS_EMULATED_STREAM");
  return current && current == state;
}

inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// A capture forbids waiting for its own stream. Relaxed mode allows the other unsafe calls.
inline cudaError_t unsafe_call(bool on_ops_stream) {
  const bool forbidden = on_ops_stream || capture_mode != cudaStreamCaptureModeRelaxed;
  return forbidden && stream_is("capturing") ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

}  // namespace emulator

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
      return "the driver is too old";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorStreamCaptureInvalidated:
      return "a previous error during capture";
    case cudaErrorStreamCaptureUnsupported:
      return "not permitted during capture";
    default:
      return emulator::last_failure();
  }
}
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, emulator::capture_mode);
  return cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  if (emulator::stream_is("capturing")) *status = cudaStreamCaptureStatusActive;
  if (emulator::stream_is("invalidated")) *status = cudaStreamCaptureStatusInvalidated;
  return emulator::stream_is("old driver") ? cudaErrorInsufficientDriver : cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (emulator::stream_is("asserted")) return cudaErrorAssert;
  return emulator::unsafe_call(stream != cudaStreamPerThread);
}
inline cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return emulator::stream_is("busy") ? cudaErrorNotReady : cudaStreamSynchronize(stream);
}
inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = memset(operator new(bytes), 0xff, bytes);
  return emulator::unsafe_call(false);
}
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t count, cudaStream_t) {
  memset(data, byte, count);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t count, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(target, source, count);
  return cudaSuccess;
}

// Barriers and exchanges between threads.

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulator::meet_block(vote, line);
}
inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(false, line); }
inline void __syncwarp(unsigned mask = ~0u) {
  emulator::meet_warp(emulator::Exchange::kNothing, mask, 0);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::meet_warp(emulator::Exchange::kBallot, mask, vote != 0);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::meet_warp(emulator::Exchange::kShuffle, mask, bits, lane & 31);
  memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) == mask; }

// Bits and bytes.

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) >> (shift & 31));
}

// Memory.

inline void __threadfence_system() {}

// One thread runs at a time, so every update is atomic. Floating-point atomics are left out on
// purpose: their order would change the result.

template <std::integral T>
T atomicCAS(T* address, T expected, T value) {
  return std::exchange(*address, T(*address == expected ? value : *address));
}
template <std::integral T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
template <std::integral T>
T atomicMin(T* address, T value) {
  return std::exchange(*address, T(std::min(*address, value)));
}
template <std::integral T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, T(std::max(*address, value)));
}
