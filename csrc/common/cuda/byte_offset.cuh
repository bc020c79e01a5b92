// Addresses from offsets that are already in bytes.
#pragma once

#include "common/cuda/kernel.cuh"

namespace pyops::cuda {

// Indexing by elements costs a 64-bit shift at each access. An offset in bytes is scaled once,
// outside the loop.
template <class T>
__device__ __forceinline__ const T* add_bytes(const T* pointer, uint64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) + bytes);
}

}  // namespace pyops::cuda
