// A block's list of the best peaks that it has seen.
#pragma once

#include "common/cuda/kernel.cuh"
#include "heatmaps/peak.h"

namespace pyops::heatmaps {

// Thread t holds the peak of rank t. New peaks wait in shared memory until it is full, and are then
// sorted and merged in by bitonic networks. The last one wanted is a bar that later ones must pass.
// The whole block calls each method.
template <class A>
class Shortlist {
 public:
  static size_t shared_bytes(int threads) { return (threads + 1) * sizeof(Peak<A>); }

  // The block has a power of two of threads, at least `wanted`.
  __device__ __forceinline__ Shortlist(Peak<A>* memory, int wanted)
      : waiting_(memory),
        count_(&memory[blockDim.x].index),
        wanted_(wanted),
        ranks_(network_size(wanted)),
        capacity_(std::min<int>(std::max(2 * ranks_, +kMinCapacity), blockDim.x)) {
    if (threadIdx.x == 0) *count_ = 0;
    __syncthreads();
  }

  // This thread's, as of the last flush. It is Peak::none() past the wanted ranks.
  __device__ __forceinline__ Peak<A> own() const {
    return int(threadIdx.x) < wanted_ ? own_ : Peak<A>::none();
  }
  __device__ __forceinline__ bool passes(const Peak<A>& peak) const { return peak < bar_; }

  // Sets a first bar from each thread's best two candidates, so that few of the rest need sorting.
  __device__ __forceinline__ void set_bar(const Peak<A>& first, const Peak<A>& second) {
    // A bar near the end of the sorted ones would be too low. Each second stands for two peaks.
    const bool uses_seconds = 2 * wanted_ > capacity_;
    Peak<A> best = uses_seconds ? second : first;
    publish(best);
    for (int i = threadIdx.x + capacity_; i < int(blockDim.x); i += capacity_) {
      best = waiting_[i] < best ? waiting_[i] : best;
    }
    publish(sort(best, capacity_));
    bar_ = waiting_[uses_seconds ? (wanted_ + 1) / 2 : wanted_];
    __syncthreads();
  }

  // Takes those of each thread's candidates that pass the bar.
  template <int N>
  __device__ __forceinline__ void add(Peak<A> (&candidates)[N]) {
    while (true) {
      bool is_full = false;
      cuda::unrolled<N>(N, [&](int i) {
        if (is_full || !passes(candidates[i])) return;
        const int slot = atomicAdd(count_, 1);
        is_full = slot >= capacity_;
        if (!is_full) waiting_[slot] = candidates[i], candidates[i] = Peak<A>::none();
      });
      if (!__syncthreads_or(is_full)) return;
      flush();
    }
  }

  // Merges the waiting peaks in, and raises the bar.
  __device__ __forceinline__ void flush() {
    const int count = std::min(*count_, capacity_), rank = threadIdx.x;
    if (!__syncthreads_or(count)) return;
    if (rank == 0) *count_ = 0;
    publish(sort(rank < count ? waiting_[rank] : Peak<A>::none(), network_size(count)));
    // The better of each rank and its mirror among the new ones is a bitonic sequence of the best.
    if (const int mirror = ranks_ - 1 - rank; mirror >= 0 && mirror < count) {
      own_ = waiting_[mirror] < own_ ? waiting_[mirror] : own_;
    }
    own_ = merge(own_, ranks_, ranks_);
    publish(own_);
    bar_ = waiting_[wanted_ - 1] < bar_ ? waiting_[wanted_ - 1] : bar_;
    __syncthreads();
  }

 private:
  static constexpr int kMinCapacity = 256;

  // A power of two of whole warps.
  static __device__ __forceinline__ int network_size(int peaks) {
    return 1 << (32 - __clz(std::max(peaks, +cuda::kWarp) - 1));
  }

  // Lets every thread read each one's `peak` from `waiting_`.
  __device__ __forceinline__ void publish(const Peak<A>& peak) const {
    __syncthreads();
    waiting_[threadIdx.x] = peak;
    __syncthreads();
  }

  // One step of a network: what this thread keeps of its peak and that from `distance` away. Runs
  // are sorted in alternate directions.
  static __device__ __forceinline__ Peak<A> keep(const Peak<A>& peak, const Peak<A>& other,
                                                 int distance, int run) {
    const bool keeps_worse = (threadIdx.x & run ? ~threadIdx.x : threadIdx.x) & distance;
    return (other < peak) != keeps_worse ? other : peak;
  }

  // The steps of `merge` that stay within a warp, from `first_distance` down.
  static __device__ __forceinline__ Peak<A> merge_lanes(Peak<A> peak, int first_distance, int run) {
    PYOPS_UNROLL
    for (int distance = cuda::kWarp / 2; distance > 0; distance /= 2) {
      if (distance > first_distance) continue;
      const Peak<A> other{__shfl_xor_sync(cuda::kAllLanes, peak.score, distance),
                          __shfl_xor_sync(cuda::kAllLanes, peak.index, distance)};
      peak = keep(peak, other, distance, run);
    }
    return peak;
  }

  // Sorts each bitonic run of the first `size` threads' peaks.
  __device__ __forceinline__ Peak<A> merge(Peak<A> peak, int run, int size) const {
    const bool is_active = int(threadIdx.x) < size;
#pragma unroll 1
    for (int distance = run / 2; distance >= cuda::kWarp; distance /= 2) {
      publish(peak);
      if (is_active) peak = keep(peak, waiting_[threadIdx.x ^ distance], distance, run);
    }
    return is_active ? merge_lanes(peak, cuda::kWarp / 2, run) : peak;
  }

  __device__ __forceinline__ Peak<A> sort(Peak<A> peak, int size) const {
    if (int(threadIdx.x) < size) {
      PYOPS_UNROLL
      for (int run = 2; run <= cuda::kWarp; run *= 2) peak = merge_lanes(peak, run / 2, run);
    }
#pragma unroll 1
    for (int run = 2 * cuda::kWarp; run <= size; run *= 2) peak = merge(peak, run, size);
    return peak;
  }

  Peak<A>* const waiting_;
  int* const count_;  // It passes the capacity when peaks are turned away.
  const int wanted_, ranks_, capacity_;
  Peak<A> own_ = Peak<A>::none(), bar_ = Peak<A>::none();
};

}  // namespace pyops::heatmaps
