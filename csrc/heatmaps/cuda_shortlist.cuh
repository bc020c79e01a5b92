// A block's list of the best peaks that it has seen.
#pragma once

#include "common/cuda/kernel.cuh"
#include "heatmaps/peak.h"

namespace pyops::heatmaps {

// A block-wide top-k. Thread t holds the peak of rank t in a register. New peaks collect in shared
// memory until it is full, and are then sorted and merged in by bitonic networks. The k-th best so
// far is a threshold that later peaks must beat. Every thread of the block must call each method.
template <class A>
class Shortlist {
 public:
  static size_t shared_bytes(int threads) { return (threads + 1) * sizeof(Peak<A>); }

  // The block has a power of two of threads, at least `wanted`.
  __device__ __forceinline__ Shortlist(Peak<A>* memory, int wanted)
      : pending_(memory),
        count_(&memory[blockDim.x].index),
        wanted_(wanted),
        ranks_(network_size(wanted)),
        capacity_(std::min<int>(std::max(2 * ranks_, +kMinCapacity), blockDim.x)) {
    if (threadIdx.x == 0) *count_ = 0;
    __syncthreads();
  }

  // The peak of this thread's rank as of the last flush, or Peak::none() past the wanted ranks.
  __device__ __forceinline__ Peak<A> ranked_peak() const {
    return int(threadIdx.x) < wanted_ ? ranked_peak_ : Peak<A>::none();
  }
  __device__ __forceinline__ bool passes(const Peak<A>& peak) const { return peak < threshold_; }

  // Sets an initial threshold from each thread's best two candidates, so that few of the others
  // need sorting.
  __device__ __forceinline__ void set_threshold(const Peak<A>& first, const Peak<A>& second) {
    // If k is close to the capacity, the k-th best of the firsts would reject little. Use the
    // seconds then: each one proves that two peaks are at least as good.
    const bool uses_seconds = 2 * wanted_ > capacity_;
    Peak<A> best = uses_seconds ? second : first;
    publish(best);
    for (int i = threadIdx.x + capacity_; i < int(blockDim.x); i += capacity_) {
      best = pending_[i] < best ? pending_[i] : best;
    }
    publish(sort(best, capacity_));
    threshold_ = pending_[uses_seconds ? (wanted_ + 1) / 2 : wanted_];
    __syncthreads();
  }

  // Adds each thread's candidates that beat the threshold, and flushes whenever the buffer fills.
  template <int N>
  __device__ __forceinline__ void add(Peak<A> (&candidates)[N]) {
    while (true) {
      bool is_full = false;
      cuda::unrolled<N>(N, [&](int i) {
        if (is_full || !passes(candidates[i])) return;
        const int slot = atomicAdd(count_, 1);
        is_full = slot >= capacity_;
        if (!is_full) pending_[slot] = candidates[i], candidates[i] = Peak<A>::none();
      });
      if (!__syncthreads_or(is_full)) return;
      flush();
    }
  }

  // Merges the pending peaks into the ranking, and raises the threshold.
  __device__ __forceinline__ void flush() {
    const int count = std::min(*count_, capacity_), rank = threadIdx.x;
    if (!__syncthreads_or(count)) return;
    if (rank == 0) *count_ = 0;
    publish(sort(rank < count ? pending_[rank] : Peak<A>::none(), network_size(count)));
    // Compare the ranking with the new peaks in reverse order. The winners are the best of both
    // lists, and form a bitonic sequence.
    if (const int mirror = ranks_ - 1 - rank; mirror >= 0 && mirror < count) {
      ranked_peak_ = pending_[mirror] < ranked_peak_ ? pending_[mirror] : ranked_peak_;
    }
    ranked_peak_ = merge(ranked_peak_, ranks_, ranks_);
    publish(ranked_peak_);
    threshold_ = pending_[wanted_ - 1] < threshold_ ? pending_[wanted_ - 1] : threshold_;
    __syncthreads();
  }

 private:
  static constexpr int kMinCapacity = 256;

  // The smallest power of two that holds `peaks` and is at least a warp.
  static __device__ __forceinline__ int network_size(int peaks) {
    return 1 << (32 - __clz(std::max(peaks, +cuda::kWarp) - 1));
  }

  // Lets every thread read each one's `peak` from `pending_`.
  __device__ __forceinline__ void publish(const Peak<A>& peak) const {
    __syncthreads();
    pending_[threadIdx.x] = peak;
    __syncthreads();
  }

  // One compare-exchange of a bitonic network: returns which of its own peak and its partner's this
  // thread keeps. The partner is `distance` away, and neighbouring runs are sorted in opposite
  // directions.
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
      if (is_active) peak = keep(peak, pending_[threadIdx.x ^ distance], distance, run);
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

  Peak<A>* const pending_;
  int* const count_;  // The number of pending peaks. It exceeds the capacity when some did not fit.
  const int wanted_, ranks_, capacity_;
  Peak<A> ranked_peak_ = Peak<A>::none(), threshold_ = Peak<A>::none();
};

}  // namespace pyops::heatmaps
