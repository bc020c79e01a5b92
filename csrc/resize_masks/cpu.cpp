// Mask resize on the CPU. Resizing a row across costs shuffles, and mixing rows costs only loads,
// so the first is done on whichever has fewer rows, the mask or the image.
#include "common/cpu/copy.h"
#include "common/cpu/strips.h"
#include "resize_masks/cpu_plan.h"

namespace pyops::resize_masks {
namespace {

// Rows are resized across this many at a time, for one read of the table.
constexpr int kBatch = 4;
// Two batches hold any kBatch rows in a run.
constexpr int kHeld = 2 * kBatch;

// Calls f.operator()<K>() with K = `count`, which is from 1 to kTaps.
template <class F>
PYOPS_INLINE void with_taps(int count, F f) {
  if (count == 1) return f.template operator()<1>();
  if (count == 2) return f.template operator()<2>();
  if (count == 3) return f.template operator()<3>();
  f.template operator()<kTaps>();
}

// One worker's rows.
template <class A>
class Resizer {
  using V = cpu::Vec<A>;
  static constexpr int L = cpu::kLanes<A>;

 public:
  // `look_up` reads two vectors from any cell, and a group writes one from any pixel.
  static int64_t narrow_pitch(const Plan<A>& plan) {
    return (ceil_div(plan.read_columns.end, L) + 2) * L;
  }
  static int64_t wide_pitch(const Problem& problem) {
    return (ceil_div(problem.images.size[3], L) + 1) * L;
  }
  static int64_t size(const Problem& problem, const Plan<A>& plan) {
    return kBatch * narrow_pitch(plan) + kHeld * wide_pitch(problem);
  }

  // `memory` has `size` values, which are initialised.
  Resizer(const Problem& problem, const Plan<A>& plan, A* memory)
      : plan_(plan),
        width_(problem.images.size[3]),
        threshold_(A(problem.threshold)),
        narrow_{memory, narrow_pitch(plan), 1},
        wide_{narrow_.at(kBatch, 0), wide_pitch(problem), 1} {}

  // Writes `rows` of an image, from `target` on. The mask's columns are adjacent.
  template <class T>
  void write(cpu::Matrix<const T> mask, Range rows, bool* target) const {
    bool* const end = target + int64_t(rows.size()) * width_;
    if (plan_.tallest > kBatch || std::ssize(plan_.rows) <= plan_.read_rows.size()) {
      for (int y = rows.begin; y < rows.end; y += kBatch) {
        const int count = std::min(kBatch, rows.end - y);
        for (int i = 0; i < count; ++i) read(mask, plan_.rows[y + i], i);
        stretch(0);
        for (int i = 0; i < count; ++i, target += width_) cut(Line<A>::only(i), target, end);
      }
      return;
    }
    int next = 0;  // The first mask row of the batch after those that are held.
    for (int y = rows.begin; y < rows.end; ++y, target += width_) {
      const Range cells = plan_.rows[y].cells();
      for (next = std::max(next, cells.begin / kBatch * kBatch); next < cells.end; next += kBatch) {
        const int count = std::min(kBatch, plan_.read_rows.end - next);
        for (int i = 0; i < count; ++i) read(mask, Line<A>::only(next + i), i);
        stretch(next % kHeld);
      }
      cut(plan_.rows[y], target, end);
    }
  }

 private:
  // Calls f(mix), where mix(load) is the weighted sum of load(row) over the rows of `line`.
  template <class RowAt, class F>
  static void with_mix(const Line<A>& line, RowAt row_at, F f) {
    with_taps(line.count, [&]<int K>() {
      decltype(row_at(0)) rows[K];
      V weights[K];
      for (int k = 0; k < K; ++k) {
        rows[k] = row_at(line.cell[k]), weights[k] = cpu::broadcast(line.weight[k]);
      }
      f([=](auto load) {
        V sum = weights[0] * load(rows[0]);
        PYOPS_UNROLL
        for (int k = 1; k < K; ++k) sum = cpu::multiply_add(weights[k], load(rows[k]), sum);
        return sum;
      });
    });
  }

  // Mixes mask rows into narrow row `slot`.
  template <class T>
  [[gnu::noinline]] PYOPS_FLATTEN void read(cpu::Matrix<const T> mask, const Line<A>& line,
                                            int slot) const {
    A* const target = narrow_.at(slot, 0);
    const int64_t count = plan_.read_columns.end;
    const auto row_at = [&](int cell) { return mask.at(cell, 0); };
    with_mix(line, row_at, [=](auto mix) {
      int64_t x = 0;
      for (; x + L <= count; x += L) {
        cpu::store(target + x, mix([=](const T* row) { return cpu::load(row + x); }));
      }
      if (x == count) return;
      cpu::store(target + x,
                 mix([=](const T* row) { return cpu::load_up_to(row + x, count - x); }));
    });
  }

  // Resizes the narrow rows across, into the wide rows from `slot` on.
  [[gnu::noinline]] PYOPS_FLATTEN void stretch(int slot) const {
    const cpu::Matrix<A> from = narrow_, to{wide_.at(slot, 0), wide_.row_step, 1};
    with_taps(plan_.taps_across, [&]<int K>() {
      for (const Group<A>& group : plan_.groups) {
        const int x = group.x, first = group.cells.begin, span = group.cells.size();
        V values[kBatch];
        const auto sum = [&](int most) {
          PYOPS_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            values[i] = weighted_sum<K>(group.weights, [&](int k) {
              return cpu::look_up(from.at(i, first), group.offsets[k], most);
            });
          }
        };
        // With a constant, `look_up` chooses its method here and not for each tap.
        span <= L ? sum(L) : span <= 2 * L ? sum(2 * L) : sum(std::numeric_limits<int>::max());
        PYOPS_UNROLL
        for (int i = 0; i < kBatch; ++i) cpu::store(to.at(i, x), values[i]);
      }
    });
  }

  // Mixes wide rows and thresholds them. It may write on into the next rows, up to `end`.
  [[gnu::noinline]] PYOPS_FLATTEN void cut(const Line<A>& line, bool* target,
                                           const bool* end) const {
    const int64_t width = width_, whole = std::min<int64_t>(width, end - target - L + 1);
    const A threshold = threshold_;
    const auto row_at = [&](unsigned cell) { return wide_.at(cell % kHeld, 0); };
    with_mix(line, row_at, [=](auto mix) {
      int64_t x = 0;
      const auto is_set = [&] {
        return mix([=](const A* row) { return cpu::load(row + x); }) > threshold;
      };
      for (; x < whole; x += L) cpu::store_bools(target + x, is_set());
      if (x >= width) return;
      bool last[L];
      cpu::store_bools(last, is_set());
      std::copy_n(last, width - x, target + x);
    });
  }

  const Plan<A>& plan_;
  int64_t width_;
  A threshold_;
  cpu::Matrix<A> narrow_, wide_;  // kBatch rows as wide as a mask, and kHeld as wide as an image.
};

// Copies `rows` of a mask whose columns are not adjacent.
template <class T, class A>
void repack(cpu::Matrix<const T> from, cpu::Matrix<A> to, Range rows, int columns) {
  if (from.row_step == 1) {
    return cpu::copy_matrix<T, A>({from.at(rows.begin, 0), 1, from.column_step},
                                  {to.at(rows.begin, 0), to.row_step, 1}, rows.size(), columns,
                                  columns);
  }
  for (int y = rows.begin; y < rows.end; ++y) {
    cpu::copy_matrix<T, A>({from.at(y, 0), from.column_step, 1}, {to.at(y, 0), 1, 1}, columns, 1,
                           1);
  }
}

template <class T>
void resize(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const Plan<A> plan(problem, context);
  const int height = problem.images.size[2], columns = plan.read_columns.end;
  const int64_t count = problem.count(), image_bytes = height * problem.images.size[3];
  const int64_t cells = int64_t(plan.read_rows.end) * columns;
  const double cost = count * (100 + image_bytes / 16.0 + cells / 8.0);
  const cpu::Strips strips(count, height, image_bytes, cost);

  const int64_t size = Resizer<A>::size(problem, plan);
  const bool adjacent = problem.masks.stride[3] == 1;
  const cpu::PerWorker<A> memory(context, strips.tasks, size + (adjacent ? 0 : cells));
  for (int worker = 0; worker < strips.tasks.workers(); ++worker) {
    std::fill_n(memory[worker], size, A(0));
  }
  strips.run([&](int64_t n, Range rows, int worker) {
    const Resizer<A> resizer(problem, plan, memory[worker]);
    const cpu::Matrix<const T> mask{problem.mask<T>(n), problem.masks.stride[2],
                                    problem.masks.stride[3]};
    bool* const target = problem.image_row(n, rows.begin);
    if (adjacent) return resizer.write(mask, rows, target);
    A* const copy = memory[worker] + size;
    const Range read = plan.cells_of(rows);
    const Range batches{read.begin / kBatch * kBatch, ceil_div(read.end, kBatch) * kBatch};
    repack<T, A>(mask, {copy, columns, 1}, batches.intersect({0, plan.read_rows.end}), columns);
    resizer.template write<A>({copy, columns, 1}, rows, target);
  });
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.masks.dtype, [&]<class T>() { resize<T>(problem, context); });
}

}  // namespace pyops::resize_masks
