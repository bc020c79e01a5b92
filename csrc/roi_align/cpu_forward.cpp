// RoIAlign forward on the CPU. Channels go on the vector lanes: a channels-last map is read in
// place, and any other is first repacked a block of channels at a time. Masks and other maps with
// one channel have the pixels of a row on the lanes instead.
#include "roi_align/cpu_few_samples.h"
#include "roi_align/cpu_plan.h"

namespace pyops::roi_align {
namespace {

// Where the pixels of a block of channels are: pixel (y, x) is at data + row(y) + x * step.
template <class T, class Row>
struct Source {
  const T* data;
  Row row;
  int64_t step;
};

// Adds K map rows, weighted, to column_sums[column][N] for each column of a box. The `first` rows
// start the sums from zero.
template <int N, int K, class A, class T, class Row>
PYOPS_INLINE void add_rows(const Source<T, Row>& source, const Taps<A>& taps, const Tap<A>* rows,
                           bool first, A* __restrict column_sums) {
  int64_t row[K];
  A weight[K];
  PYOPS_UNROLL
  for (int i = 0; i < K; ++i) {
    row[i] = source.row(rows[i].index);
    weight[i] = rows[i].weight;
  }
  const auto add = [&]<int M>(int64_t offset, A* sums) __attribute__((always_inline)) {
    auto sum = first ? Block<A, M>{} : Block<A, M>::read(sums);
    PYOPS_UNROLL
    for (int i = 0; i < K; ++i)
      sum.add(weight[i], Block<A, M>::read(source.data + (row[i] + offset)));
    sum.write(sums);
  };

  const int count = taps.column_count;
  const int* columns = taps.columns;
  int j = 0;
  if (N == 1 && taps.adjacent && source.step == 1) {
    for (; j + kBlock <= count; j += kBlock)
      add.template operator()<kBlock>(columns[j], column_sums + j);
  }
  for (; j < count; ++j)
    add.template operator()<N>(columns[j] * source.step, column_sums + int64_t(j) * N);
}

// Pools one block of channels of one box into the output. `work` has work_size() elements.
template <int N, class Out, class A, class T, class Row>
void pool_block(const Problem& problem, const Source<T, Row> source, const Taps<A>& taps, int k,
                int channel, A* work) {
  const int bins_y = problem.bins_y(), bins_x = problem.bins_x();
  const int staged_rows = staged_bin_rows(problem);
  A* const column_sums = work + int64_t(staged_rows) * bins_x * N;

  cpu::Prefetcher output_prefetcher =
      cpu::prefetch_bins<N, Out>(problem.pooled, k, channel, bins_y);
  for (int top = 0; top < bins_y; top += staged_rows) {
    const int bottom = std::min(top + staged_rows, bins_y);
    A* bin = work;
    for (int i = top; i < bottom; ++i) {
      output_prefetcher.step();
      const auto rows = taps.of_bin_row(i);
      if (rows.empty() || taps.empty()) {
        bin = std::fill_n(bin, int64_t(bins_x) * N, A(0));
        continue;
      }
      in_fours(rows.size(), [&]<int K>(int first) __attribute__((always_inline)) {
        add_rows<N, K>(source, taps, rows.data() + first, first == 0, column_sums);
      });
      for (int j = 0; j < bins_x; ++j, bin += N) {
        Block<A, N> sum{};
        for (const Tap<A>& tap : taps.of_bin_column(j)) {
          sum.add(tap.weight, Block<A, N>::read(column_sums + int64_t(tap.index) * N));
        }
        sum.write(bin);
      }
    }
    cpu::unpack<N>(work,
                   strip_of<N, Out>(problem.pooled, k, channel, top, 0, (bottom - top) * bins_x));
  }
}

int64_t work_size(const Problem& problem, int64_t columns, int block) {
  return (int64_t(staged_bin_rows(problem)) * problem.bins_x() + columns) * block;
}

// A rough cost in nanoseconds of pooling `boxes` with `block` channels at a time.
template <class A>
double cost_of(const Problem& problem, std::span<const Box<A>> boxes, int block) {
  double samples = 0;
  for (const Box<A>& box : boxes) {
    samples += std::min<double>(box.y.samples * problem.bins_y(), box.y.size + problem.bins_y()) *
               std::min<double>(box.x.samples * problem.bins_x(), box.x.size + problem.bins_x());
  }
  return 4 * samples * ceil_div(problem.channels(), block);
}

// Pools straight from the maps, N channels at a time. The maps have at least N.
template <int N, class In, class Out, class A>
void pool_in_place(const Problem& problem, std::span<const Box<A>> boxes) {
  struct Worker {
    TapBuilder<A> builder;
    std::vector<Block<A, N>> work;
  };
  const cpu::Tasks tasks(boxes.size(), cost_of(problem, boxes, std::min(N, kBlock)), 8);
  std::vector<Worker> workers(tasks.workers());
  tasks.run([&](int64_t i, int worker) {
    const Box<A>& box = boxes[i];
    auto& [builder, work] = workers[worker];
    const Taps<A> taps = builder.build(problem, box);
    work.resize(std::max<size_t>(work.size(), work_size(problem, taps.column_count, 1)));
    const View& map = problem.level[box.level].map;
    const auto row = [stride = map.stride[2]](int y) { return y * stride; };
    for (int next = 0; next < problem.channels(); next += N) {
      const int channel = std::min(next, problem.channels() - N);  // The last block may overlap.
      const In* data = taps.empty() ? nullptr : map.at<In>(box.image, channel);
      pool_block<N, Out>(problem, Source<In, decltype(row)>{data, row, map.stride[3]}, taps, box.k,
                         channel, reinterpret_cast<A*>(work.data()));
    }
  });
}

// Repacks what a batch of boxes covers, one block of channels per task, and pools from the copy.
template <int N, class In, class Out, class A>
void pool_repacked(const Problem& problem, std::span<const Box<A>> boxes, Context& context) {
  struct Batch {
    Range boxes;
    Coverage coverage;
  };
  const AllTaps<A> all_taps(problem, boxes);
  const std::span taps(all_taps.boxes);
  const int blocks = ceil_div(problem.channels(), N);

  // A map's boxes are split only as far as it takes to give every thread some tasks.
  const int max_boxes = ceil_div(int(boxes.size()), ceil_div(2 * cpu::max_workers(), blocks));
  std::vector<Batch> batches;
  int64_t max_pixels = 0, total_pixels = 0;
  for (int begin = 0; begin < std::ssize(boxes); begin = batches.back().boxes.end) {
    const Range run = run_on_one_map(boxes, begin).intersect({begin, begin + max_boxes});
    batches.push_back(
        {run, Coverage(taps.subspan(begin, run.size()), problem.bins_y(), boxes[begin].x.size)});
    max_pixels = std::max(max_pixels, batches.back().coverage.pixels());
    total_pixels += batches.back().coverage.pixels();
  }

  const cpu::Tasks tasks(batches.size() * blocks,
                         cost_of(problem, boxes, N) + 4.0 * total_pixels * blocks);
  const cpu::PerWorker<A> scratch(context, tasks,
                                  max_pixels * N + work_size(problem, max_columns(taps), N));
  std::vector<TapBuilder<A>> builders(tasks.workers());
  tasks.run([&](int64_t task, int worker) {
    const Range run = batches[task / blocks].boxes;
    const Coverage& coverage = batches[task / blocks].coverage;
    const int channel = task % blocks * N;
    const View& map = problem.level[boxes[run.begin].level].map;
    A* const packed = scratch[worker];
    const auto row = [&coverage](int y) { return coverage.origin(y) * N; };

    // Rows are packed just ahead of the boxes that read them, while they are still in cache.
    int y = coverage.rows.begin;
    for (int i = run.begin; i < run.end; ++i) {
      for (; y < taps[i].rows.end; ++y) {
        const Range span = coverage.span(y);
        if (span.empty()) continue;
        cpu::pack<N>(
            strip_of<N, const In>(map, boxes[i].image, channel, y, span.begin, span.size()),
            packed + coverage.offset(y) * N);
      }
      const Taps<A> box_taps = builders[worker].complete(problem, boxes[i], taps[i]);
      pool_block<N, Out>(problem, Source<A, decltype(row)>{packed, row, N}, box_taps, boxes[i].k,
                         channel, packed + max_pixels * N);
    }
  });
}

template <class In, class Out>
void pool(const Problem& problem, Context& context) {
  using A = Acc<Out>;
  const std::vector<Box<A>> sorted = sorted_boxes<A>(problem, context.latch);
  const int channels = problem.channels();
  if (channels == 0) return;

  std::span<const Box<A>> boxes(sorted);
  for (; !boxes.empty() && !boxes[0].valid(); boxes = boxes.subspan(1)) {
    std::fill_n(problem.pooled.at<Out>(boxes[0].k),
                int64_t(channels) * problem.bins_y() * problem.bins_x(), Out(kNaN<A>));
  }
  if (boxes.empty()) return;

  const bool channels_last =
      std::all_of(problem.level, problem.level + problem.levels,
                  [](const Level& level) { return level.map.stride[1] == 1; });
  double pixels = 0;
  for (const Level& level : std::span(problem.level, problem.levels)) {
    pixels += double(level.map.size[0]) * level.map.size[2] * level.map.size[3];
  }
  const bool few_bins = problem.bins_y() * problem.bins_x() <= 4;
  const bool copy_is_cheap = pixels < 8.0 * boxes.size();
  if (channels == 1 || (channels <= kNarrowBlock && few_bins && !copy_is_cheap)) {
    pool_in_place<1, In, Out>(problem, boxes);
  } else if (channels <= kNarrowBlock) {
    pool_repacked<kNarrowBlock, In, Out>(problem, boxes, context);
  } else if (channels_last && channels >= kWideBlock) {
    pool_in_place<kWideBlock, In, Out>(problem, boxes);
  } else if (channels_last && channels >= kBlock) {
    pool_in_place<kBlock, In, Out>(problem, boxes);
  } else if (few_bins && channels >= kWideBlock && copy_is_cheap) {
    // With few bins the cost of starting a box dominates, so do that for fewer, wider blocks.
    pool_repacked<kWideBlock, In, Out>(problem, boxes, context);
  } else {
    pool_repacked<kBlock, In, Out>(problem, boxes, context);
  }
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  if (has_few_samples(problem)) return pool_few_samples(problem, context);
  dispatch_forward(problem, [&]<class In, class Out>() { pool<In, Out>(problem, context); });
}

}  // namespace pyops::roi_align
