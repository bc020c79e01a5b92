// Resized and thresholded masks on the CPU. A task writes some whole rows of one image.
#include "common/cpu/strips.h"
#include "resize_masks/cpu_resizer.h"

namespace pyops::resize_masks {
namespace {

// Writes `pixels` of an image that is `width` wide. Unless `spill_end` is null, a row's last vector
// may run on into the next rows, up to there.
template <class A>
void write_pixels(const Resizer<A>& resizer, Range columns, A threshold, bool* image, int64_t width,
                  const bool* spill_end) {
  constexpr int L = cpu::kLanes<A>;
  resizer.for_each_row([=](int y, auto logits_at) {
    bool* const row = image + y * width;
    const int64_t end = columns.end, room = spill_end ? spill_end - row : end;
    const int64_t whole_end = std::min(end, room - L + 1);
    const cpu::Vec<A> level = cpu::broadcast(threshold);
    int64_t x = columns.begin;
    for (; x < whole_end; x += L) cpu::store_bools(row + x, logits_at(x) > level);
    if (x >= end) return;
    bool last[L];
    cpu::store_bools(last, logits_at(x) > level);
    std::copy_n(last, end - x, row + x);
  });
}

template <class A>
void threshold_all(const Problem& problem, bool* images, Context& context) {
  const Plan<A> plan(problem, context);
  const int64_t width = problem.width, channels = problem.masks.size[1];
  const double cost =
      problem.count() * (100 + problem.pixels() / 16.0 + plan.image.cells.area() / 8.0);
  const cpu::Strips strips(problem.count(), problem.height, problem.pixels(), cost);
  const auto memory = Resizer<A>::allocate(problem, plan, strips.tasks, context);
  strips.run([&](int64_t n, Range rows, int worker) {
    bool* const image = images + n * problem.pixels();
    const Window strip{rows, {0, problem.width}};
    const Window pixels = strip.intersect(window_of(problem, n / channels, n % channels));
    const bool is_whole = pixels.rows == strip.rows && pixels.columns == strip.columns;
    if (!is_whole) std::fill_n(image + rows.begin * width, rows.size() * width, false);
    if (pixels.empty()) return;
    const Region<A> region = plan.region(pixels);
    write_pixels(Resizer<A>(problem, plan, memory[worker], n, region), pixels.columns,
                 A(problem.threshold), image, width, is_whole ? image + rows.end * width : nullptr);
  });
}

}  // namespace

void threshold_masks(const Problem& problem, bool* images, Context& context) {
  dispatch_sum_type(problem, [&]<class A>() { threshold_all<A>(problem, images, context); });
}

}  // namespace pyops::resize_masks
