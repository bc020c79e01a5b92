// RoIPool on the CPU, with channels on the vector lanes. Forward copies the part of a map that the
// boxes cover into blocks of channels. In backward a task owns a block of channels of one image.
#include <map>
#include <vector>

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "roi_pool/math.h"

namespace pyops::roi_pool {
namespace {

using namespace cpu;

// With fewer channels, they are taken singly.
constexpr int kLeastForVectors = 3;

// Boxes of one image, and the rectangle that holds them.
struct Group {
  int image;
  Range rows{}, columns{};
  std::vector<int> boxes{};

  int64_t area() const { return int64_t(rows.size()) * columns.size(); }

  void add(int box, Range y, Range x) {
    boxes.push_back(box);
    if (y.empty() || x.empty()) return;
    const auto hull = [](Range a, Range b) {
      return a.empty() ? b : Range{std::min(a.begin, b.begin), std::max(a.end, b.end)};
    };
    rows = hull(rows, y), columns = hull(columns, x);
  }
};

template <class A>
struct Plan {
  std::vector<Region<A>> regions;
  std::map<int, Group> images;

  Plan(const Problem& problem, Latch* latch) {
    for (int k = 0; k < problem.boxes.size[0]; ++k) {
      const auto& region = regions.emplace_back(
          locate<A>(problem, k, [&](const WrongValue& wrong) { report(latch, wrong); }));
      add_to(images.try_emplace(region.image, Group{region.image}).first->second, k);
    }
  }

  void add_to(Group& group, int k) const {
    group.add(k, regions[k].y.pixels(), regions[k].x.pixels());
  }

  // At least `wanted` groups if there are boxes enough. Boxes that share little are copied singly.
  std::vector<Group> groups(int64_t wanted, double& pixels) const {
    std::vector<Group> result;
    for (const auto& [image, all] : images) {
      double covered = 0;
      for (const int k : all.boxes)
        covered += double(regions[k].y.pixels().size()) * regions[k].x.pixels().size();
      pixels += covered;
      const size_t size =
          covered < all.area() ? 1 : ceil_div(all.boxes.size(), ceil_div(wanted, images.size()));
      for (size_t i = 0; i < all.boxes.size(); ++i) {
        if (i % size == 0) result.push_back({image});
        add_to(result.back(), all.boxes[i]);
      }
    }
    return result;
  }
};

// Pools one box from `packed`, which is [row][column][N] over the group's rectangle, into
// values[bin][N] and its sources.
template <int N, class A>
PYOPS_FLATTEN void pool_box(const Problem& problem, const Group& group, const Region<A>& region,
                            const A* packed, A* values, int* sources, int channels) {
  using V = std::conditional_t<N == 1, A, Vec<A>>;
  using I = std::conditional_t<N == 1, int, decltype(V() < V())>;
  const int width = int(problem.map.size[3]);
  for (int i = 0; i < region.y.bins; ++i) {
    const Range rows = region.y[i];
    for (int j = 0; j < region.x.bins; ++j, values += N, sources += problem.map.size[1]) {
      const Range columns = region.x[j];
      Maximum<V, I> maximum{splat<V>(region.initial(rows, columns)), I{} - 1};
      for (int y = rows.begin; y < rows.end && !columns.empty(); ++y) {
        const A* pixel = packed + N * (int64_t(y - group.rows.begin) * group.columns.size() +
                                       (columns.begin - group.columns.begin));
        I at = I{} + (y * width + columns.begin);
        for (int x = 0; x < columns.size(); ++x, at += 1)
          maximum.offer(load_bits<V>(pixel + x * N), at);
      }
      store_bits(values, maximum.value);
      if constexpr (N == 1) {
        *sources = maximum.source;
      } else {
        const auto narrow = __builtin_convertvector(maximum.source, Vec<int, N>);
        channels == N ? store_bits(sources, narrow)
                      : void(memcpy(sources, &narrow, channels * sizeof(int)));
      }
    }
  }
}

template <int N, class T>
void pool(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const View &map = problem.map, &pooled = problem.pooled;
  const Plan<A> plan(problem, context.latch);
  const int64_t blocks = ceil_div(map.size[1], N);
  if (blocks == 0) return;
  double pixels = 8.0 * pooled.size[0] * problem.bins();
  const std::vector<Group> groups = plan.groups(ceil_div<int64_t>(max_workers(), blocks), pixels);
  int64_t largest = 0;
  for (const Group& group : groups) largest = std::max(largest, group.area());

  const Tasks tasks(groups.size() * blocks, pixels * blocks);
  const PerWorker<A> packed(context, tasks, largest * N),
      values(context, tasks, int64_t(problem.bins()) * N);
  tasks.run([&](int64_t task, int worker) {
    const Group& group = groups[task / blocks];
    const int64_t first = task % blocks * N;
    const int channels = int(std::min<int64_t>(N, map.size[1] - first)),
              width = group.columns.size();
    for (int y = 0; y < group.rows.size(); ++y) {
      pack<N>(
          Strip<const T>{map.at<T>(group.image, first, group.rows.begin + y, group.columns.begin),
                         map.stride[1], map.stride[3], channels, width},
          packed[worker] + int64_t(y) * width * N);
    }
    for (const int k : group.boxes) {
      pool_box<N>(problem, group, plan.regions[k], packed[worker], values[worker],
                  problem.sources_of(k, 0, first), channels);
      unpack<N>(values[worker], Strip<T>{pooled.at<T>(k, first), pooled.stride[1], pooled.stride[3],
                                         channels, problem.bins()});
    }
  });
}

template <int N, class T>
void scatter(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const View &map = problem.map, &pooled = problem.pooled;
  const Plan<A> plan(problem, nullptr);
  const int64_t blocks = ceil_div(map.size[1], N), size = map.size[2] * map.size[3];
  const Tasks tasks(map.size[0] * blocks, map.size[1] * (0.3 * map.size[0] * size +
                                                         double(pooled.size[0]) * problem.bins()));
  const PerWorker<A> sums(context, tasks, size * N);
  tasks.run([&](int64_t task, int worker) {
    const int64_t n = task / blocks, first = task % blocks * N;
    const int channels = int(std::min<int64_t>(N, map.size[1] - first));
    const auto strip = [&](int64_t begin, int64_t end) {
      return Strip<T>{map.at<T>(n, first) + begin * map.stride[3], map.stride[1], map.stride[3],
                      channels, end - begin};
    };
    const auto group = plan.images.find(int(n));
    if (group == plan.images.end()) return clear(strip(0, size));

    // Only the rows that the boxes cover are summed.
    const int64_t begin = group->second.rows.begin * map.size[3],
                  end = group->second.rows.end * map.size[3];
    A* const sum = sums[worker];
    std::fill_n(sum, (end - begin) * N, A(0));
    for (const int k : group->second.boxes) {
      for (int bin = 0; bin < problem.bins(); ++bin) {
        const int* sources = problem.sources_of(k, bin, first);
        prefetch(sources, problem.bins() * pooled.size[1]);
        const T* grad =
            pooled.at<T>(k, first, bin / int(pooled.size[3]), bin % int(pooled.size[3]));
        for (int c = 0; c < channels; ++c) {
          const int64_t pixel = sources[c] - begin;
          if (pixel >= 0 && pixel < end - begin)
            sum[pixel * N + c] += A(grad[c * pooled.stride[1]]);
        }
      }
    }
    clear(strip(0, begin));
    unpack<N>(sum, strip(begin, end));
    clear(strip(end, size));
  });
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.map.dtype, [&]<class T>() {
    if (problem.map.size[1] < kLeastForVectors) return pool<1, T>(problem, context);
    pool<kLanes<Acc<T>>, T>(problem, context);
  });
}

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.map.dtype, [&]<class T>() {
    if (problem.map.size[1] < kLeastForVectors) return scatter<1, T>(problem, context);
    scatter<kLanes<Acc<T>>, T>(problem, context);
  });
}

}  // namespace pyops::roi_pool
