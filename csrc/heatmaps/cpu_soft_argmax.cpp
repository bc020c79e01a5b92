// Soft-argmax on the CPU. A map is read from memory once, and again from the cache.
#include "heatmaps/cpu_planes.h"
#include "heatmaps/moments.h"

namespace pyops::heatmaps {
namespace {

using namespace cpu;

template <class A>
void write_moments(const SoftArgmax& problem, const Coordinates<A>& start, int64_t index,
                   const A* plane) {
  constexpr int L = kLanes<A>, kChunk = 32 * L;  // Summing in chunks limits the rounding error.
  const int size = count_pixels(problem.maps);
  const A largest = largest_of(plane, size), inverse_temperature = A(1 / problem.temperature);
  Coordinates<A> pixel = start;
  Vec<A> sum{}, sum_x{}, sum_y{};
  for (int first = 0; first < size; first += kChunk) {
    Vec<A> chunk_sum{}, chunk_x{}, chunk_y{};
    for (int i = first; i < std::min(first + kChunk, size); i += L, pixel.next()) {
      prefetch(plane, i + size);
      const Vec<A> weight =
          weight_of(load_up_to(plane + i, size - i, -kInfinity<A>), largest, inverse_temperature);
      chunk_sum += weight;
      chunk_x = multiply_add(weight, pixel.x, chunk_x),
      chunk_y = multiply_add(weight, pixel.y, chunk_y);
    }
    sum += chunk_sum, sum_x += chunk_x, sum_y += chunk_y;
  }
  Moments<A>{largest, lane_sum(sum), lane_sum(sum_x), lane_sum(sum_y)}.write(problem, index);
}

template <class A>
void write_gradient(const SoftArgmax& problem, const Coordinates<A>& start, int64_t index,
                    const A* plane, A* result) {
  const int size = count_pixels(problem.maps);
  const MapGradient<A> gradient(problem, index);
  Coordinates<A> pixel = start;
  for (int i = 0; i < size; i += kLanes<A>, pixel.next()) {
    store_up_to(result + i, size - i,
                gradient.at(load_up_to(plane + i, size - i, -kInfinity<A>), pixel.x, pixel.y));
  }
}

double cost(const SoftArgmax& problem) { return 50 + count_pixels(problem.maps) * 0.3; }

}  // namespace

void soft_argmax(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    const Coordinates<Acc<T>> start(problem.maps.size[3]);
    for_each_plane<T>(
        problem.maps, {}, context, cost(problem),
        [&](int64_t index, auto* plane, auto*) { write_moments(problem, start, index, plane); });
  });
}

void soft_argmax_backward(const SoftArgmax& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    const Coordinates<Acc<T>> start(problem.maps.size[3]);
    for_each_plane<T>(problem.maps, problem.gradient, context, cost(problem),
                      [&](int64_t index, auto* plane, auto* result) {
                        write_gradient(problem, start, index, plane, result);
                      });
  });
}

}  // namespace pyops::heatmaps
