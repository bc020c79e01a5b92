// The two steps of a pass of a stable radix sort. The list is cut into chunks, with a block for
// each. First every block counts the digits of its chunk. When all have, each moves its entries.
#pragma once

#include "common/cuda/scan.cuh"

namespace pyops::cuda::radix_sort {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kThreads = kDigits;  // In a block. Each keeps the books of one digit.
constexpr int kWarps = kThreads / kWarp;
constexpr int kThreadEntries = 8;
constexpr int kTile = kThreads * kThreadEntries;  // Entries that a block holds at once.

struct alignas(8) Entry {
  int key, index;
};

// A block's shared memory.
struct Shared {
  int counts[kWarps][kDigits];
  int warp_totals[kWarps];
};

PYOPS_INLINE int count_passes(int64_t max_key) {
  int passes = 1;
  while (max_key >>= kDigitBits) ++passes;
  return passes;
}

__device__ __forceinline__ int digit_of(int key, int pass) {
  return key >> (pass * kDigitBits) & (kDigits - 1);
}

// Calls for_each_key(count), which must call count(key) for this thread's share of the chunk. Then
// it writes how often each digit occurred.
template <class F>
__device__ __forceinline__ void count_digits(int pass, int* chunk_counts, F for_each_key) {
  int* const counts = shared_memory<Shared>()->counts[0];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for_each_key([&](int key) { atomicAdd(counts + digit_of(key, pass), 1); });
  __syncthreads();
  chunk_counts[threadIdx.x] = counts[threadIdx.x];
}

// The lanes whose `flag` is zero if this lane's is, and not zero otherwise. The PTX takes half the
// instructions that nvcc makes of the C++.
__device__ __forceinline__ unsigned lanes_that_agree(int flag) {
#ifdef __CUDA_ARCH__
  unsigned lanes;
  asm volatile(
      "{ .reg .pred is_set;"
      "  setp.ne.s32 is_set, %1, 0;"
      "  vote.sync.ballot.b32 %0, is_set, 0xffffffff;"
      "  @!is_set not.b32 %0, %0; }"
      : "=r"(lanes)
      : "r"(flag));
  return lanes;
#else
  const unsigned votes = __ballot_sync(kAllLanes, flag);
  return flag ? votes : ~votes;
#endif
}

// A thread's share of the tile that `positions` starts with. A warp's entries are consecutive.
class TileShare {
 public:
  __device__ __forceinline__ TileShare(const Entry* list, Range positions, int pass) : pass_(pass) {
    // A short tile is spread over all the warps.
    const int stride = ceil_div(unsigned(std::min(positions.size(), int(kTile))), kThreads) * kWarp;
    const int first = positions.begin + warp_index() * stride;
    warp_size_ = std::min(positions.end - first, stride);
    const Entry* const mine = list + first + lane_index();
#pragma unroll
    for (int i = 0; i < kThreadEntries; ++i) entries_[i] = exists(i) ? mine[i * kWarp] : Entry{};
  }

  // Counts the warp's digits, and ranks each entry among the warp's entries with its digit.
  __device__ __forceinline__ void rank(int* counts) {
    __syncwarp();  // Other lanes may still be storing the last tile.
#pragma unroll
    for (int first = 0; first < kDigits; first += kWarp) counts[first + lane_index()] = 0;
    unrolled<kThreadEntries>(ceil_div(warp_size_, kWarp), [&](int i) {
      const unsigned equals = lanes_with_digit(digit(i)) & __ballot_sync(kAllLanes, exists(i));
      __syncwarp();
      ranks_[i] = counts[digit(i)] + __popc(equals & ((1u << lane_index()) - 1));
      __syncwarp();
      const bool is_last = equals >> lane_index() == 1;
      if (is_last) counts[digit(i)] = ranks_[i] + 1;
    });
  }

  // `starts` has the position of the warp's first entry with each digit.
  __device__ __forceinline__ void store(Entry* list, const int* starts) const {
#pragma unroll
    for (int i = 0; i < kThreadEntries; ++i) {
      const int position = starts[digit(i)] + ranks_[i];
      if (exists(i)) list[position] = entries_[i];
    }
  }

 private:
  __device__ __forceinline__ bool exists(int i) const {
    return i * kWarp < warp_size_ - lane_index();
  }

  __device__ __forceinline__ int digit(int i) const { return digit_of(entries_[i].key, pass_); }

  // `__match_any_sync` takes a turn for each distinct value, and a vote for each bit is quicker.
  static __device__ __forceinline__ unsigned lanes_with_digit(int digit) {
    unsigned lanes = kAllLanes;
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) lanes &= lanes_that_agree(digit & 1 << bit);
    return lanes;
  }

  Entry entries_[kThreadEntries];
  int ranks_[kThreadEntries] = {};
  int pass_;
  int warp_size_;  // The number of the warp's entries, or negative if it has none.
};

// Where this chunk's first entry with this thread's digit goes.
__device__ __forceinline__ int find_start(const int* counts, int chunk_index, int chunk_count) {
  int* const warp_totals = shared_memory<Shared>()->warp_totals;
  int total = 0, start = 0;
#pragma unroll 8
  for (int other = 0; other < chunk_count; ++other) {
    const int count = counts[other * kDigits + threadIdx.x];
    total += count;
    if (other < chunk_index) start += count;
  }
  const int running_total = warp_inclusive_sum(total);
  if (lane_index() == kWarp - 1) warp_totals[warp_index()] = running_total;
  __syncthreads();
  unrolled<kWarps>(warp_index(), [&](int warp) { start += warp_totals[warp]; });
  return start + running_total - total;
}

// Moves the entries of `chunk` to their places in `target`. `counts` is [chunk_count, kDigits].
__device__ __forceinline__ void move_entries(const Entry* source, Entry* target, Range chunk,
                                             int pass, const int* counts, int chunk_index,
                                             int chunk_count) {
  Shared& shared = *shared_memory<Shared>();
  int next = find_start(counts, chunk_index, chunk_count);
  for (; !chunk.empty(); chunk.begin += kTile) {
    TileShare share(source, chunk, pass);
    share.rank(shared.counts[warp_index()]);
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int count = shared.counts[warp][threadIdx.x];
      shared.counts[warp][threadIdx.x] = next;
      next += count;
    }
    __syncthreads();
    share.store(target, shared.counts[warp_index()]);
  }
}

}  // namespace pyops::cuda::radix_sort
