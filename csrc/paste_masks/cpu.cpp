// Mask paste on the CPU. Each output byte is written once.
#include <vector>

#include "common/cpu/strips.h"
#include "paste_masks/cpu_rows.h"

namespace pyops::paste_masks {
namespace {

// Writes `rows` of image n.
template <class In, class Out, class A>
void paste_strip(const Problem& problem, int64_t n, Range rows, RowMemory<A>& memory) {
  const Placement<A> placement = place<A>(problem, n);
  const Finish<Out, A> finish(problem);
  const int64_t width = problem.images.size[2];
  Out* const image = problem.images.at<Out>(n);
  const int background = std::is_same_v<Out, bool> && finish.background(placement);
  const auto fill = [&](int64_t begin, int64_t end) {
    memset(image + begin, background, (end - begin) * sizeof(Out));
  };

  const Range inside = rows.intersect(placement.y.window), columns = placement.x.window;
  if (inside.empty()) return fill(rows.begin * width, rows.end * width);
  RowMaker<In> row_maker(problem, n, placement, memory);
  int64_t written = rows.begin * width;
  for (int y = inside.begin; y < inside.end; ++y) {
    fill(written, y * width + columns.begin);
    row_maker.write(y, finish, image + y * width + columns.begin);
    written = y * width + columns.end;
  }
  fill(written, rows.end * width);
}

template <class In, class Out>
void paste(const Problem& problem) {
  using A = Acc<In>;
  const int64_t count = problem.images.size[0];
  const int height = problem.images.size[1], width = problem.images.size[2];
  const int64_t image_bytes = int64_t(height) * width * sizeof(Out);
  const cpu::Strips strips(count, height, image_bytes, count * (2000 + image_bytes / 16.0));
  std::vector<RowMemory<A>> memory(strips.tasks.workers());
  strips.run([&](int64_t n, Range rows, int worker) {
    paste_strip<In, Out>(problem, n, rows, memory[worker]);
  });
}

// Computes the gradient of mask n, one mask row at a time. It sums down each image column first,
// and then scatters those sums across to the cells.
template <class T, class A>
void gather_mask(const Problem& problem, int64_t n, Sample<A>* samples, A* __restrict column_sums,
                 A* cells) {
  const Placement<A> placement = place<A>(problem, n);
  const Range columns = placement.x.window;
  const int count = columns.size(), width = problem.masks.size[2];
  const int64_t step = problem.images.stride[2];
  for (int x = 0; x < count; ++x) samples[x] = placement.x.sample(columns.begin + x);

  for (int row = 0; row < problem.masks.size[1]; ++row) {
    std::fill_n(column_sums, count, A(0));
    const Range rows = placement.y.pixels_touching(row);
    for (int y = rows.begin; y < rows.end; ++y) {
      const A weight = placement.y.sample(y).weight_on(row);
      if (weight == 0) continue;
      const T* grad = problem.images.at<T>(n, y, columns.begin);
      for (int x = 0; x < count; ++x)
        column_sums[x] = multiply_add(weight, A(grad[x * step]), column_sums[x]);
    }
    // Two spare cells on each side take the weights that fall outside the mask.
    std::fill_n(cells, width + 4, A(0));
    for (int x = 0; x < count; ++x) {
      A* const pair = cells + samples[x].cell + 2;
      pair[0] = add_weighted(pair[0], 1 - samples[x].fraction, column_sums[x]);
      pair[1] = add_weighted(pair[1], samples[x].fraction, column_sums[x]);
    }
    for (int j = 0; j < width; ++j) *problem.masks.at<T>(n, row, j) = T(cells[j + 2]);
  }
}

}  // namespace

void forward(const Problem& problem, Context&) {
  dispatch_forward(problem, [&]<class In, class Out>() { paste<In, Out>(problem); });
}

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.masks.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int64_t count = problem.masks.size[0], width = problem.images.size[2];
    const cpu::Tasks tasks(count, count * (2000 + problem.images.size[1] * width / 16.0));
    const cpu::PerWorker<Sample<A>> samples(context, tasks, width);
    const cpu::PerWorker<A> column_sums(context, tasks, width);
    const cpu::PerWorker<A> cells(context, tasks, problem.masks.size[2] + 4);
    tasks.run([&](int64_t n, int worker) {
      gather_mask<T>(problem, n, samples[worker], column_sums[worker], cells[worker]);
    });
  });
}

}  // namespace pyops::paste_masks
