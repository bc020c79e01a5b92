// What differs between the CPU and CUDA libraries. The op.cpp files are compiled once; each
// library links them with one implementation of this header and one set of kernels.
#pragma once

#include "common/context.h"

namespace pyops::backend {

// Where the library's kernels are registered.
extern const char* const kNamespace;
extern const char* const kDispatchKey;

// Whether kernels return before they have run, so that a wrong value is raised by a later call.
extern const bool kAsynchronous;

void* current_stream(int device);
bool is_capturing(void* stream);

// The latch of one op on one device. `op` is a string literal.
Latch* latch(const char* op, int device);

// Raises the first wrong value still latched on `device` by any op.
void raise_latched(int device);

// Called with every fresh allocation, before a kernel writes to it.
void prepare(void* data, int64_t bytes);

}  // namespace pyops::backend

namespace pyops {

// Raises and clears the latch's wrong value, if it holds one.
void raise_if_set(const char* op, Latch& latch);

}  // namespace pyops
