// The few things that only nvcc can compile. The test emulator supplies its own version of this
// file, so kernels use no <<<>>> or __shared__ outside it, and inline PTX only under __CUDA_ARCH__.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace pyops::cuda {

template <class Params>
cudaError_t start_kernel(void (*kernel)(Params), dim3 grid, int threads, size_t shared_bytes,
                         cudaStream_t stream, const Params& params) {
  kernel<<<grid, threads, shared_bytes, stream>>>(params);
  return cudaGetLastError();
}

// The block's dynamic shared memory.
__device__ __forceinline__ char* shared_bytes() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Views memory as a type that is moved by one aligned instruction.
template <class Wide, class T>
__device__ __forceinline__ Wide* aligned_cast(T* pointer) {
  return reinterpret_cast<Wide*>(pointer);
}

// Writes to global memory in one instruction. The compiler splits a plain store of a vector
// wherever its elements come from different branches.
template <class Wide>
__device__ __forceinline__ void store_whole(Wide* target, const Wide& value) {
  using Words = std::conditional_t<sizeof(Wide) == 8, uint2, uint4>;
  Words words[sizeof(Wide) / sizeof(Words)];
  memcpy(words, &value, sizeof(Wide));
#pragma unroll
  for (size_t i = 0; i < sizeof(Wide) / sizeof(Words); ++i) {
    __stwb(reinterpret_cast<Words*>(target) + i, words[i]);
  }
}

}  // namespace pyops::cuda
