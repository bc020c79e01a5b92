// What RoIAlign's CUDA kernels share to get at their tensors: addresses, and a change of layout.
#pragma once

#include "common/context.h"

namespace pyops::roi_align {

// An offset in bytes saves the shift that each offset in elements costs.
template <class T>
PYOPS_INLINE const T* add_bytes(const T* pointer, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) + bytes);
}

// Copies a floating [N, C, H, W] view of any strides into dense channels-last scratch memory. Zeros
// pad the channels to a multiple of `vector_size`.
View channels_last_copy(const View& source, int vector_size, Context& context);

}  // namespace pyops::roi_align
