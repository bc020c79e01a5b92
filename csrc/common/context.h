// What a kernel gets from the op that calls it, free of torch headers.
#pragma once

#include "common/arithmetic.h"

namespace pyops {

// A value that is out of range for what it indexes.
struct WrongValue {
  enum Kind : int {
    kBatchIndex,
    kLevel,
    kTarget,
    kPrediction,
    kBoxSide,
    kLevelSide,
    kLevelStart,
    kLevelCells
  };

  Kind kind;
  int64_t position;
  double value;
  int64_t limit;  // Where the right values end, or the one right value.
};

// Holds the first wrong value that a kernel meets. On CUDA, kernels are given a
// cuda::DeviceLatch, which passes the value on to one in host memory.
struct Latch {
  enum State : int { kClear, kWriting, kSet };

  int state;
  WrongValue wrong;
};

class Context {
 public:
  // Uninitialised memory on the op's device, aligned to 64 bytes, valid until the op returns.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  void* stream = nullptr;  // CUDA only.
  Latch* latch = nullptr;  // Null in backward, which never reports.

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace pyops
