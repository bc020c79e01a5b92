// How CPU kernels read the values, and the tasks of those that do. A plane is all the cells of one
// head of one image.
#pragma once

#include <optional>

#include "common/cpu/copy.h"
#include "common/cpu/parallel.h"
#include "deformable_attention/cpu_taps.h"

namespace pyops::deformable_attention {

// Where a kernel finds the taps of its queries. They take turns among `heads` planes that lie side
// by side. With kWhole, each cell's channels fill whole vectors.
template <class T, bool kWhole>
class Planes {
 public:
  // Where the taps that are off the map go: spare cell i, which is negative, is at
  // end + i * stride. It has heads * channels elements.
  struct Spare {
    void* end;
    int64_t stride;
  };

  Planes(T* data, int64_t stride, int heads, int channels, Spare spare)
      : data_(data), stride_(stride), heads_(heads), channels_(channels), spare_(spare) {}

  // Fills the batch's `offsets` from its `cells`, and turns to its first query.
  [[gnu::noinline]] void locate(const Batch<Acc<T>>& batch) {
    head_ = int(batch.first % heads_);
    const uintptr_t stride = stride_ * sizeof(T), spare_stride = spare_.stride * sizeof(T);
    const uintptr_t spare = uintptr_t(spare_.end) - uintptr_t(data_);
    const int64_t points = padded<Acc<T>>(int64_t(batch.queries) * batch.points);
    for (int tap = 0; tap < kTaps; ++tap) {
      const auto* __restrict cells = batch.cells[tap];
      uintptr_t* __restrict offsets = batch.offsets[tap];
      for (int64_t i = 0; i < points; ++i) {
        const bool off_map = cells[i] < 0;
        offsets[i] = (off_map ? spare : 0) + cells[i] * (off_map ? spare_stride : stride);
      }
    }
  }

  // Keeps more cache misses in flight than the kernels' own loads can. It must be inlined, because
  // GCC drops calls of a function that only prefetches.
  PYOPS_INLINE void prefetch(const Batch<Acc<T>>& batch) const {
    Planes planes = *this;
    int64_t point = 0;
    for (int query = 0; query < batch.queries; ++query, planes.next_query()) {
      for (const int64_t end = point + batch.points; point < end; ++point) {
        PYOPS_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const T* first = planes.address(batch.offsets[tap][point], 0);
          cpu::prefetch(first, 0);
          cpu::prefetch(first, channels_ - 1);
        }
      }
    }
  }

  PYOPS_INLINE void next_query() { head_ = head_ + 1 == heads_ ? 0 : head_ + 1; }

  template <int kVectors>
  PYOPS_INLINE void load(uintptr_t offset, int channel,
                         cpu::Vec<Acc<T>> (&values)[kVectors]) const {
    constexpr int L = cpu::kLanes<Acc<T>>;
    const T* first = address(offset, channel);
    PYOPS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      values[i] = kWhole || i < kVectors - 1
                      ? cpu::load(first + i * L)
                      : cpu::load_up_to(first + i * L, channels_ - channel - i * L);
    }
  }

  PYOPS_INLINE T* address(uintptr_t offset, int channel) const {
    return reinterpret_cast<T*>(uintptr_t(data_ + head_ * channels_ + channel) + offset);
  }

 private:
  T* data_;
  int64_t stride_;
  int heads_, channels_, head_ = 0;
  Spare spare_;
};

// Whether each cell has so many taps that it pays to work on a copy of one plane at a time.
inline bool is_dense(const Problem& problem) {
  constexpr double kMinTapsPerCell = 12;
  return double(problem.queries()) * problem.points() * kTaps >= kMinTapsPerCell * problem.cells();
}

// A plane's cells lie a whole row of heads apart, often a power of two, so that they crowd into a
// few sets of each cache. Planes whose cells are read often are therefore packed: copied, with
// their channels padded to whole vectors. So are planes whose channels are not adjacent.
template <class A>
class PackedPlanes {
 public:
  // With several planes for each worker, a worker packs the one it needs into its own memory, which
  // stays in its cache. With fewer, all are packed at once and shared.
  PackedPlanes(const Problem& problem, Context& context, int workers)
      : problem_(problem),
        stride_(padded<A>(problem.channels())),
        size_(problem.cells() * stride_),
        held_(workers, -1) {
    const int64_t planes = problem.images() * problem.heads();
    shared_ = planes < 2 * workers;
    memory_ = context.scratch<A>((shared_ ? planes : workers) * size_);
    if (!shared_) return;
    const int pieces = ceil_div(problem.cells(), kCellsPerTask);
    cpu::Tasks(planes * pieces, 0.3 * planes * size_).run([&](int64_t task, int) {
      const int first = int(task % pieces) * kCellsPerTask;
      pack(task / pieces, task / pieces, {first, std::min(first + kCellsPerTask, problem.cells())});
    });
  }

  Planes<A, true> get(int64_t plane, int worker, void* zeros) {
    if (!shared_ && held_[worker] != plane) {
      held_[worker] = plane;
      pack(plane, worker, {0, problem_.cells()});
    }
    return {first_cell(shared_ ? plane : worker), stride_, 1, int(stride_), {zeros, 0}};
  }

 private:
  static constexpr int kCellsPerTask = 1024;

  A* first_cell(int64_t slot) const { return memory_ + slot * size_; }

  void pack(int64_t plane, int64_t slot, Range cells) const {
    const View& value = problem_.value;
    const int64_t image = plane / problem_.heads();
    const int head = int(plane % problem_.heads());
    A* target = first_cell(slot) + cells.begin * stride_;
    if (has_adjacent_channels(value)) {
      return HeadRows<A>(value, image, head).read(cells.begin, cells.size(), target, stride_);
    }
    dispatch_storage<A>(value.dtype, [&]<class T>() {
      cpu::copy_matrix<T, A>(
          {value.at<T>(image, cells.begin, head), value.stride[1], value.stride[3]},
          {target, stride_, 1}, cells.size(), problem_.channels(), stride_);
    });
  }

  const Problem& problem_;
  int64_t stride_, size_;
  std::vector<int64_t> held_;
  bool shared_;
  A* memory_;
};

// Roughly how many nanoseconds it takes to visit every tap once.
template <class A>
double cost_of_taps(const Problem& problem) {
  const double vectors = ceil_div(problem.channels(), cpu::kLanes<A>);
  return double(problem.images() * problem.queries()) * problem.heads() * problem.points() *
         (2 + vectors);
}

// The problem with each head of each query as a query of its own, which reads the next plane.
inline Problem with_heads_as_queries(Problem problem) {
  for (View* view : {&problem.locations, &problem.weights, &problem.output}) {
    view->size[1] *= std::exchange(view->size[2], 1);
    view->stride[1] = view->stride[2];
  }
  return problem;
}

// Calls f(problem, planes, batch, scratch) in parallel, for batches that cover every query and
// whose taps have been located.
//
// Packed planes are worked through head by head. A value that is read in place is worked through
// query by query if its heads are adjacent. `f` then gets the problem with heads as queries.
template <class A, class F>
void for_all_batches(const Problem& original, Context& context, int scratch_per_point, F f) {
  const View& value = original.value;
  const int channels = original.channels();
  const bool packs = is_dense(original) || !has_adjacent_channels(value);
  const int heads_together = !packs && value.stride[2] == channels ? original.heads() : 1;
  const Problem problem = heads_together > 1 ? with_heads_as_queries(original) : original;
  const int64_t zero_count = padded<A>(heads_together * channels);
  A* zeros = context.scratch<A>(zero_count);
  std::fill_n(zeros, zero_count, A(0));

  constexpr int kBatchesPerTask = 16;
  const int64_t per_task = kBatchesPerTask * Batch<A>::max_queries(problem, problem.points());
  const int64_t pieces = ceil_div(problem.queries(), per_task), heads = problem.weights.size[2];
  const int64_t scratch_size = Batch<A>::capacity(problem) * scratch_per_point;
  const cpu::Tasks tasks(problem.images() * heads * pieces, cost_of_taps<A>(original));
  const cpu::PerWorker<A> memory(context, tasks, scratch_size + Batch<A>::size(problem));
  std::optional<PackedPlanes<A>> packed;
  if (packs) packed.emplace(problem, context, tasks.workers());

  tasks.run([&](int64_t task, int worker) {
    const int64_t plane = task / pieces, image = plane / heads, begin = task % pieces * per_task;
    const int head = int(plane % heads);
    Batch<A> batch(problem, image, head, {problem.levels, size_t(problem.level_count)},
                   memory[worker] + scratch_size);
    const auto run = [&](auto planes) {
      batch.for_each(begin, std::min(begin + per_task, problem.queries()), [&] {
        batch.find_taps({0, problem.cells()});
        planes.locate(batch);
        if (!packs) planes.prefetch(batch);
        f(problem, planes, batch, memory[worker]);
      });
    };
    if (packed) return run(packed->get(plane, worker, zeros));
    dispatch_storage<A>(value.dtype, [&]<class T>() {
      T* data = value.at<T>(image, 0, head);
      if (channels % cpu::kLanes<A> == 0) {
        return run(Planes<T, true>(data, value.stride[1], heads_together, channels, {zeros, 0}));
      }
      run(Planes<T, false>(data, value.stride[1], heads_together, channels, {zeros, 0}));
    });
  });
}

}  // namespace pyops::deformable_attention
