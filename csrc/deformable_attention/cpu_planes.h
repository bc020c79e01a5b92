// How CPU kernels read the values, and the tasks of those that do. A plane is all the cells of one
// head of one image.
#pragma once

#include <optional>

#include "common/cpu/parallel.h"
#include "deformable_attention/cpu_taps.h"

namespace pyops::deformable_attention {

// A copy of a plane, with its channels padded to whole vectors and with spare cells of zeros.
template <class A>
struct PackedPlane {
  const A* data;
  int64_t stride;

  template <int kVectors>
  PYOPS_INLINE void load(int64_t cell, int channel, cpu::Vec<A> (&values)[kVectors]) const {
    const A* first = data + channel + cell * stride;
    PYOPS_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = cpu::load(first + i * cpu::kLanes<A>);
  }
};

// A plane where it lies in the tensor.
template <class T>
struct StridedPlane {
  static constexpr int L = cpu::kLanes<Acc<T>>;
  alignas(64) static constexpr T kZeros[kMostVectors * L] = {};

  const T* data;
  int64_t stride;
  int channels;

  template <int kVectors>
  PYOPS_INLINE void load(int64_t cell, int channel, cpu::Vec<Acc<T>> (&values)[kVectors]) const {
    // A branch would often be mispredicted.
    const uintptr_t address = uintptr_t(data + channel) + uintptr_t(cell) * (stride * sizeof(T));
    const uintptr_t off_map = cell >> 63;
    const T* first =
        reinterpret_cast<const T*>(address ^ ((address ^ uintptr_t(kZeros)) & off_map));
    constexpr int kLast = kVectors - 1;
    PYOPS_UNROLL
    for (int i = 0; i < kLast; ++i) values[i] = cpu::load(first + i * L);
    values[kLast] = cpu::load_up_to(first + kLast * L, channels - channel - kLast * L);
  }
};

// A plane's cells lie a whole row of heads apart, often a power of two, so that they crowd into a
// few sets of each cache. Planes whose cells are read often are therefore packed.
template <class A>
class PackedPlanes {
 public:
  static bool are_worthwhile(const Problem& problem) {
    constexpr double kLeastReadsPerCell = 12;
    return double(problem.queries()) * problem.points() * kTaps >=
           kLeastReadsPerCell * problem.cells();
  }

  // With several planes for each worker, a worker packs the one it needs into its own memory, which
  // stays in its cache. With fewer, all are packed at once and shared.
  PackedPlanes(const Problem& problem, Context& context, int workers)
      : problem_(problem),
        stride_(padded<A>(problem.channels())),
        size_((kSpareCells<A> + problem.cells()) * stride_),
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

  PackedPlane<A> get(int64_t plane, int worker) {
    if (!shared_ && held_[worker] != plane) {
      held_[worker] = plane;
      pack(plane, worker, {0, problem_.cells()});
    }
    return {first_cell(shared_ ? plane : worker), stride_};
  }

 private:
  static constexpr int kCellsPerTask = 1024;

  A* first_cell(int64_t slot) const { return memory_ + slot * size_ + kSpareCells<A> * stride_; }

  void pack(int64_t plane, int64_t slot, Range cells) const {
    if (cells.begin == 0) std::fill(memory_ + slot * size_, first_cell(slot), A(0));
    HeadRows<A>(problem_.value, plane / problem_.heads(), int(plane % problem_.heads()))
        .read(cells.begin, cells.size(), first_cell(slot) + cells.begin * stride_, stride_);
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

// Some queries of one head of one image.
struct Queries {
  int64_t image;
  int head;
  int64_t begin, end;
};

// Calls f(plane, queries, batch, scratch) in parallel until every query is covered. `plane` is of
// either kind, and `scratch` has `scratch_size` elements.
template <class A, class F>
void for_all_queries(const Problem& problem, Context& context, int64_t scratch_size, F f) {
  constexpr int kBatchesPerTask = 64;
  const int64_t per_task = kBatchesPerTask * Batch<A>::most_queries(problem, problem.points());
  const int64_t pieces = ceil_div(problem.queries(), per_task);
  const cpu::Tasks tasks(problem.images() * problem.heads() * pieces, cost_of_taps<A>(problem));
  const cpu::PerWorker<A> memory(context, tasks, scratch_size + Batch<A>::size(problem));
  std::optional<PackedPlanes<A>> packed;
  if (PackedPlanes<A>::are_worthwhile(problem)) packed.emplace(problem, context, tasks.workers());

  tasks.run([&](int64_t task, int worker) {
    const int64_t plane = task / pieces, begin = task % pieces * per_task;
    const Queries queries{plane / problem.heads(), int(plane % problem.heads()), begin,
                          std::min(begin + per_task, problem.queries())};
    Batch<A> batch(problem, queries.image, queries.head,
                   {problem.levels, size_t(problem.level_count)}, memory[worker] + scratch_size);
    if (packed) return f(packed->get(plane, worker), queries, batch, memory[worker]);
    const View& value = problem.value;
    dispatch_storage<A>(value.dtype, [&]<class T>() {
      f(StridedPlane<T>{value.at<T>(queries.image, 0, queries.head), value.stride[1],
                        problem.channels()},
        queries, batch, memory[worker]);
    });
  });
}

}  // namespace pyops::deformable_attention
