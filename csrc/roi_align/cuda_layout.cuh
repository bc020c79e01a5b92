// Addressing and layout helpers for RoIAlign's CUDA kernels.
#pragma once

#include "common/context.h"

namespace pyops::roi_align {

// An offset in bytes saves the shift that indexing by elements costs at each access.
template <class T>
PYOPS_INLINE const T* add_bytes(const T* pointer, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) + bytes);
}

// Copies a floating [N, C, H, W] view of any strides into dense channels-last scratch memory. Zeros
// pad the channels to a multiple of `vector_size`.
View channels_last_copy(const View& source, int vector_size, Context& context);

}  // namespace pyops::roi_align
