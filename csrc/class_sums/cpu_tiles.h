// The CPU kernels work on a tile of pixels with all its classes, in a buffer that fits the L1
// cache. Only the copies into and out of that buffer depend on the logits' dtype, layout and size.
#pragma once

#include "class_sums/kernels.h"
#include "cross_entropy/cpu_pixels.h"

namespace pyops::class_sums {

// A tile's logits, or what has replaced them: its vectors of pixels for each class.
template <class A>
struct Buffer {
  A* data;
  int64_t pitch;

  PYOPS_INLINE A* at(int c, int vector) const {
    return data + (c * pitch + vector * cpu::kLanes<A>);
  }
};

// Adds a tile to `sums`, which has kSums vectors for each class. If the problem wants each logit's
// loss, that replaces the logit. Defined in cpu_arithmetic.cpp, as the next is.
template <class A>
void add_tile(const Problem& problem, const cpu::Tile<A>& tile, Buffer<A> buffer, A* sums,
              Latch* latch);

// Replaces a tile's logits with their gradient.
template <class A>
void differentiate_tile(const Problem& problem, const cpu::Tile<A>& tile, Buffer<A> buffer);

// Cuts the images into tasks, and those into tiles, by the shapes alone.
template <class A>
class Tiling {
  static constexpr int L = cpu::kLanes<A>;

 public:
  explicit Tiling(const Logits& logits) : logits_(logits) {
    const int vectors =
        std::clamp(kBufferBytes / cpu::kVectorBytes / logits.classes(), 4, cpu::kTileVectors<A>);
    rows_ = int(std::min<int64_t>(ceil_div(logits.height, logits.values.size[2]), cpu::kTileRows));
    columns_ = L * int(std::clamp<int64_t>(vectors / rows_, 1, ceil_div(logits.width, L)));
    tasks_per_image_ = logits.resized ? ceil_div(logits.height, kRowsPerTask)
                                      : ceil_div(logits.width, kTilesPerTask * columns_);
  }

  int64_t tasks_per_image() const { return tasks_per_image_; }
  int64_t tasks() const { return logits_.values.size[0] * tasks_per_image_; }
  double cost() const { return logits_.pixels() * (0.3 + logits_.classes() * 0.25); }

  // A spare vector after each class keeps the classes in different sets of the cache.
  int64_t pitch() const { return rows_ * columns_ + L; }
  int64_t buffer_size() const { return logits_.classes() * pitch(); }

  // Calls f(tile) for each tile of a task.
  template <class F>
  void for_each_tile(int64_t task, F f) const {
    const int64_t n = task / tasks_per_image_, part = task % tasks_per_image_;
    if (logits_.resized) {
      const int y = int(part * kRowsPerTask);
      return for_each_tile(n, {y, int(std::min<int64_t>(y + kRowsPerTask, logits_.height))}, f);
    }
    const int64_t x = part * kTilesPerTask * columns_;
    across(n, 0, 1, x, std::min(x + kTilesPerTask * columns_, logits_.width), f);
  }

  // The same for some rows of a resized image. A tile lies between two rows of logits.
  template <class F>
  void for_each_tile(int64_t n, Range rows, F f) const {
    const ResizeAxis<A> down = logits_.down<A>();
    for (int y = rows.begin, end; y < rows.end; y = end) {
      const int cell = down.sample(y).cell;
      end = first_where({y + 1, std::min(y + rows_, rows.end)},
                        [&](int row) { return down.sample(row).cell > cell; });
      across(n, y, end - y, 0, logits_.width, f);
    }
  }

 private:
  static constexpr int kBufferBytes = 20 << 10;
  static constexpr int kTilesPerTask = 16, kRowsPerTask = 32;

  template <class F>
  void across(int64_t n, int y, int rows, int64_t x, int64_t end, F& f) const {
    for (; x < end; x += columns_) {
      f(cpu::Tile<A>{n, y, x, rows, int(std::min<int64_t>(columns_, end - x))});
    }
  }

  const Logits& logits_;
  int rows_, columns_;
  int64_t tasks_per_image_;
};

// Copies tiles of logits into a buffer for each worker, and resizes them on the way.
template <class T>
class TileReader {
  using A = Acc<T>;
  static constexpr int L = cpu::kLanes<A>;

 public:
  TileReader(const Logits& logits, const Tiling<A>& tiling, const cpu::Tasks& tasks,
             Context& context)
      : logits_(logits),
        pitch_(tiling.pitch()),
        memory_(context, tasks,
                tiling.buffer_size() + (logits.resized ? cpu::RowPair<T>::size(logits) : 0)) {
    if (!logits.resized) return;
    columns_ = cpu::columns_of<A>(logits, context);
    for (int worker = 0; worker < tasks.workers(); ++worker) {
      pairs_.emplace_back(logits, memory_[worker] + tiling.buffer_size());
    }
  }

  const cpu::Columns<A>* columns() const { return columns_; }

  Buffer<A> read(const cpu::Tile<A>& tile, int worker) {
    const Buffer<A> buffer{memory_[worker], pitch_};
    if (logits_.resized) {
      resize(tile, pairs_[worker], buffer);
    } else {
      const View& map = logits_.values;
      cpu::copy_matrix<T, A>({map.at<T>(tile.n, 0, 0, tile.x), map.stride[1], map.stride[3]},
                             {buffer.data, pitch_, 1}, map.size[1], tile.columns,
                             tile.vectors() * L);
    }
    return buffer;
  }

 private:
  [[gnu::noinline]] void resize(const cpu::Tile<A>& tile, cpu::RowPair<T>& pair,
                                const Buffer<A> buffer) const {
    pair.move_to(tile.n, logits_.down<A>().sample(int(tile.y)).cell);
    const auto fractions = cpu::row_fractions(logits_, tile);
    const int per_row = tile.vectors_per_row(), rows = tile.rows, classes = logits_.classes();
    const cpu::RowPair<T> source = pair;  // A copy, which the stores below cannot alias.
    for (int v = 0; v < per_row; ++v) {
      const cpu::Columns<A> samples = columns_[tile.x / L + v];
      for (int c = 0; c < classes; ++c) {
        cpu::Vec<A> ends[2][1];
        source.stretch(samples, c, 1, ends);
        for (int row = 0; row < rows; ++row) {
          cpu::store(buffer.at(c, row * per_row + v),
                     interpolate(ends[0][0], ends[1][0], fractions[row]));
        }
      }
    }
  }

  const Logits& logits_;
  int64_t pitch_;
  cpu::PerWorker<A> memory_;
  const cpu::Columns<A>* columns_ = nullptr;
  std::vector<cpu::RowPair<T>> pairs_;
};

// Copies a buffer to the tile's place in a map of T.
template <class T, class A = Acc<T>>
void write_tile(const Problem& problem, const cpu::Tile<A>& tile, Buffer<A> buffer,
                const View& map) {
  constexpr int L = cpu::kLanes<A>;
  const bool streams =
      map.stride[3] == 1 && tile.columns % L == 0 && cross_entropy::is_streamed<T>(problem.logits);
  const int per_row = tile.vectors_per_row();
  for (int row = 0; row < tile.rows; ++row) {
    const cpu::Matrix<T> target{map.at<T>(tile.n, 0, tile.y + row, tile.x), map.stride[1],
                                map.stride[3]};
    if (!streams) {
      cpu::copy_matrix<A, T>({buffer.at(0, row * per_row), buffer.pitch, 1}, target, map.size[1],
                             tile.columns, tile.columns);
      continue;
    }
    for (int c = 0; c < map.size[1]; ++c) {
      for (int v = 0; v < per_row; ++v) {
        cpu::stream(target.at(c, 0) + v * L, cpu::load(buffer.at(c, row * per_row + v)));
      }
    }
  }
}

}  // namespace pyops::class_sums
