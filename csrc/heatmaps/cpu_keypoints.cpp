// Keypoint R-CNN's decoding on the CPU, a vector of resized rows at a time.
#include <vector>

#include "heatmaps/bicubic.h"
#include "heatmaps/cpu_planes.h"

namespace pyops::heatmaps {
namespace {

using namespace cpu;

template <class A>
PYOPS_FLATTEN Best<A, int> find_peak(const A* plane, int height, int width, const Roi<A>& roi) {
  constexpr int L = kLanes<A>;
  std::vector<Cubic<A>> across(roi.columns);
  for (int x = 0; x < roi.columns; ++x) across[x] = Cubic<A>::at(x, A(width) / A(roi.columns));
  std::vector<A> columns(ceil_div(width, L) * L * L);  // [column of the map][resized row]

  Best<A, int> best{-kInfinity<A>, 0};
  for (int y = 0; y < roi.rows; y += L) {
    const int rows = std::min(L, roi.rows - y);
    Cubic<A> down[L];
    for (int i = 0; i < rows; ++i) down[i] = Cubic<A>::at(y + i, A(height) / A(roi.rows));
    for (int x = 0; x < width; x += L) {
      // The last vector overlaps the one before it, if there is one.
      const int first = std::max(std::min(x, width - L), 0);
      const auto row = [&](int r) {
        return load_up_to(plane + r * width + first, width - first, A(0));
      };
      Vec<A> square[L] = {};
      for (int i = 0; i < rows; ++i) {
        square[i] = Neighbours<Vec<A>>::of(down[i].cell, height, row).mix(down[i]);
      }
      transpose(square);
      PYOPS_UNROLL
      for (int i = 0; i < L; ++i) store(&columns[(first + i) * L], square[i]);
    }
    const auto row_best = best_in_rows<Vec<A>>(
        roi.columns, width, [&](int x) { return across[x]; },
        [&](int j) { return load(&columns[j * L]); });
    for (int i = 0; i < rows; ++i)
      best.offer(row_best.value[i], (y + i) * roi.columns + int(row_best.index[i]));
  }
  return best;
}

}  // namespace

void keypoints(const Keypoints& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    const View& maps = problem.maps;
    double area = 0;
    for (int64_t n = 0; n < maps.size[0]; ++n) {
      const Roi<A> roi(problem.rois, n);
      if (roi.is_too_large()) return report(context.latch, roi.wrong(n));
      area += double(roi.rows) * (roi.columns + maps.size[3]) / maps.size[0];
    }
    for_each_plane<T>(maps, {}, context, 200 + area * 0.2, [&](int64_t index, const A* plane, A*) {
      const Roi<A> roi(problem.rois, index / maps.size[1]);
      roi.write(problem, index, find_peak(plane, maps.size[2], maps.size[3], roi));
    });
  });
}

}  // namespace pyops::heatmaps
