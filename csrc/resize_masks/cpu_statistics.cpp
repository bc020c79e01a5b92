// Mask statistics on the CPU. A task sums a band of rows of one mask, and resizes only those tiles
// of it whose cells reach the lowest threshold.
#include <bit>

#include "resize_masks/cpu_resizer.h"
#include "resize_masks/statistics.h"

namespace pyops::resize_masks {
namespace {

constexpr int kTileRows = 64, kTileColumns = 256;

template <class A>
Totals measure_tile(const Resizer<A>& resizer, Range columns, Thresholds<A> thresholds) {
  using V = cpu::Vec<A>;
  constexpr int L = cpu::kLanes<A>;
  Totals totals;
  V scores{};
  resizer.for_each_row([&](int y, auto logits_at) {
    Totals row;
    V row_scores{};
    const auto add = [&](int x, V logits) {
      const unsigned loose = cpu::lane_bits(logits > thresholds.loose);
      if (!loose) return;
      row.loose_area += cpu::count_lanes(loose);
      const unsigned set = cpu::lane_bits(logits > thresholds.plain);
      if (!set) return;
      if (row.area == 0) row.left = x + std::countr_zero(set);
      row.right = x + int(std::bit_width(set)) - 1;
      row.area += cpu::count_lanes(set);
      row.strict_area += cpu::count_lanes(cpu::lane_bits(logits > thresholds.strict));
      row_scores += logits > thresholds.plain ? sigmoid(logits) : V{};
    };
    int x = columns.begin;
    for (; x + L <= columns.end; x += L) add(x, logits_at(x));
    if (x < columns.end) {
      const auto is_in_tile = cpu::lane_numbers<A>() < A(columns.end - x);
      add(x, is_in_tile ? logits_at(x) : cpu::broadcast(kNaN<A>));
    }
    if (row.area > 0) row.include_row(y);
    totals.add(row);
    scores += row_scores;
  });
  totals.score = cpu::lane_sum(scores);
  return totals;
}

template <class A>
void measure_all(const Problem& problem, const Statistics& statistics, Context& context) {
  const Plan<A> plan(problem, context);
  const Thresholds<A> thresholds(problem.threshold, statistics.stability_offset);
  const int bands = ceil_div(problem.height, kTileRows);
  const double cost =
      problem.count() * (100 + problem.pixels() / 16.0 + plan.image.cells.area() / 8.0);
  const cpu::Tasks tasks(problem.count() * bands, cost, bands);
  const auto memory = Resizer<A>::allocate(problem, plan, tasks, context);
  Totals* const band_totals = context.scratch<Totals>(problem.count() * bands);
  tasks.run([&](int64_t task, int worker) {
    const int top = int(task % bands) * kTileRows;
    const Window band{{top, std::min(top + kTileRows, problem.height)}, {0, problem.width}};
    Totals totals;
    for_each_tile(band, kTileRows, kTileColumns, [&](const Window& tile) {
      const Region<A> region = plan.region(tile);
      const Resizer<A> resizer(problem, plan, memory[worker], task / bands, region);
      if (resizer.bounds().high <= thresholds.loose) return;
      totals.add(measure_tile(resizer, tile.columns, thresholds));
    });
    band_totals[task] = totals;
  });
  for (int64_t n = 0; n < problem.count(); ++n) {
    Totals totals;
    for (int band = 0; band < bands; ++band) totals.add(band_totals[n * bands + band]);
    totals.write<A>(statistics, n);
  }
}

}  // namespace

void measure_masks(const Problem& problem, const Statistics& statistics, Context& context) {
  dispatch_sum_type(problem, [&]<class A>() { measure_all<A>(problem, statistics, context); });
}

}  // namespace pyops::resize_masks
