// Argmax and the confusion matrix on the CPU. Predictions are counted a tile at a time, and are
// never stored.
#include "common/cpu/sweep.h"
#include "confusion_matrix/kernels.h"

namespace pyops::confusion_matrix {
namespace {

using namespace cpu;

constexpr double kCostPerLogit = 0.12, kCostPerLabel = 0.7;

// Writes the argmax of each of the tile's pixels to `classes`. `read` is the one that `Sweep::run`
// passes to its visitor.
template <class A, class Read>
PYOPS_INLINE void pick_classes(const Logits& logits, const Tile<A>& tile, Read read, int* classes,
                               Prefetcher prefetcher = {}) {
  Best<Vec<A>> best[kTileVectors<A>];
  for (int v = 0; v < tile.vectors(); ++v) best[v] = {broadcast(-kInfinity<A>), Vec<A>{}};
  read([&](int v, int first, auto count, auto logit) {
    prefetcher.step();
    Best<Vec<A>> running = best[v];
    PYOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (j < count) running.offer(logit(j), broadcast(A(first + j)));
    }
    best[v] = running;
  });
  for (int v = 0; v < tile.vectors(); ++v) {
    const Vec<A> picked =
        logits.classes() == 1 ? binary_class<Vec<A>>(best[v].value) : best[v].index;
    store_bits(classes + v * kLanes<A>, __builtin_convertvector(picked, Vec<int, kLanes<A>>));
  }
}

// Each worker counts in a private histogram, and `finish` adds them up. If there are more bins than
// pixels, clearing the histograms would dominate, so the pixels' bin numbers are listed instead.
class Counter {
 public:
  Counter(const Problem& problem, Context& context, const Tasks& tasks)
      : problem_(problem), latch_(context.latch), workers_(tasks.workers()) {
    const View& map = problem.target.values;
    const int64_t pixels = map.size[0] * map.size[2] * map.size[3];
    constexpr int kBinsPerTask = 1 << 16;
    Tasks(ceil_div(problem.bins(), kBinsPerTask), 0.2 * problem.bins(), 16)
        .run([&](int64_t part, int) {
          const int64_t first = part * kBinsPerTask;
          std::fill_n(problem.counts + first,
                      std::min<int64_t>(kBinsPerTask, problem.bins() - first), 0);
        });
    if (problem.bins() > pixels / workers_) {
      list_ = context.scratch<int>(pixels);
      return;
    }
    // Neighbouring pixels often share a bin, and each increment would wait for the previous store.
    // So they count in different copies of the histogram.
    copies_ = problem.bins() <= kMaxCopiedBins ? kCopies : 1;
    table_size_ = ceil_div(int64_t(problem.bins() + 1) * copies_, 8) * 8;
    tables_ = context.scratch<int64_t>(table_size_ * workers_);
    std::fill_n(tables_, table_size_ * workers_, 0);
  }

  // `predicted` has the tile's entries, as `Labels::classify` gives them.
  template <class A>
  [[gnu::noinline]] void add(const Tile<A>& tile, const int* predicted, bool any_wrong,
                             int worker) {
    const Problem problem = problem_;
    const int entries = tile.vectors() * kLanes<A>;
    alignas(64) int truth[kTilePixels], bins[kTilePixels + kCopies];
    any_wrong |= tile.read(problem.target, truth);
    for (int i = 0; i < entries; ++i) bins[i] = problem.bin(truth[i], predicted[i]);
    std::fill_n(bins + entries, kCopies, kIgnored);
    if (any_wrong) {
      const int i = std::find(bins, bins + entries, problem.wrong_bin()) - bins;
      if (i < entries)
        tile.report(latch_, truth[i] == kWrong ? problem.target : problem.prediction, i);
    }

    if (copies_ == kCopies) {
      int64_t* const table = table_of(worker);
      // With logits, `pick_classes` prefetches the next tile's labels. Without them, this loop
      // does.
      const bool has_logits = problem.logits.classes() > 0;
      Prefetcher prefetchers[2];
      if (!has_logits) {
        prefetchers[0] = tile.next_labels(problem.target.values);
        prefetchers[1] = tile.next_labels(problem.prediction.values);
      }
      for (int i = 0; i < entries; i += kCopies) {
        if (i % kLanes<A> == 0) prefetchers[0].step(), prefetchers[1].step();
        PYOPS_UNROLL
        for (int copy = 0; copy < kCopies; ++copy) ++table[bins[i + copy] * kCopies + copy];
      }
    } else if (copies_ == 1) {
      int64_t* const table = table_of(worker);
      for (int i = 0; i < entries; ++i) ++table[bins[i]];
    } else {
      int* const end = std::remove(bins, bins + entries, kIgnored);
      std::copy(bins, end, list_ + listed_.fetch_add(end - bins, std::memory_order_relaxed));
    }
  }

  void finish() const {
    std::for_each_n(list_, listed_.load(), [&](int bin) { ++problem_.counts[bin]; });
    for (int worker = 0; worker < workers_; ++worker) {
      for (int copy = 0; copy < copies_; ++copy) {
        const int64_t* table = table_of(worker) + copy;
        for (int bin = 0; bin < problem_.bins(); ++bin)
          problem_.counts[bin] += table[bin * copies_];
      }
    }
  }

 private:
  static constexpr int kCopies = 4, kMaxCopiedBins = 2048;

  // Index kIgnored (-1) is a valid bin that is never read, so ignored pixels need no branch.
  int64_t* table_of(int worker) const {
    return tables_ + worker * table_size_ - kIgnored * copies_;
  }

  const Problem& problem_;
  Latch* latch_;
  int workers_, copies_ = 0;
  int64_t table_size_ = 0;
  int64_t* tables_ = nullptr;
  int* list_ = nullptr;
  std::atomic<int64_t> listed_ = 0;
};

void count_labels(const Problem& problem, Context& context) {
  const View& map = problem.target.values;
  const FlatTiles<float> tiles(map);
  const Tasks tasks(tiles.count(), map.size[0] * map.size[3] * kCostPerLabel, 64);
  Counter counter(problem, context, tasks);
  tasks.run([&](int64_t task, int worker) {
    alignas(64) int predicted[kTilePixels];
    const Tile<float> tile = tiles[task];
    counter.add(tile, predicted, tile.read(problem.prediction, predicted), worker);
  });
  counter.finish();
}

}  // namespace

void argmax(const Logits& logits, int64_t* classes, Context& context) {
  dispatch_float(logits.values.dtype, [&]<class T>() {
    using A = Acc<T>;
    Sweep<T>(logits, kCostPerLogit)
        .run(context, [&](int64_t, int, const Tile<A>& tile, auto read) PYOPS_FLATTEN {
          alignas(64) int picked[kTilePixels];
          pick_classes(logits, tile, read, picked);
          for (int row = 0; row < tile.rows; ++row) {
            std::copy_n(picked + row * tile.vectors_per_row() * kLanes<A>, tile.columns,
                        classes + logits.flat(tile.n, tile.y + row, tile.x));
          }
        });
  });
}

void count(const Problem& problem, Context& context) {
  if (problem.logits.classes() == 0) return count_labels(problem, context);
  dispatch_float(problem.logits.values.dtype, [&]<class T>() {
    using A = Acc<T>;
    const Sweep<T> sweep(problem.logits, kCostPerLogit);
    Counter counter(problem, context, sweep.tasks());
    sweep.run(context, [&](int64_t, int worker, const Tile<A>& tile, auto read) PYOPS_FLATTEN {
      alignas(64) int predicted[kTilePixels];
      pick_classes(problem.logits, tile, read, predicted, tile.next_labels(problem.target.values));
      counter.add(tile, predicted, false, worker);
    });
    counter.finish();
  });
}

}  // namespace pyops::confusion_matrix
