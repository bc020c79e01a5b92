// Reading whole maps on CUDA. A block takes kMaps maps, and each is read by 32 threads in runs of
// kRun pixels. Those threads are a warp, or for channels-last maps every kMaps-th thread, so loads
// coalesce in both layouts and each pixel falls to the same part in both.
#pragma once

#include "common/cuda/kernel.cuh"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

constexpr int kMaps = 8, kMapThreads = kMaps * cuda::kWarp;
constexpr int kRun = 4, kRunsInFlight = 4;

template <class T>
struct Plane {
  using A = Acc<T>;

  const View& maps;
  T* data;

  __device__ __forceinline__ Plane(const View& all, int64_t index)
      : maps(all), data(all.at<T>(index / all.size[1], index % all.size[1])) {}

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
    constexpr int kStep = cuda::kWarp * kRun;
    const int size = count_pixels(maps);
    if (!has_vectors()) {
      for (int first = part * kRun; first < size; first += kStep) {
        A values[kRun];
        cuda::unrolled<kRun>(kRun, [&](int i) {
          values[i] = first + i < size ? A((*this)[first + i]) : -kInfinity<A>;
        });
        f(first, values);
      }
      return;
    }
    for (int first = part * kRun; first < size; first += kRunsInFlight * kStep) {
      const int count = ceil_div(size - first, kStep);
      cuda::Vector<T, kRun> runs[kRunsInFlight];
      cuda::unrolled<kRunsInFlight>(
          count, [&](int r) { runs[r] = cuda::load_vector<kRun>(data + first + r * kStep); });
      cuda::unrolled<kRunsInFlight>(count, [&](int r) {
        A values[kRun];
        cuda::unrolled<kRun>(kRun, [&](int i) { values[i] = A(runs[r].item[i]); });
        f(first + r * kStep, values);
      });
    }
  }
};

// Which of the block's maps this thread reads, and which part of it.
struct Role {
  int map, part;

  __device__ __forceinline__ explicit Role(const View& maps)
      : map(is_channels_last(maps) ? threadIdx.x % kMaps : cuda::warp_index()),
        part(is_channels_last(maps) ? threadIdx.x / kMaps : cuda::lane_index()) {}
};

// For each map, calls read(index, part) in 32 threads, and then finish(index, state) in one warp,
// whose lane `part` gets that part's State. It takes kMapThreads States of shared memory.
template <class State, class Read, class Finish>
__device__ __forceinline__ void reduce_maps(const View& maps, Read read, Finish finish) {
  const Role role(maps);
  State* const states = cuda::shared_memory<State>();
  const int64_t count = count_maps(maps);
  for (int64_t first = int64_t(blockIdx.x) * kMaps; first < count;
       first += int64_t(gridDim.x) * kMaps) {
    if (first + role.map < count) {
      states[role.map * cuda::kWarp + role.part] = read(first + role.map, role.part);
    }
    __syncthreads();
    if (first + cuda::warp_index() < count) finish(first + cuda::warp_index(), states[threadIdx.x]);
    __syncthreads();
  }
}

// Every lane gets the best of the warp's.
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
