// The class sums and their gradient on the CPU: the tasks, and the backward of the resize.
#include "class_sums/cpu_tiles.h"
#include "cross_entropy/cpu_scatter.h"

namespace pyops::class_sums {
namespace {

using namespace cpu;

// Adds up the tasks' sums of each image, in order.
template <class A>
void add_tasks(const Problem& problem, const A* partials, int64_t tasks_per_image) {
  const int64_t count = int64_t(problem.logits.classes()) * kSums;
  std::vector<double> totals(count);
  for (int64_t n = 0; n < problem.sums.size[0]; ++n) {
    std::fill(totals.begin(), totals.end(), 0);
    for (int64_t task = 0; task < tasks_per_image; ++task, partials += count) {
      for (int64_t i = 0; i < count; ++i) totals[i] += partials[i];
    }
    std::copy(totals.begin(), totals.end(), problem.sums.at<A>(n));
  }
}

// Takes the gradient of resized logits back to the logits. Tiles are first added down into "lines":
// one for each row of logits and class, as wide as the target. Lines are then added across, kBlock
// at a time, so with few classes several rows are collected first.
template <class A>
class Lines {
  static constexpr int L = kLanes<A>;

 public:
  static int64_t size(const Logits& logits) {
    return (rows(logits) + 1) * logits.classes() * pitch(logits) +
           (logits.values.size[3] + 1) * kBlock;
  }

  // The rows that are collected.
  static int rows(const Logits& logits) { return std::max(kBlock / logits.classes(), 1); }

  // `memory` has room for size(logits) values.
  Lines(const Logits& logits, const Columns<A>* columns, A* memory)
      : logits_(logits),
        columns_(columns),
        pitch_(pitch(logits)),
        row_size_(logits.classes() * pitch_),
        lines_(memory),
        cells_(memory + (rows(logits) + 1) * row_size_) {}

  void clear(int row) const { std::fill_n(lines_ + row * row_size_, row_size_, A(0)); }

  void move_to_top(int row) const { std::copy_n(lines_ + row * row_size_, row_size_, lines_); }

  // Adds a tile's gradient to the two rows that it lies between, from `row` on.
  [[gnu::noinline]] void add_down(const Tile<A>& tile, const Buffer<A> buffer, int row) const {
    const auto fractions = row_fractions(logits_, tile);
    const int per_row = tile.vectors_per_row(), height = tile.rows, classes = logits_.classes();
    const int64_t row_size = row_size_;
    for (int c = 0; c < classes; ++c) {
      A* line = lines_ + row * row_size + c * pitch_ + tile.x;
      for (int v = 0; v < per_row; ++v, line += L) {
        Vec<A> upper = load(line), lower = load(line + row_size);
        for (int y = 0; y < height; ++y) {
          const Vec<A> value = load(buffer.at(c, y * per_row + v));
          upper = multiply_add(broadcast(1 - fractions[y]), value, upper);
          lower = add_weighted(lower, fractions[y], value);
        }
        store(line, upper), store(line + row_size, lower);
      }
    }
  }

  // Adds `count` lines across, from line `first` on. Returns their sums as [cell][kBlock].
  [[gnu::noinline]] const A* add_across(int first, int count) const {
    std::fill_n(cells_, (logits_.values.size[3] + 1) * kBlock, A(0));
    for (int64_t x = 0; x < logits_.width; x += L) {
      Vec<A> vectors[kBlock];
      for (int j = 0; j < count; ++j) vectors[j] = load(lines_ + (first + j) * pitch_ + x);
      cross_entropy::scatter_columns(columns_[x / L], vectors, count, cells_);
    }
    return cells_;
  }

 private:
  static int64_t pitch(const Logits& logits) { return (ceil_div(logits.width, L) | 1) * L; }

  const Logits& logits_;
  const Columns<A>* columns_;
  int64_t pitch_, row_size_;
  A *lines_, *cells_;
};

// Writes the first rows of `lines` to `rows` of one image's gradient.
template <class T, class A>
void write_lines(const View& gradient, int64_t n, Range rows, const Lines<A>& lines) {
  const int classes = int(gradient.size[1]);
  for (int first = 0; first < classes; first += kBlock) {
    const int count = std::min(kBlock, classes - first);
    const A* const cells = lines.add_across(first, rows.size() * count);
    if (classes == 1) {  // One transposition serves all the rows.
      copy_matrix<A, T>({cells, 1, kBlock},
                        {gradient.at<T>(n, 0, rows.begin), gradient.stride[2], gradient.stride[3]},
                        rows.size(), gradient.size[3], gradient.size[3]);
      continue;
    }
    for (int row = 0; row < rows.size(); ++row) {
      unpack<kBlock>(cells + row * count, strip_of<kBlock, T>(gradient, n, first, rows.begin + row,
                                                              0, gradient.size[3]));
    }
  }
}

}  // namespace

void clear(void* data, int64_t bytes, Context&) {
  if (bytes > 0) memset(data, 0, bytes);
}

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.logits.values.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Tiling<A> tiling(problem.logits);
    const Tasks tasks(tiling.tasks(), tiling.cost(), 8);
    TileReader<T> reader(problem.logits, tiling, tasks, context);
    const int64_t count = int64_t(problem.logits.classes()) * kSums;
    const PerWorker<A> lanes(context, tasks, count * kLanes<A>);
    A* const partials = context.scratch<A>(tiling.tasks() * count);
    tasks.run([&](int64_t task, int worker) {
      A* const sums = lanes[worker];
      std::fill_n(sums, count * kLanes<A>, A(0));
      tiling.for_each_tile(task, [&](const Tile<A>& tile) {
        const Buffer<A> buffer = reader.read(tile, worker);
        add_tile(problem, tile, buffer, sums, context.latch);
        if (problem.losses.data) write_tile<A>(problem, tile, buffer, problem.losses);
      });
      finish_streams();
      for (int64_t i = 0; i < count; ++i) {
        partials[task * count + i] = lane_sum(load(sums + i * kLanes<A>));
      }
    });
    if (problem.sums.data) add_tasks(problem, partials, tiling.tasks_per_image());
  });
}

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Tiling<A> tiling(problem.logits);
    const Tasks tasks(tiling.tasks(), tiling.cost(), 8);
    TileReader<T> reader(problem.logits, tiling, tasks, context);
    tasks.run([&](int64_t task, int worker) {
      tiling.for_each_tile(task, [&](const Tile<A>& tile) {
        const Buffer<A> buffer = reader.read(tile, worker);
        differentiate_tile(problem, tile, buffer);
        write_tile<T>(problem, tile, buffer, problem.gradient);
      });
      finish_streams();
    });
  });
}

void backward_resized(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Logits& logits = problem.logits;
    const Tiling<A> tiling(logits);
    const cross_entropy::RowStrips strips(problem.gradient, tiling.cost());
    TileReader<T> reader(logits, tiling, strips.tasks(), context);
    const PerWorker<A> memory(context, strips.tasks(), Lines<A>::size(logits));
    strips.run([&](int64_t n, Range rows, int worker) {
      const Lines<A> lines(logits, reader.columns(), memory[worker]);
      const auto add_band = [&](int cell, int row) {
        lines.clear(row + 1);
        tiling.for_each_tile(n, logits.down<A>().band(cell), [&](const Tile<A>& tile) {
          const Buffer<A> buffer = reader.read(tile, worker);
          differentiate_tile(problem, tile, buffer);
          lines.add_down(tile, buffer, row);
        });
      };
      lines.clear(0);
      add_band(rows.begin - 1, 0);  // Above the first row of an image, the band is empty.
      int carried_row = 1;
      for (int top = rows.begin; top < rows.end; top += carried_row) {
        lines.move_to_top(carried_row);
        carried_row = std::min(Lines<A>::rows(logits), rows.end - top);
        for (int row = 0; row < carried_row; ++row) add_band(top + row, row);
        write_lines<T>(problem.gradient, n, {top, top + carried_row}, lines);
      }
    });
  });
}

}  // namespace pyops::class_sums
