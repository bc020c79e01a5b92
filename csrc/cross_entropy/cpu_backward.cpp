// The loss's gradient on the CPU. Given forward's statistics, each logit's gradient is independent
// of the others.
#include "cross_entropy/cpu_gradient.h"

namespace pyops::cross_entropy {
namespace {

using namespace cpu;

constexpr double kCostPerLogit = 0.3;

// A row of the gradient is summed as [block of classes][cell][kBlock], with one spare cell.
int64_t block_size(const Logits& logits) { return (logits.values.size[3] + 1) * kBlock; }
int64_t row_size(const Logits& logits) {
  return ceil_div(logits.classes(), kBlock) * block_size(logits);
}

// The backward of RowPair::stretch for one row: adds the gradients of a vector of pixels, for
// `count` classes, to the cells that those pixels were interpolated from.
template <class A>
PYOPS_INLINE void scatter_columns(const Columns<A>& columns, const Vec<A>* classes, int count,
                                  A* block) {
  for (int c = 0; c < count; c += kLanes<A>) {
    Vec<A> square[kLanes<A>];
    PYOPS_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) square[i] = c + i < count ? classes[c + i] : Vec<A>{};
    transpose(square);
    Vec<A> left{}, right{};
    PYOPS_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) {
      left = multiply_add(broadcast(1 - columns.fractions[i]), square[i], left);
      right = add_weighted(right, columns.fractions[i], square[i]);
      if (i + 1 < kLanes<A> && columns.cells[i + 1] == columns.cells[i]) continue;
      A* cell = block + (columns.first + columns.cells[i]) * kBlock + c;
      store(cell, load(cell) + left);
      store(cell + kBlock, load(cell + kBlock) + right);
      left = right = Vec<A>{};
    }
  }
}

// Adds a resized tile's gradient to `sums`, the gradients of the two rows of logits that the tile
// lies between.
template <class T, class A>
PYOPS_FLATTEN void add_tile(const Problem& problem, const RowPair<T>& pair,
                            const Columns<A>* columns, const Tile<A>& tile, A* const (&sums)[2]) {
  const Logits& logits = problem.logits;
  const Weighting<A> weighting(problem);
  Gradient<Vec<A>> gradients[kTileVectors<A>];
  read_gradients(problem, tile, gradients);
  const auto fractions = row_fractions(logits, tile);

  const int per_row = tile.vectors_per_row();
  for (int v = 0; v < per_row; ++v) {
    const Columns<A>& samples = columns[tile.x / kLanes<A> + v];
    for (int first = 0; first < logits.classes(); first += kBlock) {
      const int count = std::min(kBlock, logits.classes() - first);
      Vec<A> values[2][kBlock], row_grads[2][kBlock];
      pair.stretch(samples, first, count, values);
      for (int j = 0; j < count; ++j) row_grads[0][j] = row_grads[1][j] = Vec<A>{};
      for (int row = 0; row < tile.rows; ++row) {
        const Gradient<Vec<A>> gradient = gradients[row * per_row + v];
        const A fraction = fractions[row];
        for (int j = 0; j < count; ++j) {
          const Vec<A> value =
              gradient.at(first + j, interpolate(values[0][j], values[1][j], fraction), weighting);
          row_grads[0][j] = multiply_add(broadcast(1 - fraction), value, row_grads[0][j]);
          row_grads[1][j] = add_weighted(row_grads[1][j], fraction, value);
        }
      }
      const int64_t block = first / kBlock * block_size(logits);
      for (int i = 0; i < 2; ++i) scatter_columns(samples, row_grads[i], count, sums[i] + block);
    }
  }
}

// Writes some rows of one image's gradient. The band above the first row also contributes to it,
// and is recomputed here. So each row is summed in the same order, however the rows are split
// between threads.
template <class T, class A>
void write_rows(const Problem& problem, const Columns<A>* columns, int64_t n, Range rows,
                A* memory) {
  const Logits& logits = problem.logits;
  const int64_t size = row_size(logits);
  RowPair<T> pair(logits, memory + 2 * size);
  A* sums[2] = {memory, memory + size};
  std::fill_n(sums[1], size, A(0));
  for (int cell = std::max(rows.begin - 1, 0); cell < rows.end; ++cell) {
    std::swap(sums[0], sums[1]);
    std::fill_n(sums[1], size, A(0));
    for_each_tile<A>(logits, n, logits.down<A>().band(cell), [&](const Tile<A>& tile) {
      pair.move_to(n, cell);
      add_tile(problem, pair, columns, tile, sums);
    });
    for (int first = 0; first < logits.classes() && rows.contains(cell); first += kBlock) {
      unpack<kBlock>(
          sums[0] + first / kBlock * block_size(logits),
          strip_of<kBlock, T>(problem.gradient, n, first, cell, 0, logits.values.size[3]));
    }
  }
}

double cost(const Logits& logits) {
  return logits.pixels() * (1 + logits.classes() * kCostPerLogit);
}

}  // namespace

void backward(const Problem& problem, Context&) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    const FlatTiles<A> tiles(problem.gradient);
    Tasks(tiles.count(), cost(problem.logits), kTilesPerRun).run([&](int64_t task, int) {
      Gradient<Vec<A>> gradients[kTileVectors<A>];
      const A factor = read_gradients(problem, tiles[task], gradients);
      write_gradient<T>(problem, tiles[task], gradients, factor);
    });
  });
}

void backward_resized(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int64_t images = problem.gradient.size[0], height = problem.gradient.size[2];
    const int workers = Tasks(images * height, cost(problem.logits)).workers();
    const int64_t strips = std::max(std::min(ceil_div<int64_t>(workers, images), height),
                                    std::min(ceil_div<int64_t>(4 * workers, images), height / 16));
    const Tasks tasks(images * strips, cost(problem.logits));
    const Columns<A>* columns = columns_of<A>(problem.logits, context);
    const PerWorker<A> memory(context, tasks,
                              2 * row_size(problem.logits) + RowPair<T>::size(problem.logits));
    tasks.run([&](int64_t task, int worker) {
      const int64_t strip = task % strips;
      const Range rows{int(strip * height / strips), int((strip + 1) * height / strips)};
      write_rows<T>(problem, columns, task / strips, rows, memory[worker]);
    });
  });
}

}  // namespace pyops::cross_entropy
