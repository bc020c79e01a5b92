// Mask paste on CUDA. In forward, a block takes a piece of an image. It writes the background as a
// flat run of 16-byte vectors, whatever the image's width, and its warps then paint the box.
#include "paste_masks/cuda_sampling.cuh"

namespace pyops::paste_masks {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMinPiecePixels = 4096, kMaxPieceBytes = 32768;
// Pieces are made smaller until there are this many, so that every SM has several.
constexpr int kEnoughPieces = 512;

// A piece is whole rows, or part of one very long row, so its pixels are adjacent in memory.
template <class In, class Out>
struct Params {
  Problem problem;
  Finish<Out, Acc<In>> finish;
  int piece_rows, piece_columns;
  Divisor by_pieces_across, by_width;
};

// Writes `value` to the flat range `pixels` of an image. It skips the vectors that lie wholly
// inside the box's `rows` and `columns`.
template <class Out>
__device__ __forceinline__ void fill_background(Out* image, Range pixels, Out value, Range rows,
                                                Range columns, const Divisor& by_width) {
  constexpr int N = Vector<Out>::kSize;
  // A piece need not be aligned to 16 bytes, so a few pixels at each end are written one by one.
  Out* const run = image + pixels.begin;
  const int thread = threadIdx.x;
  const int head =
      std::min(int(-reinterpret_cast<uintptr_t>(run) / sizeof(Out) % N), pixels.size());
  const int vector_pixels = (pixels.size() - head) / N * N;
  if (thread < pixels.size() - vector_pixels)
    run[thread < head ? thread : thread + vector_pixels] = value;

  Vector<Out> vector;
  unrolled<N>(N, [&](int i) { vector.item[i] = value; });
  const int first = head + thread * N, end = head + vector_pixels;
  if (rows.empty()) {
#pragma unroll 4
    for (int i = first; i < end; i += kThreads * N) store_vector(run + i, vector);
    return;
  }
#pragma unroll 2
  for (int i = first; i < end; i += kThreads * N) {
    const auto [y, x] = by_width(pixels.begin + i);
    if (!rows.contains(y) || x < columns.begin || x > columns.end - N)
      store_vector(run + i, vector);
  }
}

// Writes the pixels of image n in `rows` and `columns`. They are cut into strips a warp wide, and
// the strips' rows, end to end, are shared equally among the warps.
template <class In, class Out, class A>
__device__ __forceinline__ void paint_box(const Params<In, Out>& params, int64_t n,
                                          const Placement<A>& placement, Range rows,
                                          Range columns) {
  const View& images = params.problem.images;
  const int width = int(images.size[2]);
  const int steps = ceil_div(columns.size(), kWarp) * rows.size(),
            steps_per_warp = ceil_div(steps, kWarps);
  const int end = std::min((warp_index() + 1) * steps_per_warp, steps);
  for (int step = warp_index() * steps_per_warp; step < end;) {
    const int strip = unsigned(step) / rows.size(), y = rows.begin + step - strip * rows.size();
    const int count = std::min({end - step, rows.end - y, +kWarp});
    // Lanes beyond the box repeat its last column, which is cheaper than a branch in each row.
    const int x = std::min(columns.begin + strip * kWarp + lane_index(), columns.end - 1);
    Out* pixel = images.at<Out>(n) + (y * width + x);
    walk_column<In>(params.problem.masks, n, placement, {y, y + count}, x, [&](A probability) {
      *pixel = params.finish(probability);
      pixel += width;
    });
    step += count;
  }
}

template <class In, class Out>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 2 : 4)
    paste(const __grid_constant__ Params<In, Out> params) {
  const View& images = params.problem.images;
  const int height = int(images.size[1]), width = int(images.size[2]);
  const auto [piece_y, piece_x] = params.by_pieces_across(blockIdx.x);
  const int top = piece_y * params.piece_rows, left = piece_x * params.piece_columns;
  const int bottom = std::min(top + params.piece_rows, height);
  const int right = std::min(left + params.piece_columns, width);

  for (int64_t n = blockIdx.y; n < images.size[0]; n += gridDim.y) {
    const auto placement = place_once<Acc<In>>(params.problem, n);
    const Range rows = placement.y.window.intersect({top, bottom});
    const Range columns = placement.x.window.intersect({left, right});
    fill_background(images.at<Out>(n), {top * width + left, (bottom - 1) * width + right},
                    params.finish.background(placement), rows, columns, params.by_width);
    if (rows.empty() || columns.empty()) continue;
    __syncthreads();  // The box overwrites part of the vectors that cross its sides.

    paint_box(params, n, placement, rows, columns);
  }
}

// A warp gathers one mask cell's gradient from the rectangle of pixels that it has a weight on.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gather_cells(const __grid_constant__ Problem problem) {
  using A = Acc<T>;
  const int width = int(problem.masks.size[2]), cell = blockIdx.x * kWarps + warp_index();
  const int row = cell / width, column = cell % width;

  for (int64_t n = blockIdx.y; n < problem.masks.size[0]; n += gridDim.y) {
    const auto placement = place_once<A>(problem, n);
    if (row >= problem.masks.size[1]) continue;
    const Range rows = placement.y.pixels_touching(row),
                columns = placement.x.pixels_touching(column);
    A sum = 0;
    const Divisor by_columns(columns.size());
    for (int i = lane_index(); i < rows.size() * columns.size(); i += kWarp) {
      const auto [down, across] = by_columns(i);
      const int y = rows.begin + down, x = columns.begin + across;
      const A weight =
          placement.y.sample(y).weight_on(row) * placement.x.sample(x).weight_on(column);
      sum = add_weighted(sum, weight, A(*problem.images.at<T>(n, y, x)));
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) *problem.masks.at<T>(n, row, column) = T(sum);
  }
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  const int64_t count = problem.images.size[0];
  const int height = int(problem.images.size[1]), width = int(problem.images.size[2]);
  dispatch_forward(problem, [&]<class In, class Out>() {
    const int pixels = int(std::clamp<int64_t>(count * height * width / kEnoughPieces,
                                               kMinPiecePixels, kMaxPieceBytes / sizeof(Out)));
    const int rows = std::max(pixels / width, 1), columns = std::min(pixels, width);
    const int pieces_across = ceil_div(width, columns);
    launch(context, paste<In, Out>, ceil_div(height, rows) * pieces_across, count, kThreads,
           sizeof(Placement<Acc<In>>),
           Params<In, Out>{problem, Finish<Out, Acc<In>>(problem), rows, columns,
                           Divisor(pieces_across), Divisor(width)});
  });
}

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.masks.dtype, [&]<class T>() {
    launch(context, gather_cells<T>,
           ceil_div(problem.masks.size[1] * problem.masks.size[2], kWarps), problem.masks.size[0],
           kThreads, sizeof(Placement<Acc<T>>), problem);
  });
}

}  // namespace pyops::paste_masks
