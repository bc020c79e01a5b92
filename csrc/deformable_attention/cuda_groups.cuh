// Groups of eight lanes, each of which computes one weighted sum of rows.
//
// A group reads a slab of 32 channels in one access, which is a whole cache line of float32. Longer
// rows are taken a slab at a time. The lanes alternate between two jobs. First each works out terms
// of its own, a row and a weight, and shares them. Then each adds all the group's terms for its own
// channels. So no lane repeats another's geometry.
#pragma once

#include "deformable_attention/cuda_rows.cuh"

namespace pyops::deformable_attention {

constexpr int kGroupSize = 8;
constexpr int kSlabChannels = kGroupSize * kLaneChannels;
constexpr int kBlockGroups = 32;
constexpr int kBlockThreads = kBlockGroups * kGroupSize;
constexpr int kTaps = 4;

// The blocks that share an SM, which sets the limit on registers. Doubles need twice as many.
template <class T>
constexpr int blocks_per_sm(int for_floats) {
  return sizeof(T) == 8 ? for_floats / 2 : for_floats;
}

// Among the groups along the grid's x.
__device__ __forceinline__ int group_index() {
  return blockIdx.x * kBlockGroups + threadIdx.x / kGroupSize;
}

__device__ __forceinline__ int member_index() { return threadIdx.x % kGroupSize; }

// The group's part of shared memory.
template <class Shared>
__device__ __forceinline__ Shared& group_memory() {
  return cuda::shared_memory<Shared>()[threadIdx.x / kGroupSize];
}

template <class T>
using PerTap = cuda::Vector<T, kTaps>;

// One group's terms in shared memory, in slots of four. A term with kNoRow has a weight of zero.
template <class A>
struct SharedTerms {
  PerTap<int> rows[kGroupSize];
  PerTap<A> weights[kGroupSize];
  char padding[16];  // Puts a warp's groups on different banks.
};

// The slots whose rows a lane loads before it uses any.
constexpr int kSlotsInFlight = 2;

// Adds the terms of kSlotsInFlight slots to `sums`, in order.
template <class T, class A>
__device__ __forceinline__ void add_slots(const SharedTerms<A>& terms, int first_slot,
                                          const Rows<T>& rows, Channels<A>& sums) {
  LoadedChannels<T> loaded[kSlotsInFlight][kTaps];
#pragma unroll
  for (int i = 0; i < kSlotsInFlight; ++i) {
    const PerTap<int> indices = terms.rows[first_slot + i];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) loaded[i][tap] = rows[indices.item[tap]];
  }
#pragma unroll
  for (int i = 0; i < kSlotsInFlight; ++i) {
    const PerTap<A> weights = terms.weights[first_slot + i];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) add_row(sums, weights.item[tap], loaded[i][tap]);
  }
}

// Starts `groups` groups for each head in `params.heads`. Each has a `Shared` of shared memory.
template <class Shared, class Params>
void launch_groups(Context& context, void (*kernel)(Params), int64_t groups, const Params& params) {
  cuda::launch(context, kernel, ceil_div(groups, kBlockGroups), params.heads.size(), kBlockThreads,
               kBlockGroups * sizeof(Shared), params);
}

}  // namespace pyops::deformable_attention
