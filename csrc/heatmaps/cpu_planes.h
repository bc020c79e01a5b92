// Presents maps of any dtype and layout as contiguous planes of Acc<T>. Each CPU kernel is then
// written once, and rounds the same way for every layout.
#pragma once

#include "common/cpu/copy.h"
#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {

// Pairs `count` maps of image n, from map k on, with consecutive planes in a buffer. Calls
// copy(stored, planes, rows, columns) for each pair of matrices that must be copied.
template <class T, class A, class Copy>
void match_planes(const View& maps, int64_t n, int64_t k, int count, A* planes, Copy copy) {
  const int64_t size = count_pixels(maps), height = maps.size[2], width = maps.size[3];
  const int64_t* step = maps.stride;
  using Stored = cpu::Matrix<T>;
  using Planes = cpu::Matrix<A>;
  if (has_flat_planes(maps)) {
    return copy(Stored{maps.at<T>(n, k), step[1], step[3]}, Planes{planes, size, 1}, count, size);
  }
  if (count == 1) {
    return copy(Stored{maps.at<T>(n, k), step[2], step[3]}, Planes{planes, width, 1}, height,
                width);
  }
  for (int y = 0; y < height; ++y) {
    copy(Stored{maps.at<T>(n, k, y), step[1], step[3]}, Planes{planes + y * width, size, 1}, count,
         width);
  }
}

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
  // Channels-last maps are transposed a vector of channels at a time. With fewer than two vectors,
  // all go together, because a short second group would read the whole image again.
  const int channels_last_group = channels < 2 * cpu::kLanes<A> ? channels : cpu::kLanes<A>;
  const int maps_per_task =
      is_channels_last(maps) || is_channels_last(result) ? channels_last_group : 1;
  const int64_t groups = ceil_div(channels, maps_per_task),
                buffer_size = std::min<int64_t>(maps_per_task, channels) * size;

  const cpu::Tasks tasks(maps.size[0] * groups, count_maps(maps) * cost, 64);
  const cpu::PerWorker<A> inputs(context, tasks, copies_in ? buffer_size : 0);
  const cpu::PerWorker<A> outputs(context, tasks, copies_out ? buffer_size : 0);
  tasks.run([&](int64_t task, int worker) {
    const int64_t n = task / groups, k = task % groups * maps_per_task;
    const int count = int(std::min<int64_t>(maps_per_task, channels - k));
    if (copies_in) {
      match_planes<const T>(maps, n, k, count, inputs[worker],
                            [](auto stored, auto planes, int64_t rows, int64_t columns) {
                              cpu::copy_matrix(stored, planes, rows, columns, columns);
                            });
    }
    for (int j = 0; j < count; ++j) {
      f(n * channels + k + j, copies_in ? inputs[worker] + j * size : maps.at<const A>(n, k + j),
        copies_out ? outputs[worker] + j * size : result.at<A>(n, k + j));
    }
    if (copies_out) {
      match_planes<T, const A>(result, n, k, count, outputs[worker],
                               [](auto stored, auto planes, int64_t rows, int64_t columns) {
                                 cpu::copy_matrix(planes, stored, rows, columns, columns);
                               });
    }
  });
}

// The columns and rows of a vector of consecutive pixels.
template <class A>
class Coordinates {
  using V = cpu::Vec<A>;
  static constexpr int L = cpu::kLanes<A>;

 public:
  explicit Coordinates(int width) : width_(width), step_x_(L % width), step_y_(L / width) {
    for (int i = 0, column = 0, row = 0; i < L; ++i) {
      x[i] = column, y[i] = row;
      if (++column == width) column = 0, ++row;
    }
  }

  PYOPS_INLINE void advance(A step_x, A step_y) {
    const auto wraps = x >= width_ - step_x;
    x = wraps ? x + (step_x - width_) : x + step_x;
    y = wraps ? y + (step_y + 1) : y + step_y;
  }
  PYOPS_INLINE void next() { advance(step_x_, step_y_); }

  V x, y;

 private:
  A width_, step_x_, step_y_;
};

}  // namespace pyops::heatmaps
