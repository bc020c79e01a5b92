// Reading whole maps on CUDA. A block takes kMaps maps. Each map is split into 32 parts, one for
// each thread, that interleave in runs of kRun pixels. A map's threads are one warp, or every
// kMaps-th thread for channels-last maps. So loads coalesce in both layouts, and both sum in the
// same order.
#pragma once

#include "common/cuda/kernel.cuh"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

constexpr int kMapShift = 3, kMaps = 1 << kMapShift, kMapThreads = kMaps * cuda::kWarp;
constexpr int kRun = 4, kRunsInFlight = 4;

template <class T>
struct Plane {
  using A = Acc<T>;

  const View& maps;
  T* data;

  __device__ __forceinline__ Plane(const View& all_maps, int64_t index)
      : maps(all_maps), data(all_maps.at<T>(index / all_maps.size[1], index % all_maps.size[1])) {}

  __device__ __forceinline__ T& operator()(int y, int x) const {
    return data[y * maps.stride[2] + x * maps.stride[3]];
  }
  __device__ __forceinline__ T& operator[](int i) const {
    const int width = int(maps.size[3]);
    return has_flat_planes(maps) ? data[i * maps.stride[3]] : (*this)(i / width, i % width);
  }

  __device__ __forceinline__ bool has_vectors() const {
    return maps.stride[3] == 1 && has_flat_planes(maps) && count_pixels(maps) % kRun == 0 &&
           reinterpret_cast<uintptr_t>(data) % alignof(cuda::Vector<T, kRun>) == 0;
  }

  // Calls f(first, values) for one part's runs in order. Values past the map's end are -inf.
  template <class F>
  __device__ __forceinline__ void for_each_run(int part, F f) const {
    for_each_run<kRunsInFlight>({0, count_pixels(maps)}, part, f);
  }

  // The same for a slice of the pixels, which is cut between runs.
  template <int kInFlight, class F>
  __device__ __forceinline__ void for_each_run(Range slice, int part, F f) const {
    constexpr int kStep = cuda::kWarp * kRun;
    const int end = slice.end;
    if (!has_vectors()) {
      constexpr int kRuns = kInFlight / kRun;  // As many loads as with vectors.
      for (int first = slice.begin + part * kRun; first < end; first += kRuns * kStep) {
        A values[kRuns][kRun];
        cuda::unrolled<kRuns * kRun>(kRuns * kRun, [&](int i) {
          const int pixel = first + i / kRun * kStep + i % kRun;
          values[i / kRun][i % kRun] = pixel < end ? A((*this)[pixel]) : -kInfinity<A>;
        });
        cuda::unrolled<kRuns>(kRuns, [&](int r) { f(first + r * kStep, values[r]); });
      }
      return;
    }
    for (int first = slice.begin + part * kRun; first < end; first += kInFlight * kStep) {
      const int count = ceil_div(end - first, kStep);
      cuda::Vector<T, kRun> runs[kInFlight];
      cuda::unrolled<kInFlight>(
          count, [&](int r) { runs[r] = cuda::load_vector<kRun>(data + first + r * kStep); });
      cuda::unrolled<kInFlight>(count, [&](int r) {
        A values[kRun];
        cuda::unrolled<kRun>(kRun, [&](int i) { values[i] = A(runs[r].item[i]); });
        f(first + r * kStep, values);
      });
    }
  }
};

// Which of the block's 2^map_shift maps this thread reads, and which part of it.
struct MapAssignment {
  int map, part;

  __device__ __forceinline__ explicit MapAssignment(const View& maps, int map_shift = kMapShift) {
    const int thread = threadIdx.x, parts = kMapThreads >> map_shift;
    map = is_channels_last(maps) ? thread & ((1 << map_shift) - 1)
                                 : (thread << map_shift) / kMapThreads;
    part = is_channels_last(maps) ? thread >> map_shift : thread & (parts - 1);
  }
};

// For each map, calls read(index, part) in 32 threads, and then finish(index, state) in one warp,
// whose lane `part` gets that part's State. It takes kMapThreads States of shared memory.
template <class State, class Read, class Finish>
__device__ __forceinline__ void reduce_maps(const View& maps, Read read, Finish finish) {
  const MapAssignment assignment(maps);
  State* const states = cuda::shared_memory<State>();
  const int64_t count = count_maps(maps);
  for (int64_t first = int64_t(blockIdx.x) * kMaps; first < count;
       first += int64_t(gridDim.x) * kMaps) {
    if (first + assignment.map < count) {
      states[assignment.map * cuda::kWarp + assignment.part] =
          read(first + assignment.map, assignment.part);
    }
    __syncthreads();
    if (first + cuda::warp_index() < count) finish(first + cuda::warp_index(), states[threadIdx.x]);
    __syncthreads();
  }
}

// The argmax over the warp, returned to every lane.
template <class A>
__device__ __forceinline__ Best<A, int> warp_best(Best<A, int> best) {
#pragma unroll
  for (int distance = cuda::kWarp / 2; distance > 0; distance /= 2) {
    best.merge({__shfl_xor_sync(cuda::kAllLanes, best.value, distance),
                __shfl_xor_sync(cuda::kAllLanes, best.index, distance)});
  }
  return best;
}

}  // namespace pyops::heatmaps
