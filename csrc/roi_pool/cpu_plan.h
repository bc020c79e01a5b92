// The grouping of boxes and the layout of sources that the CPU forward and backward kernels share.
#pragma once

#include <map>
#include <vector>

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "roi_pool/math.h"

namespace pyops::roi_pool {

using namespace cpu;

// The values of N channels, and the pixel index that each came from.
template <class A, int N>
using Values = std::conditional_t<N == 1, A, Vec<A, N>>;
template <class A, int N>
using Indices = std::conditional_t<N == 1, int, Integers<A, N>>;

// Sources are [box][block of channels][bin][channel].
inline int* sources_of(const Problem& problem, int64_t box, int64_t first_channel) {
  return problem.sources + (box * problem.pooled.size[1] + first_channel) * problem.bins();
}

// How far ahead a task prefetches sources: to its block of a later box, about 4 KB of work away.
// The hardware prefetcher stops at each page boundary.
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

  // Splits the boxes into at least `wanted` groups if there are enough, and adds the pixels that
  // they cover to `pixels`. If an image's boxes cover less than their bounding rectangle, each is
  // its own group, which copies less.
  std::vector<Group> groups(int64_t wanted, double& pixels) const {
    std::vector<Group> result;
    for (const auto& [image, image_group] : images) {
      double covered = 0;
      for (const int k : image_group.boxes)
        covered += double(regions[k].y.pixels().size()) * regions[k].x.pixels().size();
      pixels += covered;
      const size_t group_size =
          covered < image_group.area()
              ? 1
              : ceil_div(image_group.boxes.size(), ceil_div(wanted, images.size()));
      for (size_t i = 0; i < image_group.boxes.size(); ++i) {
        if (i % group_size == 0) result.push_back({image});
        add_to(result.back(), image_group.boxes[i]);
      }
    }
    return result;
  }
};

}  // namespace pyops::roi_pool
