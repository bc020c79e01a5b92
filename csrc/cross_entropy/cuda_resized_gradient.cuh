// The gradient of resized logits, without atomics. A block owns a tile of cells in a few classes.
// A thread walks down one column of the pixels that touch the tile, summing in registers. At each
// row of cells the columns' sums go through shared memory to the cells that they were interpolated
// from.
//
// It serves any loss, through a class Column that has:
// - `Problem`, the kernel's parameter, with `logits` and `gradient`.
// - `kQuads`, the quads of classes in a tile, and `kBlocksPerSm`.
// - `ClassValue` and `class_value(problem, n, c)`, for what it wants of a class in shared memory.
// - A constructor from (problem, the top pixel, the tile's classes, whether there is such a pixel).
// - `step(problem, has_next, add)`, which moves down one pixel. Unless the one that it leaves is
//   ignored, it calls add(f), where f(j, class value, logit) is the gradient for the tile's class
//   j.
#pragma once

#include "common/cuda/logits.cuh"

namespace pyops::resized_gradient {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kMaxTileRows = 8, kMaxTileColumns = 62;
constexpr int kWantedBlocks = 1024;  // Tiles are made shorter until there are this many.

// Classes are processed in quads of four, so that one 16-byte shared-memory access moves a quad and
// one branch skips it.
constexpr int kQuad = 4;
template <class A>
using Quad = Vector<A, kQuad>;
template <class Column>
constexpr int kTileClasses = Column::kQuads * kQuad;

template <class A, class Column>
struct Params {
  typename Column::Problem problem;
  ResizeAxis<A> down, across;
  int rows, columns;  // The size of a tile, in cells.
};

// A thread's index into the shared sums. A gap after every eight threads avoids bank conflicts when
// neighbouring cells read their columns.
PYOPS_INLINE constexpr int slot_of(unsigned column) { return column + column / 8; }

template <class A, class Column>
struct Shared {
  // Double-buffered by the parity of the row of cells, so that each row needs only one barrier.
  Quad<A> column_sums[2][Column::kQuads][slot_of(kThreads)];
  Quad<typename Column::ClassValue> class_values[Column::kQuads];
  A fractions[slot_of(kThreads)];
  // The first pixel of each row and column of cells, starting one cell before the tile.
  int first_rows[kMaxTileRows + 2], first_columns[kMaxTileColumns + 2];
};

// Two arrays of Quads follow Shared, both by row, quad and column. The first has the logits of the
// tile's cells and of their neighbours. The second carries the cells' sums from one pass to the
// next, and is there only if a tile may have more columns of pixels than the block has threads.
template <class Column>
PYOPS_INLINE int quads_in(int rows, int columns) {
  return rows * Column::kQuads * columns;
}

template <class A, class Column>
__device__ __forceinline__ Quad<A>* staged_logits() {
  return shared_memory<Quad<A>>(sizeof(Shared<A, Column>));
}

template <class A, class Column>
__device__ __forceinline__ Quad<A>* carried_sums(const Params<A, Column>& params) {
  return staged_logits<A, Column>() + quads_in<Column>(params.rows + 2, params.columns + 2);
}

struct Tile {
  int64_t n;
  Range rows, columns, classes;
};

// The columns of pixels that the block's threads have at one time.
struct Pass {
  Range columns;
  bool is_first, is_last;
};

// Cuts [0, total) into pieces of length `step`, and returns piece `index`.
__device__ __forceinline__ Range piece(int index, int step, int64_t total) {
  return {index * step, std::min((index + 1) * step, int(total))};
}

// Copies the logits from one cell before the tile to one after it. Past the map's edges its last
// cells are repeated. A warp takes a quad, and a lane takes a column.
template <class T, class A, class Column>
__device__ __forceinline__ void stage_logits(const Params<A, Column>& params, const Tile& tile) {
  constexpr int kRowsInFlight = 5;
  const View& logits = params.problem.logits.values;
  const int quad = warp_index(), classes = tile.classes.size() - quad * kQuad;
  const int rows = tile.rows.size() + 2, pitch = params.columns + 2;
  if (quad >= Column::kQuads) return;
  for (int i = lane_index(); i < tile.columns.size() + 2; i += kWarp) {
    const int x = std::clamp(tile.columns.begin - 1 + i, 0, params.across.cells - 1);
    const T* const column_start = logits.at<T>(tile.n, tile.classes.begin + quad * kQuad, 0, x);
#pragma unroll 1
    for (int first = 0; first < rows; first += kRowsInFlight) {
      const auto row = [&](int b) { return std::min(first + b, rows - 1); };
      T values[kRowsInFlight][kQuad] = {};
      unrolled<kRowsInFlight>(kRowsInFlight, [&](int b) {
        const int y = std::clamp(tile.rows.begin - 1 + row(b), 0, params.down.cells - 1);
        Elements{y * logits.stride[2], logits.stride[1], classes}.read<T>(column_start, values[b]);
      });
      unrolled<kRowsInFlight>(kRowsInFlight, [&](int b) {
        Quad<A> widened;
        unrolled<kQuad>(kQuad, [&](int k) { widened.item[k] = A(values[b][k]); });
        staged_logits<A, Column>()[quads_in<Column>(row(b), pitch) + quad * pitch + i] = widened;
      });
    }
  }
}

// Adds up the columns' sums for one row of the tile's cells, and after the last pass writes them.
// A warp takes a quad, and a lane takes a cell.
template <class T, class A, class Column>
__device__ __forceinline__ void add_across(const Params<A, Column>& params, const Tile& tile,
                                           const Pass& pass, int row,
                                           const Shared<A, Column>& shared) {
  const int quad = warp_index(), classes = tile.classes.size() - quad * kQuad;
  if (classes <= 0) return;
  const View& result = params.problem.gradient;
  const Quad<A>* const column_sums = shared.column_sums[row % 2][quad];
  Quad<A>* const carried = carried_sums(params) +
                           quads_in<Column>(row - tile.rows.begin, params.columns) +
                           quad * params.columns;
  for (int i = lane_index(); i < tile.columns.size(); i += kWarp) {
    const auto first_thread = [&](int cell) {
      return std::clamp(shared.first_columns[cell] - pass.columns.begin, 0, int(kThreads));
    };
    // The pixels before `middle` have this cell on their right, and the others on their left.
    const int middle = first_thread(i + 1), end = first_thread(i + 2);
    Quad<A> sum = pass.is_first ? Quad<A>{} : carried[i];
#pragma unroll 2
    for (int t = first_thread(i); t < end; ++t) {
      const A fraction = shared.fractions[slot_of(t)];
      const A weight = t < middle ? fraction : 1 - fraction;
      const Quad<A> column = column_sums[slot_of(t)];
      unrolled<kQuad>(
          kQuad, [&](int j) { sum.item[j] = add_weighted(sum.item[j], weight, column.item[j]); });
    }
    if (!pass.is_last) {
      carried[i] = sum;
      continue;
    }
    T narrowed[kQuad];
    unrolled<kQuad>(kQuad, [&](int j) { narrowed[j] = T(sum.item[j]); });
    Elements{0, result.stride[1], classes}.write(
        result.at<T>(tile.n, tile.classes.begin + quad * kQuad, row, tile.columns.begin + i),
        narrowed);
  }
}

// A thread's registers for the band of pixels between two rows of cells.
template <class A, class Column>
struct Band {
  static constexpr int kClasses = kTileClasses<Column>;

  A upper[kClasses], lower[kClasses] = {};  // The two rows' logits, interpolated horizontally.
  A upper_sums[kClasses], lower_sums[kClasses] = {};  // Their gradients so far.

  // Moves down one band. `cells` points to the left cell of this thread's column in the new lower
  // row of staged logits.
  __device__ __forceinline__ void step_down(const Quad<A>* cells, int pitch, A fraction) {
    unrolled<Column::kQuads>(Column::kQuads, [&](int quad) {
      const Quad<A> left = cells[quad * pitch], right = cells[quad * pitch + 1];
      unrolled<kQuad>(kQuad, [&](int k) {
        const int j = quad * kQuad + k;
        upper[j] = lower[j], lower[j] = cuda::lerp(left.item[k], right.item[k], fraction);
        upper_sums[j] = lower_sums[j], lower_sums[j] = 0;
      });
    });
  }

  // Adds a pixel's gradient. Sums for classes past the tile's last are computed but never used.
  template <class Gradient>
  __device__ __forceinline__ void add_pixel(Gradient gradient, A fraction, Range classes,
                                            const Shared<A, Column>& shared) {
    unrolled<Column::kQuads>(Column::kQuads, [&](int quad) {
      if (quad > 0 && quad * kQuad >= classes.size()) return;
      const auto class_values = shared.class_values[quad];
      unrolled<kQuad>(kQuad, [&](int k) {
        const int j = quad * kQuad + k;
        const A value = gradient(j, class_values.item[k], cuda::lerp(upper[j], lower[j], fraction));
        upper_sums[j] = multiply_add(1 - fraction, value, upper_sums[j]);
        lower_sums[j] = add_weighted(lower_sums[j], fraction, value);
      });
    });
  }
};

// Each thread walks down one column of pixels. After each row of cells, the block adds the columns'
// sums across.
template <class T, class A, class Column>
__device__ __forceinline__ void walk_down(const Params<A, Column>& params, const Tile& tile,
                                          const Pass& pass, Shared<A, Column>& shared) {
  const auto& problem = params.problem;
  const int x = pass.columns.begin + threadIdx.x, slot = slot_of(threadIdx.x);
  const int end_y = x < pass.columns.end ? shared.first_rows[tile.rows.size() + 1] : 0;
  const Sample<A> column = params.across.sample(x);
  shared.fractions[slot] = column.fraction;

  // Each pixel's loads are in flight while the pixel above it is worked on.
  int y = shared.first_rows[0];
  Column pixels(problem, PixelRun<1, 0>{tile.n, y, x}, tile.classes, y < end_y);

  // A thread past the pass's end reads cells too, but never uses them.
  const int pitch = params.columns + 2;
  const Quad<A>* cells = staged_logits<A, Column>() +
                         std::clamp(column.cell + 1 - tile.columns.begin, 0, tile.columns.size());
  Band<A, Column> band;
  band.step_down(cells, pitch, column.fraction);
  for (int row = tile.rows.begin - 1; row < tile.rows.end; ++row) {
    cells += quads_in<Column>(1, pitch);
    band.step_down(cells, pitch, column.fraction);
    const int band_end = std::min(shared.first_rows[row + 2 - tile.rows.begin], end_y);
#pragma unroll 1
    for (; y < band_end; ++y) {
      pixels.step(problem, y + 1 < end_y, [&](auto gradient) {
        band.add_pixel(gradient, params.down.sample(y).fraction, tile.classes, shared);
      });
    }
    if (row < tile.rows.begin) continue;
    unrolled<Column::kQuads>(Column::kQuads, [&](int quad) {
      Quad<A> sums;
      unrolled<kQuad>(kQuad, [&](int k) { sums.item[k] = band.upper_sums[quad * kQuad + k]; });
      shared.column_sums[row % 2][quad][slot] = sums;
    });
    __syncthreads();
    add_across<T>(params, tile, pass, row, shared);
  }
}

template <class T, class Column, class A = Acc<T>>
__global__ void __launch_bounds__(kThreads, Column::kBlocksPerSm)
    write_resized(const __grid_constant__ Params<A, Column> params) {
  const Logits& logits = params.problem.logits;
  const int64_t* const size = logits.values.size;
  Shared<A, Column>& shared = *shared_memory<Shared<A, Column>>();
  const int class_groups = ceil_div(logits.classes(), kTileClasses<Column>);
  const int tiles_down = ceil_div(int(size[2]), params.rows);
  const int tiles_across = ceil_div(int(size[3]), params.columns);

  // Classes vary fastest, so that the blocks that read the same pixels run together.
  for (int64_t task = blockIdx.x; task < size[0] * tiles_down * tiles_across * class_groups;
       task += gridDim.x) {
    const int64_t position = task / class_groups, line = position / tiles_across,
                  n = line / tiles_down;
    const Tile tile{n, piece(int(line - n * tiles_down), params.rows, size[2]),
                    piece(int(position - line * tiles_across), params.columns, size[3]),
                    piece(int(task - position * class_groups), kTileClasses<Column>, size[1])};
    stage_logits<T>(params, tile);
    const int t = threadIdx.x;
    if (t < tile.columns.size() + 2) {
      shared.first_columns[t] = first_pixel_of(params.across, tile.columns.begin - 1 + t);
    }
    if (t < tile.rows.size() + 2) {
      shared.first_rows[t] = first_pixel_of(params.down, tile.rows.begin - 1 + t);
    }
    if (t < kTileClasses<Column>) {
      const int c = std::min(tile.classes.begin + t, tile.classes.end - 1);
      shared.class_values[t / kQuad].item[t % kQuad] =
          Column::class_value(params.problem, tile.n, c);
    }
    __syncthreads();

    // A tile that no pixel touches takes one pass too, which writes its zeros.
    const Range columns{shared.first_columns[0], shared.first_columns[tile.columns.size() + 1]};
    int begin = columns.begin;
    do {
      const int end = std::min(begin + kThreads, columns.end);
      walk_down<T>(params, tile, {{begin, end}, begin == columns.begin, end == columns.end},
                   shared);
      __syncthreads();  // Before shared memory is used again.
      begin = end;
    } while (begin < columns.end);
  }
}

// The piece length that cuts `total` evenly into the fewest pieces of at most `max_length`.
inline int even_piece_length(int64_t total, int64_t max_length) {
  return int(ceil_div(total, ceil_div(total, max_length)));
}

// The target must have at least one pixel.
template <class T, class Column, class A = Acc<T>>
void write(const typename Column::Problem& problem, Context& context) {
  const int64_t* size = problem.gradient.size;
  const ResizeAxis<A> down = problem.logits.template down<A>(),
                      across = problem.logits.template across<A>();
  // Choose the tile's width so that its pixels, and those of the cell before it, make one column
  // for each thread.
  const A columns = kThreads * across.scale - 1;
  Params<A, Column> params{problem, down, across, kMaxTileRows,
                           even_piece_length(size[3], clamp_to_int(columns, 1, kMaxTileColumns))};
  const auto blocks = [&] {
    return size[0] * ceil_div(size[1], kTileClasses<Column>) * ceil_div(size[2], params.rows) *
           ceil_div(size[3], params.columns);
  };
  // Rounding moves the ends of a tile's pixels by less than this.
  constexpr int kSlack = 4;
  const bool needs_carry = params.columns + 1 > (kThreads - kSlack) * across.scale;
  const auto shared_bytes = [&] {
    const int quads = quads_in<Column>(params.rows + 2, params.columns + 2) +
                      (needs_carry ? quads_in<Column>(params.rows, params.columns) : 0);
    return sizeof(Shared<A, Column>) + quads * sizeof(Quad<A>);
  };
  while (params.rows > 2 && (blocks() < kWantedBlocks || shared_bytes() > kMaxSharedBytes)) {
    params.rows /= 2;
  }
  launch(context, write_resized<T, Column>, blocks(), 1, kThreads, shared_bytes(), params);
}

}  // namespace pyops::resized_gradient
