// The IoU of rotated boxes on the CPU. A task takes a tile of the result, and in it each box of `a`
// meets a vector of boxes of `b` at a time.
#include "common/cpu/box_vectors.h"
#include "common/cpu/parallel.h"
#include "rotated_iou/math.h"

namespace pyops::rotated_iou {
namespace {

using namespace cpu;

// A tile's columns fit in the first-level cache.
constexpr int kTileRows = 256, kTileColumns = 512;
constexpr double kCostPerBox = 20, kCostPerVector = 10;

template <class A>
using Columns = BoxVectors<RotatedBox, A>;

template <class A>
PYOPS_FLATTEN void write_row(const Metric<A>& metric, const RotatedBox<A>& box,
                             const Columns<A>& columns, int count, A* row) {
  const RotatedBox<Vec<A>> a = Columns<A>::in_every_lane(box);
  for (int column = 0; column < count; column += kLanes<A>) {
    const RotatedBox<Vec<A>>& b = columns[column / kLanes<A>];
    const auto near = are_near(a, b);
    Vec<A> iou = iou_when_apart(a, b);
    if (any(near)) iou = near ? metric.iou_when_near(a, b) : iou;
    store_up_to(row + column, count - column, iou);
  }
}

template <class A>
void compute_as(const Problem& problem) {
  const Metric<A> metric(problem.overlap, 0);
  const int64_t rows = problem.a.size[0], columns = problem.b.size[0];
  const int64_t tiles_down = ceil_div(rows, kTileRows);
  const int64_t tiles_across = ceil_div(columns, kTileColumns);
  const double cost = kCostPerBox * (rows * tiles_across + columns * tiles_down) +
                      kCostPerVector * rows * ceil_div(columns, kLanes<A>);
  const Tasks tasks(tiles_down * tiles_across, cost, tiles_across);
  tasks.run([&](int64_t tile, int) {
    const int64_t top = tile / tiles_across * kTileRows, left = tile % tiles_across * kTileColumns;
    const int count = int(std::min<int64_t>(columns - left, kTileColumns));
    Columns<A> boxes;
    for (int i = 0; i < count; ++i) boxes.add(metric.read(problem.b, left + i));
    for (int64_t row = top; row < std::min(top + kTileRows, rows); ++row) {
      write_row(metric, metric.read(problem.a, row), boxes, count, problem.result.at<A>(row, left));
    }
  });
}

}  // namespace

void compute(const Problem& problem, Context&) {
  problem.result.dtype == DType::Float64 ? compute_as<double>(problem) : compute_as<float>(problem);
}

}  // namespace pyops::rotated_iou
