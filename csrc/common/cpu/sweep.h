// Walking over logits of any layout, resized or not.
#pragma once

#include <vector>

#include "common/cpu/resize.h"

namespace pyops::cpu {

// Visits every pixel's logits once, in tasks that depend on the shapes alone.
template <class T>
class Sweep {
  using A = Acc<T>;

 public:
  // `cost` is the nanoseconds that the visitor spends on a logit.
  Sweep(const Logits& logits, double cost)
      : logits_(logits),
        flat_(logits.values),
        tasks_per_band_(logits.resized ? ceil_div(logits.height, logits.values.size[2] * kTileRows)
                                       : 0),
        count_(logits.resized ? logits.values.size[0] * logits.values.size[2] * tasks_per_band_
                              : flat_.count()),
        tasks_(count_, logits.pixels() * (1 + logits.classes() * cost), 16) {}

  int64_t count() const { return count_; }
  const Tasks& tasks() const { return tasks_; }

  // Calls visit(task, worker, tile, read) for each tile of pixels. The visitor gets the logits by
  // calling read(f), which calls f(vector, first, count, logit) for each vector of pixels and each
  // group of classes, in order. There logit(j) returns the vector for class first + j.
  template <class Visit>
  void run(Context& context, Visit visit) const {
    if (logits_.resized) return run_resized(context, visit);
    tasks_.run([&](int64_t task, int worker) {
      const Tile<A> tile = flat_[task];
      visit(task, worker, tile, [&](auto f) { read_flat(tile, f); });
    });
  }

  // The same, for logits that are known to be resized.
  template <class Visit>
  void run_resized(Context& context, Visit visit) const {
    const Columns<A>* columns = columns_of<A>(logits_, context);
    const PerWorker<A> memory(context, tasks_, RowPair<T>::size(logits_));
    std::vector<RowPair<T>> pairs;
    for (int worker = 0; worker < tasks_.workers(); ++worker) {
      pairs.emplace_back(logits_, memory[worker]);
    }
    const ResizeAxis<A> down = logits_.down<A>();
    tasks_.run([&](int64_t task, int worker) {
      const int64_t n = task / tasks_per_band_ / down.cells, part = task % tasks_per_band_;
      const int cell = int(task / tasks_per_band_ % down.cells);
      const Range band = down.band(cell);
      const Range rows{int(band.begin + band.size() * part / tasks_per_band_),
                       int(band.begin + band.size() * (part + 1) / tasks_per_band_)};
      for_each_tile<A>(logits_, n, rows, [&](const Tile<A>& tile) {
        pairs[worker].move_to(n, cell);
        visit(task, worker, tile, [&](auto f) { read_resized(pairs[worker], columns, tile, f); });
      });
    });
  }

 private:
  template <class F>
  PYOPS_INLINE void read_flat(const Tile<A>& tile, F f) const {
    const View& map = logits_.values;
    const int64_t step = map.stride[1];
    const int direct_vectors = map.stride[3] == 1 ? tile.columns / kLanes<A> : 0;
    for_each_group({0, logits_.classes()}, [&](int first, auto count) {
      const T* source = map.at<T>(tile.n, first, 0, tile.x);
      // These runs are too short to trigger the hardware prefetcher. So prefetch the next group of
      // classes, or after the last group the next tile's first.
      const int classes_left = logits_.classes() - first - kGroup;
      const int64_t ahead = classes_left > 0 ? kGroup * step : tile.columns - first * step;
      const int next_classes =
          std::min(classes_left > 0 ? classes_left : logits_.classes(), kGroup);
      for (int v = 0; v < direct_vectors; ++v, source += kLanes<A>) {
        for (int j = 0; j < next_classes; ++j) prefetch(source, ahead + j * step);
        f(v, first, count, [&](int j) { return load(source + j * step); });
      }
    });
    for_each_transposed<T>(map, {}, tile, direct_vectors,
                           [&](int v, Range classes, const A* values, int class_stride) {
                             for_each_group(classes, [&](int first, auto count) {
                               const A* source = values + (first - classes.begin) * class_stride;
                               f(v, first, count,
                                 [&](int j) { return load(source + j * class_stride); });
                             });
                           });
  }

  template <class F>
  PYOPS_INLINE void read_resized(const RowPair<T>& pair, const Columns<A>* columns,
                                 const Tile<A>& tile, F f) const {
    const auto fractions = row_fractions(logits_, tile);
    const int per_row = tile.vectors_per_row(), classes = logits_.classes();
    for (int v = 0; v < per_row; ++v) {
      for_each_group({0, classes}, [&](int first, auto count) {
        Vec<A> rows[2][kGroup];
        pair.stretch(columns[tile.x / kLanes<A> + v], first, count, rows);
        for (int row = 0; row < tile.rows; ++row) {
          f(row * per_row + v, first, count,
            [&](int j) { return interpolate(rows[0][j], rows[1][j], fractions[row]); });
        }
      });
    }
  }

  const Logits& logits_;
  FlatTiles<A> flat_;
  int64_t tasks_per_band_;
  int64_t count_;
  Tasks tasks_;
};

}  // namespace pyops::cpu
