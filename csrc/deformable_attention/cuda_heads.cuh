// Each head of each image is a problem of its own. They lie along the y axis of every grid.
#pragma once

#include "common/cuda/kernel.cuh"
#include "deformable_attention/kernels.h"

namespace pyops::deformable_attention {

struct Head {
  int64_t image;
  int head;
};

// The heads of one launch. They are consecutive in [N, heads], and scratch memory has a part for
// each at the index `blockIdx.y`.
class HeadBatch {
 public:
  HeadBatch(const Problem& problem, int64_t first, int size)
      : by_heads_(problem.heads()),
        first_{first / problem.heads(), int(first % problem.heads())},
        size_(size) {}

  int size() const { return size_; }

  __device__ __forceinline__ Head head_of_block() const {
    const auto [image, head] = by_heads_(first_.head + blockIdx.y);
    return {first_.image + image, head};
  }

 private:
  cuda::Divisor by_heads_;
  Head first_;
  int size_;
};

// The size of the fewest even batches of at most `limit` heads.
inline int head_batch_size(const Problem& problem, int64_t limit = cuda::kMaxGridY) {
  const int64_t heads = problem.images() * problem.heads();
  return int(ceil_div(heads, ceil_div(heads, std::clamp<int64_t>(limit, 1, cuda::kMaxGridY))));
}

template <class F>
void for_each_batch(const Problem& problem, int batch_size, F f) {
  const int64_t heads = problem.images() * problem.heads();
  for (int64_t first = 0; first < heads; first += batch_size) {
    f(HeadBatch(problem, first, int(std::min<int64_t>(batch_size, heads - first))));
  }
}

}  // namespace pyops::deformable_attention
