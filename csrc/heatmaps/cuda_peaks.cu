// The highest local maxima on CUDA. Each block keeps the best of one segment of an image, and a
// second launch keeps the best of those. Both collect candidates in shared memory and sort them
// only when it fills, after which the last one kept is a bar for the rest.
#include "common/cuda/kernel.cuh"
#include "heatmaps/peak.h"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kCapacity = 2 * kMaxPeaks;
constexpr int kPerRound = (kCapacity - kMaxPeaks) / kThreads;  // For each thread.
constexpr int kLeastSegment = 8192, kWantedBlocks = 512;

template <class A>
struct Params {
  Peaks problem;
  Peak<A>* kept;  // [N, segments, count]
  int segments, segment_size;
};

template <class A>
struct Shortlist {
  Peak<A> peaks[kCapacity];
  int count;

  // Sorts the peaks, by a bitonic network, and leaves `wanted` of them, padded with Peak::none().
  __device__ __forceinline__ void keep_best(int wanted) {
    const int held = count;
    int size = 2;
    while (size < std::max(held, wanted)) size *= 2;
    for (int i = held + threadIdx.x; i < size; i += kThreads) peaks[i] = Peak<A>::none();
    __syncthreads();
    if (threadIdx.x == 0) count = wanted;
    for (int run = 2; run <= size; run *= 2) {
      for (int distance = run / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (distance - 1));
          const Peak<A> a = peaks[low], b = peaks[low + distance];
          if ((b < a) == ((low & run) == 0)) peaks[low] = b, peaks[low + distance] = a;
        }
        __syncthreads();
      }
    }
  }

  // Leaves the best `wanted` of candidate(i, bar), for i in `items`, in order. The whole block
  // calls it.
  template <class Candidate>
  __device__ __forceinline__ void select(Range items, int wanted, Candidate candidate) {
    __syncthreads();  // The last selection may still be being read.
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    Peak<A> bar = Peak<A>::none();
    for (int first = items.begin; first < items.end; first += kPerRound * kThreads) {
      bool crowded = false;
#pragma unroll
      for (int j = 0; j < kPerRound; ++j) {
        const int i = first + j * kThreads + threadIdx.x;
        const Peak<A> peak = i < items.end ? candidate(i, bar) : Peak<A>::none();
        if (!(peak < bar)) continue;
        const int slot = atomicAdd(&count, 1);
        peaks[slot] = peak;
        crowded |= slot >= kMaxPeaks;
      }
      if (__syncthreads_or(crowded)) {
        keep_best(wanted);
        bar = peaks[wanted - 1];
      }
    }
    keep_best(wanted);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    scan_segments(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const View& maps = params.problem.maps;
  const int channels = int(maps.size[1]), height = int(maps.size[2]), width = int(maps.size[3]);
  const int size = height * width, wanted = params.problem.count;
  const int begin = blockIdx.x * params.segment_size;
  const Range segment{begin, std::min(begin + params.segment_size, channels * size)};
  Shortlist<A>& list = *shared_memory<Shortlist<A>>();
  for (int64_t n = blockIdx.y; n < maps.size[0]; n += gridDim.y) {
    list.select(segment, wanted, [&](int i, const Peak<A>& bar) {
      // Values are taken in the order of their addresses.
      const int k = is_channels_last(maps) ? i % channels : i / size;
      const int pixel = is_channels_last(maps) ? i / channels : i % size;
      const int y = pixel / width, x = pixel % width;
      const auto at = [&](int row, int column) { return A(*maps.at<T>(n, k, row, column)); };
      const Peak<A> peak{at(y, x), k * size + pixel};
      return peak < bar && is_peak(peak.score, y, x, height, width, at) ? peak : Peak<A>::none();
    });
    Peak<A>* const kept = params.kept + (n * params.segments + blockIdx.x) * wanted;
    for (int rank = threadIdx.x; rank < wanted; rank += kThreads) kept[rank] = list.peaks[rank];
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads, 2)
    merge_segments(const __grid_constant__ Params<A> params) {
  const int wanted = params.problem.count, total = params.segments * wanted;
  Shortlist<A>& list = *shared_memory<Shortlist<A>>();
  for (int64_t n = blockIdx.x; n < params.problem.maps.size[0]; n += gridDim.x) {
    // Every segment's first comes before any second, which raises the bar soonest.
    list.select({0, total}, wanted, [&](int i, const Peak<A>&) {
      return params.kept[n * total + i % params.segments * wanted + i / params.segments];
    });
    for (int rank = threadIdx.x; rank < wanted; rank += kThreads) {
      list.peaks[rank].write(params.problem, n, rank);
    }
  }
}

}  // namespace

void peaks(const Peaks& problem, Context& context) {
  const int64_t images = problem.maps.size[0],
                values = problem.maps.size[1] * count_pixels(problem.maps);
  if (images == 0) return;
  const int segment_size = int(
      std::max<int64_t>(kLeastSegment, ceil_div(values, ceil_div<int64_t>(kWantedBlocks, images))));
  const int segments = int(ceil_div(values, segment_size));
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Params<A> params{problem, context.scratch<Peak<A>>(images * segments * problem.count),
                           segments, segment_size};
    launch(context, scan_segments<T>, segments, images, kThreads, sizeof(Shortlist<A>), params);
    launch(context, merge_segments<A>, images, 1, kThreads, sizeof(Shortlist<A>), params);
  });
}

}  // namespace pyops::heatmaps
