// Tiles of pixels, with pixels on the vector lanes, and reading maps of any layout into them.
#pragma once

#include "common/cpu/block.h"
#include "common/cpu/parallel.h"
#include "common/cpu/vector_math.h"
#include "common/logits.h"

namespace pyops::cpu {

// Small enough that a tile's per-pixel accumulators stay in the L1 cache.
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

  // A prefetcher for the labels of the next flat tile. Step it once for each vector of this tile.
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

  // Reads the tile's values from a map of any dtype.
  [[gnu::noinline]] void read(const View& map, A* out) const {
    const auto read_as = [&]<class T>(T) { gather<T>(map, out, A(0), [](T v) { return A(v); }); };
    if (map.dtype >= DType::Bool) return dispatch_integer(map.dtype, read_as);
    dispatch_float(map.dtype, [&]<class T>() { read_as(T()); });
  }

  // Reads the tile's labels as `Labels::classify` gives them. Returns whether any is kWrong.
  [[gnu::noinline]] bool read(const Labels labels, int* out) const {
    dispatch_integer(labels.values.dtype, [&]<class T>(T) {
      gather<T>(labels.values, out, kIgnored, [&](T label) { return labels.classify(label); });
    });
    int lowest = 0;
    for (int i = 0, end = vectors() * kLanes<A>; i < end; ++i) lowest = std::min(lowest, out[i]);
    return lowest == kWrong;
  }

  // Reports the wrong label at index `entry` of what `read` wrote.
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
    // With many classes and few pixels, use narrower tiles so that every thread gets a task.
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

// For logits whose pixels are not adjacent. Transposes the tile's vectors from `begin` on into a
// buffer, and calls f(vector, classes, values, step) for each range of classes. `values` has one
// vector for each class, `step` elements apart. If `result` is present, the buffer is then written
// to it.
template <class T, class A, class F>
PYOPS_INLINE void for_each_transposed(const View& map, const View& result, const Tile<A>& tile,
                                      int begin, F f) {
  constexpr int L = kLanes<A>, kBufferVectors = 16 * kBlock;
  alignas(64) A values[kBufferVectors * L];
  const int classes = int(map.size[1]), batch = std::clamp(kBufferVectors / classes, 1, 15);
  for (int from = begin; from < tile.vectors(); from += batch) {
    const int to = std::min(from + batch, tile.vectors()), step = (to - from) * L;
    const int64_t x = tile.x + from * L, pixels = std::min(tile.columns - from * L, step);
    for (int first = 0; first < classes; first += kBufferVectors) {
      const Range run{first, std::min(first + kBufferVectors, classes)};
      const Matrix<const T> source{map.at<T>(tile.n, first, 0, x), map.stride[1], map.stride[3]};
      copy_matrix<T, A>(source, {values, step, 1}, run.size(), pixels, step);
      for (int v = from; v < to; ++v) {
        // Prefetch this vector's share of the next batch. If the logits are dense, that goes in the
        // order of their addresses.
        const int64_t ahead = (step + (v - from) * L) * map.stride[3] + first * (L - 1);
        for (int i = 0; i < run.size() * L && map.stride[1] == 1; i += 64 / sizeof(T)) {
          prefetch(source.data, ahead + i);
        }
        f(v, run, values + (v - from) * L, step);
      }
      if (!result.data) continue;
      const Matrix<T> target{result.at<T>(tile.n, first, 0, x), result.stride[1], result.stride[3]};
      copy_matrix<A, T>({values, step, 1}, target, run.size(), pixels, pixels);
    }
  }
}

}  // namespace pyops::cpu
