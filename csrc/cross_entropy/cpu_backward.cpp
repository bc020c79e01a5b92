// The loss's gradient on the CPU. Given forward's statistics, each logit's gradient is independent
// of the others.
#include "cross_entropy/cpu_gradient.h"
#include "cross_entropy/cpu_scatter.h"

namespace pyops::cross_entropy {
namespace {

using namespace cpu;

constexpr double kCostPerLogit = 0.3;

// A row of the gradient is summed as [block of classes][cell][kBlock], with one spare cell.
int64_t block_size(const Logits& logits) { return (logits.values.size[3] + 1) * kBlock; }
int64_t row_size(const Logits& logits) {
  return ceil_div(logits.classes(), kBlock) * block_size(logits);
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

// Writes one strip of rows of an image's gradient.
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
    const RowStrips strips(problem.gradient, cost(problem.logits));
    const Columns<A>* columns = columns_of<A>(problem.logits, context);
    const PerWorker<A> memory(context, strips.tasks(),
                              2 * row_size(problem.logits) + RowPair<T>::size(problem.logits));
    strips.run([&](int64_t n, Range rows, int worker) {
      write_rows<T>(problem, columns, n, rows, memory[worker]);
    });
  });
}

}  // namespace pyops::cross_entropy
