// Heatmap decoding on the CPU: one read of each map, then a blur of the few pixels round its peak.
#include "heatmaps/cpu_planes.h"
#include "heatmaps/refine.h"

namespace pyops::heatmaps {
namespace {

// A first pass finds only each chunk's maximum, which vectorizes well. The index is then searched
// for in the winning chunk alone.
constexpr int kChunk = 512;

template <class A>
Best<A, int> find_peak(const A* plane, int size) {
  Best<A, int> best{-kInfinity<A>, 0};
  for (int i = 0; i < size; i += kChunk)
    best.offer(cpu::largest_of(plane + i, std::min(kChunk, size - i)), i);
  const auto matches = [&](auto value) { return (value == best.value) | (value != value); };
  while (best.index + cpu::kLanes<A> <= size && !cpu::any(matches(cpu::load(plane + best.index)))) {
    best.index += cpu::kLanes<A>;
  }
  // The bound matters only if another thread is writing to the map.
  while (best.index + 1 < size && !matches(plane[best.index])) ++best.index;
  best.index = std::min(best.index, size - 1);
  return best;
}

// The Team of blur.h.
template <class A>
struct VectorTeam {
  using Value = cpu::Vec<A>;
  static constexpr int kWidth = cpu::kLanes<A>;

  const A* plane;
  int height, width;
  Workspace<A>* memory;

  static int lane() { return 0; }
  static void sync() {}
  static Value numbers(int first) { return cpu::lane_numbers<A>() + A(first); }
  static Value load(const A* source) { return cpu::load(source); }
  static void store(A* target, Value value) { cpu::store(target, value); }
  static A max(Value value) { return cpu::lane_max(value); }
  A at(int y, int x) const { return plane[y * width + x]; }

  PYOPS_INLINE Value columns(int y, int x, int count, Border border) const {
    const int row = border_index(y, height, border), first = row * width + x;
    if (row < 0) return Value{};
    count = std::min(count, kWidth);
    if (first >= 0 && first + kWidth <= height * width) {
      const Value values = load(plane + first), column = numbers(x);
      if (x >= 0 && x + count <= width) return values;
      if (border == Border::kZero) return (column >= 0) & (column < A(width)) ? values : Value{};
    }
    A values[kWidth] = {};
    for (int i = 0; i < count; ++i) values[i] = value_at(*this, row, x + i, border);
    return load(values);
  }
};

template <class A>
[[gnu::noinline]] void decode_map(const Decode& problem, const Blur<A>& blur, int64_t index,
                                  const A* plane) {
  Workspace<A> memory;
  // Unused lanes read this buffer, and stray subnormal values would slow the arithmetic.
  std::ranges::fill(memory.line, A(0));
  const VectorTeam<A> team{plane, int(problem.maps.size[2]), int(problem.maps.size[3]), &memory};
  write_position(problem, blur, team, index, find_peak(plane, count_pixels(problem.maps)));
}

}  // namespace

void decode(const Decode& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Blur<A> blur(problem);
    for_each_plane<T>(
        problem.maps, {}, context, 200 + count_pixels(problem.maps) * 0.1,
        [&](int64_t index, const A* plane, A*) { decode_map(problem, blur, index, plane); });
  });
}

}  // namespace pyops::heatmaps
