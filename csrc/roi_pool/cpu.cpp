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
constexpr int kLeastForVectors = 8;

// Sources are [block of channels][box][bin][channel], so that each task's are one run.
int* sources_of(const Problem& problem, int64_t box, int64_t first, int channels) {
  return problem.sources + (first * problem.pooled.size[0] + box * channels) * problem.bins();
}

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
    for (int j = 0; j < region.x.bins; ++j, values += N, sources += channels) {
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
                  sources_of(problem, k, first, channels), channels);
      unpack<N>(values[worker], Strip<T>{pooled.at<T>(k, first), pooled.stride[1], pooled.stride[3],
                                         channels, problem.bins()});
    }
  });
}

// Adds one box's grads[bin][N] to `sums`, which is [pixel][N] over `pixels` of the plane.
template <int N, class A>
PYOPS_FLATTEN void add_box(const Problem& problem, const Region<A>& region, const int* sources,
                           const A* grads, int channels, Range pixels, A* sums, Prefetcher next) {
  const int width = int(problem.map.size[3]);
  for (int i = 0; i < region.y.bins; ++i) {
    const Range rows = region.y[i];
    for (int j = 0; j < region.x.bins; ++j, sources += channels, grads += N) {
      next.step();
      if constexpr (N > 1) {
        // In a small bin, a vector for each pixel is less work than a scalar for each channel.
        const Range columns = region.x[j];
        if (channels == N && int64_t(rows.size()) * columns.size() <= 2 * N) {
          const auto at = __builtin_convertvector(load_bits<Vec<int, N>>(sources),
                                                  decltype(Vec<A>() < Vec<A>()));
          const Vec<A> grad = load(grads);
          for (int y = rows.begin; y < rows.end; ++y) {
            for (int pixel = y * width + columns.begin; pixel < y * width + columns.end; ++pixel) {
              A* const sum = sums + int64_t(pixel - pixels.begin) * N;
              store(sum, load(sum) + (at == pixel ? grad : Vec<A>{}));
            }
          }
          continue;
        }
      }
      for (int c = 0; c < channels; ++c) {
        if (pixels.contains(sources[c]))
          sums[int64_t(sources[c] - pixels.begin) * N + c] += grads[c];
      }
    }
  }
}

template <int N, class T>
void scatter(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const View &map = problem.map, &pooled = problem.pooled;
  const Plan<A> plan(problem, nullptr);
  const int64_t blocks = ceil_div(map.size[1], N), size = map.size[2] * map.size[3];
  const Tasks tasks(map.size[0] * blocks, map.size[1] * (0.3 * map.size[0] * size +
                                                         double(pooled.size[0]) * problem.bins()));
  const PerWorker<A> sums(context, tasks, size * N),
      grads(context, tasks, int64_t(problem.bins()) * N);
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
      const int columns = int(pooled.size[3]);
      const bool is_flat = pooled.stride[2] == columns * pooled.stride[3];
      for (int i = 0; i < (is_flat ? 1 : pooled.size[2]); ++i) {
        pack<N>(Strip<const T>{pooled.at<T>(k, first, i), pooled.stride[1], pooled.stride[3],
                               channels, is_flat ? problem.bins() : columns},
                grads[worker] + i * columns * N);
      }
      // Boxes of one image usually follow each other.
      const bool has_next = k + 1 < pooled.size[0] && is_flat && pooled.stride[1] == problem.bins();
      const Prefetcher next(pooled.at<T>(k + has_next, first),
                            has_next * sizeof(T) * channels * problem.bins(), problem.bins());
      add_box<N>(problem, plan.regions[k], sources_of(problem, k, first, channels), grads[worker],
                 channels, {int(begin), int(end)}, sum, next);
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
