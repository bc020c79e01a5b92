// What differs between the CPU and CUDA libraries. The op.cpp files are compiled once; each
// library links them with one implementation of this header and one set of kernels.
#pragma once

#include <string>

#include "common/context.h"

namespace pyops::backend {

// Where the library's kernels are registered.
extern const char* const kNamespace;
extern const char* const kDispatchKey;

// Whether kernels return before they have run, so that a wrong value is raised by a later call.
extern const bool kAsynchronous;

void* current_stream(int device);

// The latch of one op on the current device. `op` is a string literal. Outside graph capture, it
// first raises the wrong value that an earlier call has left there.
Latch* open_latch(const char* op, int device, void* stream);

// Raises the first wrong value still latched on the current device by any op.
void raise_latched(int device, void* stream);

// Raises the error, if there is one, that makes all work on `stream` fail.
void raise_device_error(void* stream);

// Called with every fresh allocation, before a kernel writes to it.
void prepare(void* data, int64_t bytes);

}  // namespace pyops::backend

namespace pyops {

// What is wrong, as it follows the op's name in an error.
std::string describe(const WrongValue& wrong);

[[noreturn]] void raise_wrong_value(const char* op, const WrongValue& wrong);

}  // namespace pyops
