// The grouping of boxes and the layout of sources that the CPU forward and backward kernels share.
#pragma once

#include <map>
#include <vector>

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "roi_pool/math.h"

namespace pyops::roi_pool {

using namespace cpu;

// N channels of a pixel, and where each is from.
template <class A, int N>
using Values = std::conditional_t<N == 1, A, Vec<A, N>>;
template <class A, int N>
using Places = std::conditional_t<N == 1, int, Integers<A, N>>;

// Sources are [box][block of channels][bin][channel].
inline int* sources_of(const Problem& problem, int64_t box, int64_t first_channel) {
  return problem.sources + (box * problem.pooled.size[1] + first_channel) * problem.bins();
}

// How far ahead a task prefetches sources: to its block of a later box, about 4 KB of work away.
// The processor's own prefetcher stops at each page.
inline int64_t sources_ahead(const Problem& problem, int block_channels) {
  const int64_t boxes = std::max<int64_t>(1024 / (int64_t(problem.bins()) * block_channels), 1);
  return boxes * problem.pooled.size[1] * problem.bins();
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
    rows = rows.hull(y), columns = columns.hull(x);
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

}  // namespace pyops::roi_pool
