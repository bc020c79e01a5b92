// The levels, as CUDA kernels see them.
#pragma once

#include "common/cuda/kernel.cuh"
#include "deformable_attention/math.h"

namespace pyops::deformable_attention {

// A few levels whose shapes the host knows travel in a kernel's parameters, which saves a launch.
// Any others are in device memory.
class LevelTable {
 public:
  // With `problem.shapes`, this starts a kernel that measures them, and reports wrong ones.
  LevelTable(const Problem& problem, Context& context);

  PYOPS_INLINE int size() const { return size_; }

  __device__ __forceinline__ Level operator[](int index) const {
    return stored_ ? stored_[index] : few_[index];
  }

  // Whether the shapes were wrong. Then no level has any cells.
  __device__ __forceinline__ bool refused() const { return refused_ && *refused_; }

  __device__ __forceinline__ int level_of_point(int point) const {
    return first_where({0, size_ - 1},
                       [&](int index) { return point < (*this)[index].points.end; });
  }

  __device__ __forceinline__ int level_of_cell(int cell) const {
    return first_where({1, size_}, [&](int index) { return cell < (*this)[index].start; }) - 1;
  }

 private:
  static constexpr int kFew = 8;

  Level few_[kFew]{};
  const Level* stored_ = nullptr;
  const bool* refused_ = nullptr;
  int size_;
};

}  // namespace pyops::deformable_attention
