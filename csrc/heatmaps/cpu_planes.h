// Maps of any type and layout as contiguous planes of Acc<T>, so that each CPU kernel is written,
// and rounds, one way.
#pragma once

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

// Copies between `count` maps of image n, from map k on, and consecutive planes.
template <class T>
struct PlaneCopy {
  using A = Acc<T>;
  static constexpr int kLanes = cpu::kLanes<A>;

  const View& maps;
  int64_t n, k;
  int count;

  void read(A* planes) const {
    for_each_run([&](T* source, int64_t offset, int length) {
      int i = 0;
      for (; is_one_row() && i + kLanes <= length; i += kLanes) {
        cpu::store(planes + offset + i, cpu::load(source + i));
      }
      for (; i < length; i += kLanes) {
        const int pixels = std::min(kLanes, length - i);
        alignas(64) A square[kLanes * kLanes];
        cpu::pack<kLanes>(strip<const T>(source, i, pixels), square);
        for (int j = 0; j < count; ++j) {
          cpu::store_up_to(planes + j * size() + offset + i, pixels,
                           cpu::load(square + j * kLanes));
        }
      }
    });
  }

  void write(const A* planes) const {
    for_each_run([&](T* target, int64_t offset, int length) {
      int i = 0;
      for (; is_one_row() && i + kLanes <= length; i += kLanes) {
        cpu::store(target + i, cpu::load(planes + offset + i));
      }
      for (; i < length; i += kLanes) {
        const int pixels = std::min(kLanes, length - i);
        alignas(64) A square[kLanes * kLanes];
        for (int j = 0; j < count; ++j) {
          cpu::store(square + j * kLanes,
                     cpu::load_up_to(planes + j * size() + offset + i, pixels, A(0)));
        }
        cpu::unpack<kLanes>(square, strip<T>(target, i, pixels));
      }
    });
  }

 private:
  int64_t size() const { return count_pixels(maps); }
  bool is_one_row() const { return count == 1 && maps.stride[3] == 1; }

  // Pixels stand where a strip has channels, so that packing it puts pixels on the lanes.
  template <class U>
  cpu::Strip<U> strip(T* run, int first, int pixels) const {
    return {run + first * maps.stride[3], maps.stride[3], maps.stride[1], pixels, count};
  }

  // Calls f(data, offset in a plane, length) for each run of evenly spaced pixels.
  template <class F>
  void for_each_run(F f) const {
    if (has_flat_planes(maps)) return f(maps.at<T>(n, k), 0, count_pixels(maps));
    for (int y = 0; y < maps.size[2]; ++y)
      f(maps.at<T>(n, k, y), y * maps.size[3], int(maps.size[3]));
  }
};

template <class T>
bool has_usable_planes(const View& maps) {
  return std::is_floating_point_v<T> && maps.stride[3] == 1 && has_flat_planes(maps);
}

// Calls f(index of the map, its plane, a plane of `result` to fill) for each map, in parallel.
// `result` may be absent. `cost` is the nanoseconds that a map takes.
template <class T, class F>
void for_each_plane(const View& maps, const View& result, Context& context, double cost, F f) {
  using A = Acc<T>;
  const int64_t size = count_pixels(maps), channels = maps.size[1];
  const bool copies_in = !has_usable_planes<T>(maps);
  const bool copies_out = result.data && !has_usable_planes<T>(result);
  const int most = is_channels_last(maps) || is_channels_last(result) ? cpu::kLanes<A> : 1;
  const int64_t groups = ceil_div(channels, most), room = std::min<int64_t>(most, channels) * size;

  const cpu::Tasks tasks(maps.size[0] * groups, count_maps(maps) * cost, 64);
  const cpu::PerWorker<A> inputs(context, tasks, copies_in ? room : 0);
  const cpu::PerWorker<A> outputs(context, tasks, copies_out ? room : 0);
  tasks.run([&](int64_t task, int worker) {
    const int64_t n = task / groups, k = task % groups * most;
    const int count = int(std::min<int64_t>(most, channels - k));
    if (copies_in) PlaneCopy<T>{maps, n, k, count}.read(inputs[worker]);
    for (int j = 0; j < count; ++j) {
      f(n * channels + k + j, copies_in ? inputs[worker] + j * size : maps.at<const A>(n, k + j),
        copies_out ? outputs[worker] + j * size : result.at<A>(n, k + j));
    }
    if (copies_out) PlaneCopy<T>{result, n, k, count}.write(outputs[worker]);
  });
}

// The largest value of a run, by the rule of Best.
template <class A>
A largest_of(const A* values, int count) {
  using V = cpu::Vec<A>;
  constexpr int kLanes = cpu::kLanes<A>, kChains = 4;
  V largest[kChains];
  for (V& chain : largest) chain = cpu::broadcast(-kInfinity<A>);
  decltype(V() < V()) unordered{};
  const auto take = [&](int chain, V value) {
    largest[chain] = value > largest[chain] ? value : largest[chain];
    unordered |= value != value;
  };
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    PYOPS_UNROLL
    for (int chain = 0; chain < kChains; ++chain)
      take(chain, cpu::load(values + i + chain * kLanes));
  }
  for (; i < count; i += kLanes) take(0, cpu::load_up_to(values + i, count - i, -kInfinity<A>));
  PYOPS_UNROLL
  for (int chain = 1; chain < kChains; ++chain) take(0, largest[chain]);
  return cpu::any(unordered) ? kNaN<A> : cpu::lane_max(largest[0]);
}

}  // namespace pyops::heatmaps
