// One pass of a stable radix sort, for a list that is cut into chunks, with a block for each.
// First every block counts the digits of its chunk, and then every block moves its entries.
#pragma once

#include "common/cuda/kernel.cuh"

namespace pyops::deformable_attention::radix_sort {

using namespace cuda;

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kThreadEntries = 4;
constexpr int kTile = kThreads * kThreadEntries;  // Entries that a block holds at once.

struct alignas(8) Entry {
  int key, index;
};

struct Shared {
  int counts[kWarps][kDigits];
  int totals[kDigits / kWarp];
};

PYOPS_INLINE int count_passes(int64_t max_key) {
  int passes = 1;
  while (max_key >>= kDigitBits) ++passes;
  return passes;
}

// A thread's share of the tile that `positions` starts with. A warp's entries are consecutive.
class TileShare {
 public:
  __device__ __forceinline__ TileShare(const Entry* list, Range positions, int pass)
      : shift_(pass * kDigitBits) {
    const int first = positions.begin + warp_index() * kWarp * kThreadEntries;
    warp_left_ = positions.end - first;
#pragma unroll
    for (int i = 0; i < kThreadEntries; ++i) {
      entries_[i] = exists(i) ? list[first + i * kWarp + lane_index()] : Entry{};
    }
  }

  // Adds the warp's entries to its `counts` of digits, and notes each one's count before it.
  __device__ __forceinline__ void rank(int* counts) {
    unrolled<kThreadEntries>(ceil_div(warp_left_, kWarp), [&](int i) {
      const unsigned equals = lanes_with_digit(digit(i)) & __ballot_sync(kAllLanes, exists(i));
      const int count = counts[digit(i)];
      ranks_[i] = count + __popc(equals & ((1u << lane_index()) - 1));
      __syncwarp();
      if (equals >> lane_index() == 1) counts[digit(i)] = ranks_[i] + 1;
      __syncwarp();
    });
  }

  // `starts` has the position of the warp's first entry with each digit.
  __device__ __forceinline__ void store(Entry* list, const int* starts) const {
#pragma unroll
    for (int i = 0; i < kThreadEntries; ++i) {
      if (exists(i)) list[starts[digit(i)] + ranks_[i]] = entries_[i];
    }
  }

 private:
  __device__ __forceinline__ bool exists(int i) const {
    return i * kWarp + lane_index() < warp_left_;
  }

  __device__ __forceinline__ int digit(int i) const {
    return entries_[i].key >> shift_ & (kDigits - 1);
  }

  // `__match_any_sync` takes a turn for each distinct value, which is more than a vote for each
  // bit.
  static __device__ __forceinline__ unsigned lanes_with_digit(int digit) {
    unsigned lanes = kAllLanes;
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const bool is_set = digit & 1 << bit;
      const unsigned votes = __ballot_sync(kAllLanes, is_set);
      lanes &= is_set ? votes : ~votes;
    }
    return lanes;
  }

  Entry entries_[kThreadEntries];
  int ranks_[kThreadEntries] = {};
  int shift_, warp_left_;
};

__device__ __forceinline__ void clear_warp_counts(int* counts) {
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kDigits; first += kWarp) counts[first + lane_index()] = 0;
  __syncwarp();
}

// Writes how often each digit occurs in `chunk`.
__device__ __forceinline__ void count_digits(const Entry* list, Range chunk, int pass,
                                             int* chunk_counts) {
  Shared& shared = *shared_memory<Shared>();
  clear_warp_counts(shared.counts[warp_index()]);
  for (; !chunk.empty(); chunk.begin += kTile) {
    TileShare(list, chunk, pass).rank(shared.counts[warp_index()]);
  }
  __syncthreads();
  if (threadIdx.x >= kDigits) return;
  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) count += shared.counts[warp][threadIdx.x];
  chunk_counts[threadIdx.x] = count;
}

// For the thread of each digit, where the first entry of this chunk with that digit goes.
__device__ __forceinline__ int find_start(const int* counts, int chunk_index, int chunk_count) {
  Shared& shared = *shared_memory<Shared>();
  int start = 0;
  if (threadIdx.x < kDigits) {
    int total = 0;
#pragma unroll 8
    for (int other = 0; other < chunk_count; ++other) {
      const int count = counts[other * kDigits + threadIdx.x];
      total += count;
      if (other < chunk_index) start += count;
    }
    int running = total;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, running, distance);
      if (lane_index() >= distance) running += below;
    }
    if (lane_index() == kWarp - 1) shared.totals[warp_index()] = running;
    start += running - total;
  }
  __syncthreads();
  unrolled<kDigits / kWarp>(warp_index(), [&](int warp) { start += shared.totals[warp]; });
  return start;
}

// Moves the entries of `chunk` to their places in `target`. `counts` has those of every chunk.
__device__ __forceinline__ void move_entries(const Entry* source, Entry* target, Range chunk,
                                             int pass, const int* counts, int chunk_index,
                                             int chunk_count) {
  Shared& shared = *shared_memory<Shared>();
  int* const warp_counts = shared.counts[warp_index()];
  int next = find_start(counts, chunk_index, chunk_count);
  for (; !chunk.empty(); chunk.begin += kTile) {
    TileShare share(source, chunk, pass);
    clear_warp_counts(warp_counts);
    share.rank(warp_counts);
    __syncthreads();
    if (threadIdx.x < kDigits) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const int count = shared.counts[warp][threadIdx.x];
        shared.counts[warp][threadIdx.x] = next;
        next += count;
      }
    }
    __syncthreads();
    share.store(target, warp_counts);
  }
}

}  // namespace pyops::deformable_attention::radix_sort
