// Sampling a pasted mask on CUDA, for the kernels that write it and for those that encode it.
#pragma once

#include "common/cuda/kernel.cuh"
#include "paste_masks/math.h"

namespace pyops::paste_masks {

// One thread computes the mask's placement, and shares it with the block through the start of
// shared memory.
template <class A>
__device__ __forceinline__ Placement<A> place_once(const Problem& problem, int64_t n) {
  Placement<A>* const shared = cuda::shared_memory<Placement<A>>();
  __syncthreads();  // The previous mask's placement may still be being read.
  if (threadIdx.x == 0) *shared = place<A>(problem, n);
  __syncthreads();
  return *shared;
}

// `row_value` for one column of pixels, with the addresses computed once. For a cell outside the
// mask it loads one inside and discards it, so that no load sits behind a branch.
template <class In>
class Column {
  using A = Acc<In>;

 public:
  __device__ __forceinline__ Column(const View& masks, int64_t n, Sample<A> across)
      : masks_(masks), fraction_(across.fraction) {
    cuda::unrolled<2>(2, [&](int k) {
      is_inside_[k] = unsigned(across.cell + k) < unsigned(masks.size[2]);
      cells_[k] = masks.at<In>(n, 0, is_inside_[k] ? across.cell + k : 0);
    });
  }

  __device__ __forceinline__ A operator[](unsigned row) const {
    const bool is_inside = row < unsigned(masks_.size[1]);
    const int64_t offset = (is_inside ? row : 0) * masks_.stride[1];
    const A left = A(cells_[0][offset]), right = A(cells_[1][offset]);
    return interpolate(is_inside && is_inside_[0] ? left : A(0),
                       is_inside && is_inside_[1] ? right : A(0), fraction_);
  }

 private:
  const View& masks_;
  A fraction_;
  const In* cells_[2];
  bool is_inside_[2];
};

// Calls f(probability) for the pixels of column x in `rows`, from the top. The whole warp must call
// it with the same 1 to 32 rows. Each lane computes one row's position, and shares it by shuffle.
// The mask is read once for each run of pixels that lie between the same two mask rows.
template <class In, class A, class F>
__device__ __forceinline__ void walk_column(const View& masks, int64_t n,
                                            const Placement<A>& placement, Range rows, int x, F f) {
  using namespace cuda;
  const Column<In> column(masks, n, placement.x.sample(x));
  const Sample<A> down = placement.y.sample(rows.begin + lane_index());
  const bool ends_run =
      __shfl_down_sync(kAllLanes, down.cell, 1) != down.cell || lane_index() == rows.size() - 1;
  unsigned run_ends = __ballot_sync(kAllLanes, ends_run && lane_index() < rows.size());
  for (int i = 0; run_ends; run_ends &= run_ends - 1) {
    const int cell = __shfl_sync(kAllLanes, down.cell, i), end = __ffs(run_ends);
    const A upper = column[cell], lower = column[cell + 1];
#pragma unroll 4
    for (; i < end; ++i) f(interpolate(upper, lower, __shfl_sync(kAllLanes, down.fraction, i)));
  }
}

}  // namespace pyops::paste_masks
