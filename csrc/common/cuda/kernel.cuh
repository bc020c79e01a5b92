// What every CUDA kernel uses: launching, wide memory accesses, reductions and the latch.
#pragma once

#include "common/context.h"
#include "common/cuda/latch.h"
#include "common/cuda/platform.cuh"
#include "common/cuda/status.h"

namespace pyops::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int64_t kMaxGridX = 0x7fffffff;
constexpr int64_t kMaxGridY = 65535;
// Every GPU gives a block this much without opting in.
constexpr int kMaxSharedBytes = 48 * 1024;

// Starts `kernel` on the op's stream, unless there is no work. The grid is cut to CUDA's limits,
// so a kernel whose grid can pass them must stride over it.
template <class Params>
void launch(Context& context, void (*kernel)(Params), int64_t grid_x, int64_t grid_y, int threads,
            size_t shared_bytes, const Params& params) {
  if (grid_x == 0 || grid_y == 0) return;
  const dim3 grid(unsigned(std::min(grid_x, kMaxGridX)), unsigned(std::min(grid_y, kMaxGridY)));
  check(start_kernel(kernel, grid, threads, shared_bytes, static_cast<cudaStream_t>(context.stream),
                     params));
}

inline void fill_bytes(Context& context, void* data, int byte, size_t count) {
  if (count) check(cudaMemsetAsync(data, byte, count, static_cast<cudaStream_t>(context.stream)));
}

// Waits for the op's stream, and returns a value from the device.
template <class T>
T download(Context& context, const T* source) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  T value;
  check(cudaMemcpyAsync(&value, source, sizeof(T), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return value;
}

template <class T>
__device__ __forceinline__ T* shared_memory(int offset_bytes = 0) {
  return aligned_cast<T>(shared_bytes() + offset_bytes);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// N elements that move in accesses of up to 16 bytes.
template <class T, int N = 16 / sizeof(T)>
struct alignas(std::min<size_t>(16, N * sizeof(T))) Vector {
  static constexpr int kSize = N;
  T item[N];
};

template <int N, class T>
__device__ __forceinline__ Vector<T, N> load_vector(const T* source) {
  return *aligned_cast<const Vector<T, N>>(source);
}

// `target` must be in global memory.
template <int N, class T>
__device__ __forceinline__ void store_vector(T* target, const Vector<T, N>& vector) {
  store_whole(aligned_cast<Vector<T, N>>(target), vector);
}

// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift (Granlund and Montgomery,
// 1994). A GPU has no integer divider, and emulates one in about twenty instructions. Constructing
// a Divisor costs more than that, so do it on the host or outside the loop.
class Divisor {
 public:
  struct Parts {
    int quotient, remainder;
  };

  PYOPS_INLINE explicit Divisor(int64_t divisor) : divisor_(int(std::max<int64_t>(divisor, 1))) {
    while (int64_t(1) << shift_ < divisor_) ++shift_;
    factor_ = unsigned((((uint64_t(1) << shift_) - divisor_) << 32) / divisor_ + 1);
  }

  PYOPS_INLINE Parts operator()(int number) const {
    const int quotient =
        int((unsigned(uint64_t(unsigned(number)) * factor_ >> 32) + number) >> shift_);
    return {quotient, number - quotient * divisor_};
  }

 private:
  int divisor_, shift_ = 0;
  unsigned factor_;
};

// Whether every pixel of a [N, C, H, W] view can be accessed as vectors of N channels.
template <class T, int N>
PYOPS_INLINE bool has_channel_vectors(const View& view) {
  bool ok = view.stride[1] == 1 && view.size[1] % N == 0 &&
            reinterpret_cast<uintptr_t>(view.data) % alignof(Vector<T, N>) == 0;
  for (int dim = 0; dim < 4; ++dim)
    ok &= dim == 1 || view.size[dim] == 1 || view.stride[dim] % N == 0;
  return ok;
}

// Combines the lanes' values in a fixed order. Every lane gets the result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ __forceinline__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a < b ? b : a; });
}

// Sums over the block in a fixed order. Only thread 0 gets the result. It overwrites the first
// kBlockSumBytes of shared memory.
constexpr int kBlockSumBytes = kWarp * sizeof(double);
__device__ __forceinline__ double block_sum(double value) {
  double* const warp_sums = shared_memory<double>();
  value = warp_sum(value);
  __syncthreads();  // Other warps may still be reading this memory.
  if (lane_index() == 0) warp_sums[warp_index()] = value;
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < int(blockDim.x) / kWarp; ++warp)
    value += warp_sums[warp];
  return value;
}

// Calls f(0) to f(count - 1), unrolled to N so that f can index arrays in registers.
template <int N, class F>
__device__ __forceinline__ void unrolled(int count, F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) f(i);
  }
}

// Records `wrong` unless the latch already holds a value.
__device__ __forceinline__ void report(Latch* latch, const WrongValue& wrong) {
  if (atomicCAS(&latch->state, int(Latch::kClear), int(Latch::kSet)) != Latch::kClear) return;
  Latch* const host = static_cast<DeviceLatch*>(latch)->host;
  host->wrong = wrong;
  __threadfence_system();  // The host must not see the state before the value.
  *static_cast<volatile int*>(&host->state) = Latch::kSet;
}

}  // namespace pyops::cuda
