// What RoIAlign's forward kernels share: a box's tap tables in shared memory, and sums over taps.
#pragma once

#include "common/cuda/kernel.cuh"
#include "roi_align/math.h"

namespace pyops::roi_align {

constexpr int kTapsInFlight = 4;  // Taps loaded before the first is used.

template <class A>
struct alignas(16) Header {
  Region<A> region;
  int max_taps[2];  // The largest number of taps in a bin, along y and along x.
  Range columns;    // The smallest range that holds every tap along x.
};

// A box's geometry and tap tables.
template <class A>
struct Tables {
  Header<A>* header;
  Tap<A>* taps;  // [bins_y + bins_x][slots]
  int* counts;   // [bins_y + bins_x]
  int slots;     // Taps per bin that there is room for; 0 if there are no tables.
  int bins_y;

  static int bytes(int bins, int slots) {
    return sizeof(Header<A>) + (slots ? bins * (slots * sizeof(Tap<A>) + sizeof(int)) : 0);
  }

  // Builds the tables of box blockIdx.x at the start of shared memory. Every thread of the block
  // must call it.
  __device__ __forceinline__ Tables(const Problem& problem, int slots, Latch* latch)
      : header(cuda::shared_memory<Header<A>>()),
        taps(cuda::shared_memory<Tap<A>>(sizeof(Header<A>))),
        slots(slots),
        bins_y(problem.bins_y()) {
    const int bins = slots ? bins_y + problem.bins_x() : 0;
    counts = reinterpret_cast<int*>(taps + bins * slots);
    if (threadIdx.x == 0) {
      const Region<A> region = locate<A>(
          problem, blockIdx.x, [&](const WrongValue& wrong) { cuda::report(latch, wrong); });
      *header = {region, {0, 0}, {region.x.size, 0}};
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
      const bool is_column = bin >= bins_y;
      const Axis<A> axis = is_column ? header->region.x : header->region.y;
      int count = 0, last = 0;
      axis.for_each_tap(is_column ? bin - bins_y : bin, [&](int pixel, A weight) {
        if (count < slots) taps[bin * slots + count] = {pixel, weight};
        ++count;
        last = pixel;
      });
      counts[bin] = count;
      atomicMax(&header->max_taps[is_column], count);
      if (is_column && count > 0) {
        atomicMin(&header->columns.begin, taps[bin * slots].index);
        atomicMax(&header->columns.end, last + 1);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool usable() const {
    return header->region.valid() && slots > 0 && header->max_taps[0] <= slots &&
           header->max_taps[1] <= slots;
  }
  __device__ __forceinline__ const Tap<A>* of_bin_row(int i) const { return taps + i * slots; }
  __device__ __forceinline__ const Tap<A>* of_bin_column(int j) const {
    return of_bin_row(bins_y + j);
  }
  __device__ __forceinline__ int in_bin_row(int i) const { return counts[i]; }
  __device__ __forceinline__ int in_bin_column(int j) const { return counts[bins_y + j]; }
};

// Sums N channels over a bin's taps, in order. read(t, index) gives the channels under tap `t`.
template <int N, class A, class Read>
__device__ __forceinline__ void sum_taps(const Tap<A>* taps, int count, Read read, A (&sum)[N]) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum[c] = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kTapsInFlight) {
    // Past the count, load the last tap again and discard the product. With a branch here, the
    // compiler would move each load behind it, and the loads would no longer overlap.
    decltype(read(0, 0)) values[kTapsInFlight];
    A weight[kTapsInFlight];
#pragma unroll
    for (int i = 0; i < kTapsInFlight; ++i) {
      const int t = i == 0 ? first : std::min(first + i, count - 1);
      const Tap<A> tap = taps[t];
      weight[i] = tap.weight;
      values[i] = read(t, tap.index);
    }
#pragma unroll
    for (int i = 0; i < kTapsInFlight; ++i) {
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const A added = multiply_add(weight[i], A(values[i].item[c]), sum[c]);
        sum[c] = i == 0 || first + i < count ? added : sum[c];
      }
    }
  }
}

// Pools a box that is invalid, or has more taps than the tables hold, by walking its taps anew for
// each output. The blocks of the box share its outputs.
template <class In, class Out, class A>
__device__ __forceinline__ void pool_without_tables(const Problem& problem,
                                                    const Region<A>& region) {
  const int bins = problem.bins_y() * problem.bins_x();
  for (int64_t item = int64_t(blockIdx.y) * blockDim.x + threadIdx.x;
       item < int64_t(problem.channels()) * bins; item += int64_t(gridDim.y) * blockDim.x) {
    const int channel = int(item / bins), bin = int(item % bins);
    const int i = bin / problem.bins_x(), j = bin % problem.bins_x();
    A sum = region.valid() ? A(0) : kNaN<A>;
    if (region.valid()) {
      const View& map = problem.level[region.level].map;
      region.x.for_each_tap(j, [&](int x, A weight_x) {
        A column = 0;
        region.y.for_each_tap(i, [&](int y, A weight_y) {
          column = multiply_add(weight_y, A(*map.at<In>(region.image, channel, y, x)), column);
        });
        sum = multiply_add(weight_x, column, sum);
      });
    }
    *problem.pooled.at<Out>(blockIdx.x, channel, i, j) = Out(sum);
  }
}

}  // namespace pyops::roi_align
