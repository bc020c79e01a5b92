// RoIAlign backward on the CPU. A task owns a band of rows of one block of channels of one map.
// It adds the boxes to a packed copy in a fixed order and then writes the band once, so there are
// no atomics and no separate pass to zero the gradient.
#include <deque>

#include "roi_align/cpu_plan.h"

namespace pyops::roi_align {
namespace {

// The size of a band's packed copy. Smaller bands stay in a faster cache, but a box is unpacked
// once for each band that it crosses.
constexpr int64_t kBandBytes = 4 << 20;

// The rows of one map that a task writes.
struct Band {
  int level, image;
  Range rows;
  Range boxes;  // The range of the sorted boxes that lie on this map.
  const Coverage* coverage;
};

// Adds column_grads[column][N], weighted, to K rows of the packed band.
template <int N, int K, class A>
PYOPS_INLINE void add_to_rows(const Band& band, const Taps<A>& taps, const Tap<A>* rows,
                              const A* __restrict column_grads, A* __restrict sums) {
  const int64_t top = band.coverage->offset(band.rows.begin);
  int64_t row[K];
  A weight[K];
  PYOPS_UNROLL
  for (int i = 0; i < K; ++i) {
    row[i] = band.coverage->origin(rows[i].index) - top;
    weight[i] = rows[i].weight;
  }
  for (const int x : taps.map_columns()) {
    const auto value = Block<A, N>::read(column_grads);
    column_grads += N;
    PYOPS_UNROLL
    for (int i = 0; i < K; ++i) {
      A* pixel = sums + (row[i] + x) * N;
      auto sum = Block<A, N>::read(pixel);
      sum.add(weight[i], value);
      sum.write(pixel);
    }
  }
}

// Adds one block of channels of one box's gradient to the packed band.
template <int N, class T, class A>
void add_box(const Problem& problem, const Band& band, const Box<A>& box, const Taps<A>& taps,
             int channel, cpu::Prefetcher next_box, A* work, A* sums) {
  const int bins_x = problem.bins_x();
  const int staged_rows = staged_bin_rows(problem);
  A* const column_grads = work + int64_t(staged_rows) * bins_x * N;
  const bool inside = band.rows.begin <= taps.rows.begin && taps.rows.end <= band.rows.end;
  const Range bins =
      inside ? Range{0, problem.bins_y()} : box.y.bins_touching(band.rows, problem.bins_y());

  for (int top = bins.begin; top < bins.end; top += staged_rows) {
    const int bottom = std::min(top + staged_rows, bins.end);
    cpu::pack<N>(
        strip_of<N, const T>(problem.pooled, box.k, channel, top, 0, (bottom - top) * bins_x),
        work);
    for (int i = top; i < bottom; ++i) {
      next_box.step();
      auto rows = taps.of_bin_row(i);
      while (!rows.empty() && rows.front().index < band.rows.begin) rows = rows.subspan(1);
      while (!rows.empty() && rows.back().index >= band.rows.end)
        rows = rows.first(rows.size() - 1);
      if (rows.empty()) continue;

      // Columns are numbered in order of first use, so a new one needs no clearing.
      int used = 0;
      for (int j = 0; j < bins_x; ++j) {
        const auto value = Block<A, N>::read(work + int64_t((i - top) * bins_x + j) * N);
        for (const Tap<A>& tap : taps.of_bin_column(j)) {
          A* column = column_grads + int64_t(tap.index) * N;
          auto sum = tap.index < used ? Block<A, N>::read(column) : Block<A, N>{};
          used = std::max(used, tap.index + 1);
          sum.add(tap.weight, value);
          sum.write(column);
        }
      }
      in_fours(rows.size(), [&]<int K>(int first) __attribute__((always_inline)) {
        add_to_rows<N, K>(band, taps, rows.data() + first, column_grads, sums);
      });
    }
  }
}

// Writes the packed sums to the gradient, and zeros where no box reaches.
template <int N, class T>
void write_band(const View& map, const Band& band, int channel, const Acc<T>* sums) {
  const int64_t width = map.size[3];
  const auto strip = [&](int64_t begin, int64_t end) {
    auto pixels = strip_of<N, T>(map, band.image, channel, 0, 0, end - begin);
    pixels.data += begin * pixels.pixel_stride;
    return pixels;
  };
  int64_t written = band.rows.begin * width;
  for (int y = band.rows.begin; y < band.rows.end; ++y) {
    const Range span = band.coverage->span(y);
    if (span.empty()) continue;
    cpu::clear(strip(written, y * width + span.begin));
    written = y * width + span.end;
    cpu::unpack<N>(sums, strip(y * width + span.begin, written));
    sums += int64_t(span.size()) * N;
  }
  cpu::clear(strip(written, band.rows.end * width));
}

template <int N, class T>
void scatter(const Problem& problem, bool channels_last, Context& context) {
  using A = Acc<T>;
  const std::vector<Box<A>> sorted = sorted_boxes<A>(problem, nullptr);
  const std::span<const Box<A>> boxes(std::ranges::find_if(sorted, &Box<A>::valid), sorted.end());
  const AllTaps<A> all_taps(problem, boxes);
  const std::span taps(all_taps.boxes);
  const int blocks = ceil_div(problem.channels(), N);

  const Coverage no_coverage;
  std::deque<Coverage> coverages;
  std::vector<Band> bands;
  int64_t max_pixels = 0, total_pixels = 0;
  const int64_t min_bands = ceil_div<int64_t>(2 * cpu::max_workers(), blocks * problem.images());
  Range run{0, 0};
  for (int level = 0; level < problem.levels; ++level) {
    const int height = problem.level[level].map.size[2], width = problem.level[level].map.size[3];
    if (height == 0 || width == 0) {
      while (run.end < std::ssize(boxes) && boxes[run.end].level == level) ++run.end;
      continue;
    }
    const int max_band_height = std::clamp<int64_t>(kBandBytes / (int64_t(width) * N * sizeof(A)),
                                                    1, ceil_div<int64_t>(height, min_bands));
    const int band_height = ceil_div(height, ceil_div(height, max_band_height));
    for (int image = 0; image < problem.images(); ++image) {
      const bool used = run.end < std::ssize(boxes) && boxes[run.end].level == level &&
                        boxes[run.end].image == image;
      run = used ? run_on_one_map(boxes, run.end) : Range{run.end, run.end};
      const Coverage& coverage = used ? coverages.emplace_back(taps.subspan(run.begin, run.size()),
                                                               problem.bins_y(), width)
                                      : no_coverage;
      for (int y = 0; y < height; y += band_height) {
        const Range rows{y, std::min(y + band_height, height)};
        bands.push_back({level, image, rows, run, &coverage});
        max_pixels = std::max(max_pixels, coverage.offset(rows.end) - coverage.offset(y));
      }
      total_pixels += int64_t(height) * width;
    }
  }

  // Consecutive tasks write adjacent memory, so that one thread faults in and fills each page.
  const int64_t band_count = bands.size();
  const double bins = double(boxes.size()) * problem.bins_y() * problem.bins_x();
  const cpu::Tasks tasks(band_count * blocks, (16 * bins + total_pixels) * blocks,
                         channels_last ? blocks : band_count);
  const int64_t work_size =
      (int64_t(staged_bin_rows(problem)) * problem.bins_x() + max_columns(taps)) * N;
  const cpu::PerWorker<A> scratch(context, tasks, work_size + max_pixels * N);
  std::vector<TapBuilder<A>> builders(tasks.workers());
  tasks.run([&](int64_t task, int worker) {
    const Band& band = bands[channels_last ? task / blocks : task % band_count];
    const int channel = (channels_last ? task % blocks : task / band_count) * N;
    A* const sums = scratch[worker] + work_size;
    const Coverage& coverage = *band.coverage;
    std::fill_n(sums, (coverage.offset(band.rows.end) - coverage.offset(band.rows.begin)) * N,
                A(0));
    const auto next_in_band = [&](int i) {
      while (i < band.boxes.end && (taps[i].empty() || taps[i].rows.intersect(band.rows).empty()))
        ++i;
      return i;
    };
    for (int i = next_in_band(band.boxes.begin), next; i < band.boxes.end; i = next) {
      next = next_in_band(i + 1);
      const auto next_box =
          next < band.boxes.end
              ? cpu::prefetch_bins<N, T>(problem.pooled, boxes[next].k, channel, problem.bins_y())
              : cpu::Prefetcher();
      const Taps<A> box_taps = builders[worker].complete(problem, boxes[i], taps[i]);
      add_box<N, T>(problem, band, boxes[i], box_taps, channel, next_box, scratch[worker], sums);
    }
    write_band<N, T>(problem.level[band.level].map, band, channel, sums);
  });
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  const bool channels_last = problem.level[0].map.stride[1] == 1;
  dispatch_float(problem.pooled.dtype, [&]<class T>() {
    cpu::dispatch_block<kBlock>(problem.channels(),
                                [&]<int N>() { scatter<N, T>(problem, channels_last, context); });
  });
}

}  // namespace pyops::roi_align
