#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace pyops::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, or the next launch would report it again.
  std::string message = std::string("pyops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall pyops with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  } else if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the NVIDIA driver, or reinstall pyops with an nvcc no newer than it";
  }
  throw std::runtime_error(message);
}

}  // namespace pyops::cuda
