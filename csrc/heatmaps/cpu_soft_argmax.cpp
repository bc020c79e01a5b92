// Soft-argmax on the CPU. A map is read from memory once, and again from the cache.
#include "heatmaps/cpu_planes.h"
#include "heatmaps/moments.h"

namespace pyops::heatmaps {
namespace {

using namespace cpu;

template <class A>
void write_moments(const SoftArgmax& problem, int64_t index, const A* plane) {
  const int height = problem.maps.size[2], width = problem.maps.size[3];
  const A largest = largest_of(plane, height * width), sharpness = A(1 / problem.temperature);
  Vec<A> sum{}, sum_x{}, sum_y{};
  for (int y = 0; y < height; ++y, plane += width) {
    Vec<A> row{}, row_x{};
    for (int x = 0; x < width; x += kLanes<A>) {
      const Vec<A> weight =
          weight_of(load_up_to(plane + x, width - x, -kInfinity<A>), largest, sharpness);
      row += weight;
      row_x = multiply_add(weight, lane_numbers<A>() + A(x), row_x);
    }
    sum += row, sum_x += row_x, sum_y += row * A(y);
  }
  Moments<A>{largest, lane_sum(sum), lane_sum(sum_x), lane_sum(sum_y)}.write(problem, index);
}

template <class A>
void write_gradient(const SoftArgmax& problem, int64_t index, const A* plane, A* result) {
  const int height = problem.maps.size[2], width = problem.maps.size[3];
  const Pull<A> pull(problem, index);
  for (int y = 0; y < height; ++y, plane += width, result += width) {
    for (int x = 0; x < width; x += kLanes<A>) {
      const Vec<A> values = load_up_to(plane + x, width - x, -kInfinity<A>);
      store_up_to(result + x, width - x, pull.at(values, lane_numbers<A>() + A(x), A(y)));
    }
  }
}

double cost(const SoftArgmax& problem) { return 50 + count_pixels(problem.maps) * 0.3; }

}  // namespace

void soft_argmax(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    for_each_plane<T>(
        problem.maps, {}, context, cost(problem),
        [&](int64_t index, auto* plane, auto*) { write_moments(problem, index, plane); });
  });
}

void soft_argmax_backward(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    for_each_plane<T>(problem.maps, problem.gradient, context, cost(problem),
                      [&](int64_t index, auto* plane, auto* result) {
                        write_gradient(problem, index, plane, result);
                      });
  });
}

}  // namespace pyops::heatmaps
