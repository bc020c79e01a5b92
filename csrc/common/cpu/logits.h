// Walking over logits of any layout, resized or not, with pixels on the vector lanes.
#pragma once

#include <vector>

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"
#include "common/logits.h"

namespace pyops::cpu {

// A tile's running values stay in the first-level cache.
constexpr int kTilePixels = 1024;
// The shape of a resized tile, whose rows all lie between the same two rows of logits.
constexpr int kTileRows = 8, kTileColumns = kTilePixels / kTileRows;
// Classes that are transposed at a time.
constexpr int kBlock = 16;

template <class A>
constexpr int kTileVectors = kTilePixels / kLanes<A>;

// A rectangle of pixels. Each of its rows is padded to whole vectors.
template <class A>
struct Tile {
  int64_t n, y, x;
  int rows, columns;

  int vectors_per_row() const { return ceil_div(columns, kLanes<A>); }
  int vectors() const { return rows * vectors_per_row(); }

  // Calls f(vector, y, x, count) for each vector, where `count` is the pixels left in its row.
  template <class F>
  PYOPS_INLINE void for_each_vector(F f) const {
    for (int row = 0, v = 0; row < rows; ++row) {
      for (int i = 0; i < columns; i += kLanes<A>) f(v++, y + row, x + i, columns - i);
    }
  }

  // For the labels of the next flat tile, in a step for each vector.
  Prefetcher next_labels(const View& map) const {
    return dispatch_integer(map.dtype, [&]<class T>(T) {
      const int64_t count = std::min<int64_t>(map.size[3] - x - columns, columns);
      if (rows > 1 || map.stride[3] != 1) return Prefetcher();
      return Prefetcher(map.at<T>(n, 0, y, x + columns), count * sizeof(T), vectors());
    });
  }

  // Sets the tile's entries of `out` to convert(value in `map`), and the padding to `fill`.
  template <class T, class Out, class Convert>
  PYOPS_INLINE void gather(const View& map, Out* __restrict out, Out fill, Convert convert) const {
    const int count = columns, padded = vectors_per_row() * kLanes<A>;
    const int64_t step = map.stride[3];
    for (int row = 0; row < rows; ++row, out += padded) {
      const T* source = map.at<T>(n, 0, y + row, x);
      if (step == 1) {
        for (int i = 0; i < count; ++i) out[i] = convert(source[i]);
      } else {
        for (int i = 0; i < count; ++i) out[i] = convert(source[i * step]);
      }
      std::fill(out + count, out + padded, fill);
    }
  }

  // The tile's entries of a map of any dtype.
  [[gnu::noinline]] void read(const View& map, A* out) const {
    const auto as = [&]<class T>(T) { gather<T>(map, out, A(0), [](T v) { return A(v); }); };
    if (map.dtype >= DType::Bool) return dispatch_integer(map.dtype, as);
    dispatch_float(map.dtype, [&]<class T>() { as(T()); });
  }

  // The tile's classes, kIgnored or kWrong. Returns whether any is wrong.
  [[gnu::noinline]] bool read(const Labels labels, int* out) const {
    dispatch_integer(labels.values.dtype, [&]<class T>(T) {
      gather<T>(labels.values, out, kIgnored, [&](T label) { return labels.classify(label); });
    });
    int least = 0;
    for (int i = 0, end = vectors() * kLanes<A>; i < end; ++i) least = std::min(least, out[i]);
    return least == kWrong;
  }

  void report(Latch* latch, const Labels& labels, int entry) const {
    const int padded = vectors_per_row() * kLanes<A>;
    const int64_t line = n * labels.values.size[2] + y + entry / padded;
    cpu::report(latch, labels.wrong(line * labels.values.size[3] + x + entry % padded));
  }
};

// Cuts a flattened [N, C, 1, P] map into tiles, by its shape alone.
template <class A>
class FlatTiles {
 public:
  explicit FlatTiles(const View& map) : images_(map.size[0]), width_(map.size[3]) {
    // Few pixels of many classes must still make enough tasks.
    while (map.size[1] > 64 && columns_ > kLanes<A> && count() < 16) columns_ /= 2;
  }

  int64_t count() const { return images_ * ceil_div(width_, columns_); }

  Tile<A> operator[](int64_t index) const {
    const int64_t per_image = ceil_div(width_, columns_), x = index % per_image * columns_;
    return {index / per_image, 0, x, 1, int(std::min<int64_t>(columns_, width_ - x))};
  }

 private:
  int64_t images_, width_;
  int columns_ = kTilePixels;
};

// Some classes of a vector of pixels, as a strip that `pack` turns into one vector for each class.
template <class T, class A>
Strip<T> classes_of(const View& map, const Tile<A>& tile, int vector, Range classes) {
  const int offset = vector * kLanes<A>;
  return {map.at<T>(tile.n, classes.begin, 0, tile.x + offset), map.stride[3], map.stride[1],
          std::min(tile.columns - offset, kLanes<A>), classes.size()};
}

// Calls f(vector, classes, values) for runs of classes of the tile's vectors from `begin` on.
// `values` is a copy with one vector for each class of the run.
template <class T, class A, class F>
PYOPS_INLINE void for_each_transposed(const View& map, const Tile<A>& tile, int begin, F f) {
  constexpr int kRun = 16 * kBlock;
  alignas(64) A values[kRun * kLanes<A>];
  const int classes = int(map.size[1]);
  // Few classes are copied one value at a time. A vector's load would stall on those stores, so
  // several vectors are copied before the first is used.
  const int batch = classes < kLanes<A> ? kRun / kLanes<A> : 1;
  for (int from = begin; from < tile.vectors(); from += batch) {
    const int to = std::min(from + batch, tile.vectors());
    for (int first = 0; first < classes; first += kRun) {
      const Range run{first, std::min(first + kRun, classes)};
      const int size = run.size() * kLanes<A>;
      for (int v = from; v < to; ++v) {
        const Strip<const T> strip = classes_of<const T>(map, tile, v, run);
        // The same share of the vector after next, in the order of its addresses if it is dense.
        const bool has_next = map.stride[1] == 1 && tile.x + (v + 2) * kLanes<A> < map.size[3];
        for (int i = 0; i < size && has_next; i += 64 / sizeof(T)) {
          prefetch(strip.data - first, (2 * map.stride[3] + first) * kLanes<A> + i);
        }
        pack<kLanes<A>>(strip, values + (v - from) * size);
      }
      for (int v = from; v < to; ++v) f(v, run, values + (v - from) * size);
    }
  }
}

// The two rows of logits that a band of pixels lies between, with classes on the lanes.
template <class T>
class RowPair {
  using A = Acc<T>;

 public:
  // A row is [block of classes][cell][kBlock], with a spare cell that is never given weight.
  static int64_t block_size(const Logits& logits) { return (logits.values.size[3] + 1) * kBlock; }
  static int64_t row_size(const Logits& logits) {
    return ceil_div(logits.classes(), kBlock) * block_size(logits);
  }

  // One block of classes of one row of a map like the logits.
  template <class U>
  static Strip<U> strip(const View& map, int64_t n, int first, int row) {
    return {map.at<U>(n, first, row), map.stride[1], map.stride[3],
            int(std::min<int64_t>(kBlock, map.size[1] - first)), map.size[3]};
  }

  // `memory` has room for two rows.
  RowPair(const Logits& logits, A* memory)
      : logits_(logits), rows_{memory, memory + row_size(logits)} {}

  void move_to(int64_t n, int cell) {
    if (n == n_ && cell == cell_) return;
    if (n == n_ && cell == cell_ + 1) {
      std::swap(rows_[0], rows_[1]);
    } else {
      read(n, cell, rows_[0]);
    }
    read(n, logits_.down<A>().next(cell), rows_[1]);
    n_ = n, cell_ = cell;
  }

  // Both rows at a vector of columns, for the block of classes from `first` on: out[row][class].
  PYOPS_INLINE void stretch(const Sample<A>* columns, int first, Vec<A> (&out)[2][kBlock]) const {
    const int count = std::min(kBlock, logits_.classes() - first);
    for (int row = 0; row < 2; ++row) {
      for (int c = 0; c < count; c += kLanes<A>) {
        const A* block = rows_[row] + first / kBlock * block_size(logits_) + c;
        Vec<A> square[kLanes<A>];
        PYOPS_UNROLL
        for (int i = 0; i < kLanes<A>; ++i) {
          const A* cell = block + columns[i].cell * kBlock;
          square[i] = interpolate(load(cell), load(cell + kBlock), columns[i].fraction);
        }
        transpose(square);
        PYOPS_UNROLL
        for (int i = 0; i < kLanes<A>; ++i) out[row][c + i] = square[i];
      }
    }
  }

 private:
  void read(int64_t n, int row, A* target) const {
    for (int first = 0; first < logits_.classes(); first += kBlock, target += block_size(logits_)) {
      pack<kBlock>(strip<const T>(logits_.values, n, first, row), target);
    }
  }

  const Logits& logits_;
  A* rows_[2];
  int64_t n_ = -1;
  int cell_ = 0;
};

// Each column's sample, padded with the last to a whole vector.
template <class A>
const Sample<A>* sample_columns(const Logits& logits, Context& context) {
  const ResizeAxis<A> axis = logits.across<A>();
  Sample<A>* samples = context.scratch<Sample<A>>(axis.pixels + kLanes<A>);
  for (int x = 0; x < axis.pixels + kLanes<A>; ++x) {
    samples[x] = axis.sample(std::min(x, axis.pixels - 1));
  }
  return samples;
}

// Calls f(tile) for the tiles of some rows of one band.
template <class A, class F>
PYOPS_INLINE void for_each_tile(const Logits& logits, int64_t n, Range rows, F f) {
  for (int y = rows.begin; y < rows.end; y += kTileRows) {
    for (int64_t x = 0; x < logits.width; x += kTileColumns) {
      f(Tile<A>{n, y, x, std::min(kTileRows, rows.end - y),
                int(std::min<int64_t>(kTileColumns, logits.width - x))});
    }
  }
}

// Visits every pixel's logits once, in tasks that depend on the shapes alone.
template <class T>
class Sweep {
  using A = Acc<T>;

 public:
  // `cost` is the nanoseconds that the visitor spends on a logit.
  Sweep(const Logits& logits, double cost)
      : logits_(logits),
        flat_(logits.values),
        parts_(logits.resized ? ceil_div(logits.height, logits.values.size[2] * kTileRows) : 0),
        count_(logits.resized ? logits.values.size[0] * logits.values.size[2] * parts_
                              : flat_.count()),
        tasks_(count_, logits.pixels() * (1 + logits.classes() * cost), 16) {}

  int64_t count() const { return count_; }
  const Tasks& tasks() const { return tasks_; }

  // Calls visit(task, worker, tile, read). Then read(f) calls f(vector, first, count, logit) for
  // each vector's groups of classes in order, where logit(j) is the vector of class first + j.
  template <class Visit>
  void run(Context& context, Visit visit) const {
    if (logits_.resized) return run_resized(context, visit);
    tasks_.run([&](int64_t task, int worker) {
      const Tile<A> tile = flat_[task];
      visit(task, worker, tile, [&](auto f) { read_flat(tile, f); });
    });
  }

 private:
  template <class F>
  PYOPS_INLINE void read_flat(const Tile<A>& tile, F f) const {
    const View& map = logits_.values;
    const int64_t step = map.stride[1];
    const int whole = map.stride[3] == 1 ? tile.columns / kLanes<A> : 0;
    for_each_group({0, logits_.classes()}, [&](int first, auto count) {
      const T* source = map.at<T>(tile.n, first, 0, tile.x);
      // The processor's own prefetcher never gets going on runs this short. This asks for the next
      // group, which after the last is the next tile's first.
      const int later = logits_.classes() - first - kGroup;
      const int64_t ahead = later > 0 ? kGroup * step : tile.columns - first * step;
      const int rows = std::min(later > 0 ? later : logits_.classes(), kGroup);
      for (int v = 0; v < whole; ++v, source += kLanes<A>) {
        for (int j = 0; j < rows; ++j) prefetch(source, ahead + j * step);
        f(v, first, count, [&](int j) { return load(source + j * step); });
      }
    });
    for_each_transposed<T>(map, tile, whole, [&](int v, Range classes, const A* values) {
      for_each_group(classes, [&](int first, auto count) {
        const A* source = values + (first - classes.begin) * kLanes<A>;
        f(v, first, count, [&](int j) { return load(source + j * kLanes<A>); });
      });
    });
  }

  template <class F>
  PYOPS_INLINE void read_resized(const RowPair<T>& pair, const Sample<A>* columns,
                                 const Tile<A>& tile, F f) const {
    const ResizeAxis<A> down = logits_.down<A>();
    A fractions[kTileRows];
    for (int row = 0; row < tile.rows; ++row) fractions[row] = down.sample(tile.y + row).fraction;
    const int per_row = tile.vectors_per_row(), classes = logits_.classes();
    for (int v = 0; v < per_row; ++v) {
      for (int block = 0; block < classes; block += kBlock) {
        Vec<A> rows[2][kBlock];
        pair.stretch(columns + tile.x + v * kLanes<A>, block, rows);
        for_each_group({block, std::min(block + kBlock, classes)}, [&](int first, auto count) {
          const Vec<A>*upper = rows[0] + (first - block), *lower = rows[1] + (first - block);
          for (int row = 0; row < tile.rows; ++row) {
            f(row * per_row + v, first, count,
              [&](int j) { return interpolate(upper[j], lower[j], fractions[row]); });
          }
        });
      }
    }
  }

  template <class Visit>
  void run_resized(Context& context, Visit visit) const {
    const Sample<A>* columns = sample_columns<A>(logits_, context);
    const PerWorker<A> memory(context, tasks_, 2 * RowPair<T>::row_size(logits_));
    std::vector<RowPair<T>> pairs;
    for (int worker = 0; worker < tasks_.workers(); ++worker) {
      pairs.emplace_back(logits_, memory[worker]);
    }
    const ResizeAxis<A> down = logits_.down<A>();
    tasks_.run([&](int64_t task, int worker) {
      const int64_t n = task / parts_ / down.cells, part = task % parts_;
      const int cell = int(task / parts_ % down.cells);
      const Range band = down.band(cell);
      const Range rows{int(band.begin + band.size() * part / parts_),
                       int(band.begin + band.size() * (part + 1) / parts_)};
      for_each_tile<A>(logits_, n, rows, [&](const Tile<A>& tile) {
        pairs[worker].move_to(n, cell);
        visit(task, worker, tile, [&](auto f) { read_resized(pairs[worker], columns, tile, f); });
      });
    });
  }

  const Logits& logits_;
  FlatTiles<A> flat_;
  int64_t parts_;  // Tasks for each band.
  int64_t count_;
  Tasks tasks_;
};

}  // namespace pyops::cpu
