#include "resize_masks/cpu_resizer.h"

namespace pyops::resize_masks {
namespace {

bool has_adjacent_columns(const View& masks) { return masks.stride[3] == 1; }

// Copies `cells` of a mask whose columns are not adjacent.
template <class T, class A>
void repack(cpu::Matrix<const T> from, cpu::Matrix<A> to, const Window& cells) {
  const int top = cells.rows.begin, left = cells.columns.begin, columns = cells.columns.size();
  if (from.row_step == 1) {
    return cpu::copy_matrix<T, A>({from.at(top, left), 1, from.column_step},
                                  {to.at(top, left), to.row_step, 1}, cells.rows.size(), columns,
                                  columns);
  }
  for (int y = top; y < cells.rows.end; ++y) {
    cpu::copy_matrix<T, A>({from.at(y, left), from.column_step, 1}, {to.at(y, left), 1, 1}, columns,
                           1, 1);
  }
}

}  // namespace

template <class A>
cpu::PerWorker<A> Resizer<A>::allocate(const Problem& problem, const Plan<A>& plan,
                                       const cpu::Tasks& tasks, Context& context) {
  const Window& cells = plan.image.cells;
  const int64_t rows_size = kBatch * narrow_pitch(plan) + kHeldRows * wide_pitch(problem);
  const int64_t copy_size =
      has_adjacent_columns(problem.masks) ? 0 : int64_t(cells.rows.end) * cells.columns.end;
  const cpu::PerWorker<A> memory(context, tasks, rows_size + copy_size);
  for (int worker = 0; worker < tasks.workers(); ++worker) {
    std::fill_n(memory[worker], rows_size, A(0));  // Unused lanes are computed too.
  }
  return memory;
}

template <class A>
Resizer<A>::Resizer(const Problem& problem, const Plan<A>& plan, A* memory, int64_t n,
                    const Region<A>& region)
    : plan_(plan),
      region_(region),
      narrow_{memory, narrow_pitch(plan), 1},
      wide_{narrow_.at(kBatch, 0), wide_pitch(problem), 1} {
  const View& masks = problem.masks;
  dispatch_mask_type<A>(masks.dtype, [&]<class T>(T) {
    const T* const mask = masks.at<T>(n / masks.size[1], n % masks.size[1]);
    if (has_adjacent_columns(masks)) {
      mask_ = mask, row_step_ = masks.stride[2], dtype_ = masks.dtype;
      return;
    }
    A* const copy = wide_.at(kHeldRows, 0);
    mask_ = copy, row_step_ = plan.image.cells.columns.end, dtype_ = acc_dtype(masks.dtype);
    repack<T, A>({mask, masks.stride[2], masks.stride[3]}, {copy, row_step_, 1}, region.cells);
  });
}

template <class A>
PYOPS_FLATTEN Bounds<A> Resizer<A>::bounds() const {
  if (!are_bounds_cheap(region_.cells, region_.pixels)) return Bounds<A>::unknown();
  using V = cpu::Vec<A>;
  const Range rows = region_.cells.rows, columns = region_.cells.columns;
  V low = cpu::broadcast(kInfinity<A>), high = -low;
  decltype(low < high) unordered{};
  const auto take = [&](V cells) {
    low = cells < low ? cells : low, high = cells > high ? cells : high;
    unordered |= cells != cells;
  };
  dispatch_mask_type<A>(dtype_, [&]<class T>(T) {
    for (int y = rows.begin; y < rows.end; ++y) {
      const T* const row = static_cast<const T*>(mask_) + y * row_step_;
      int x = columns.begin;
      for (; x + L < columns.end; x += L) take(cpu::load(row + x));
      take(cpu::load_up_to(row + x, columns.end - x, A(row[x])));
    }
  });
  const Bounds<A> cells{-cpu::lane_max(-low), cpu::lane_max(high)};
  return cells.are_known() && !cpu::any(unordered) ? cells.widened() : Bounds<A>::unknown();
}

template <class A>
template <class T, class Mix>
void Resizer<A>::fill_row(int slot, Mix mix) const {
  A* const target = narrow_.at(slot, 0);
  const int64_t end = region_.cells.columns.end;
  int64_t x = region_.cells.columns.begin;
  for (; x + L <= end; x += L) {
    cpu::store(target + x, mix([=](const T* row) { return cpu::load(row + x); }));
  }
  if (x == end) return;
  cpu::store(target + x, mix([=](const T* row) { return cpu::load_up_to(row + x, end - x); }));
}

template <class A>
PYOPS_FLATTEN void Resizer<A>::copy_rows(int first) const {
  const int count = std::min(kBatch, region_.cells.rows.end - first);
  dispatch_mask_type<A>(dtype_, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) {
      const T* const row = static_cast<const T*>(mask_) + (first + i) * row_step_;
      fill_row<T>(i, [=](auto load) { return load(row); });
    }
  });
}

template <class A>
PYOPS_FLATTEN void Resizer<A>::mix_rows(int first) const {
  const int count = std::min(kBatch, region_.pixels.rows.end - first);
  dispatch_mask_type<A>(dtype_, [&]<class T>(T) {
    const auto row_at = [&](int cell) { return static_cast<const T*>(mask_) + cell * row_step_; };
    for (int i = 0; i < count; ++i) {
      with_mix(plan_.rows[first + i], row_at, [&](auto mix) { fill_row<T>(i, mix); });
    }
  });
}

template <class A>
PYOPS_FLATTEN void Resizer<A>::resize_across(int slot) const {
  const cpu::Matrix<A> from = narrow_, to{wide_.at(slot, 0), wide_.row_step, 1};
  with_taps(plan_.taps_across, [&]<int K>() {
    for (const Group<A>& group : region_.groups) {
      const int x = group.x, first = group.cells.begin, span = group.cells.size();
      cpu::Vec<A> values[kBatch];
      const auto sum = [&](int max_span) {
        PYOPS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          values[i] = weighted_sum<K>(group.weights, [&](int k) {
            return cpu::look_up(from.at(i, first), group.offsets[k], max_span);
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

template class Resizer<float>;
template class Resizer<double>;

}  // namespace pyops::resize_masks
