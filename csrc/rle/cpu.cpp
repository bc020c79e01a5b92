// Run edges on the CPU. Each row is compared with the one above, a vector at a time, and the
// differences are then sorted by column.
#include <bit>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "paste_masks/cpu_rows.h"
#include "rle/kernels.h"

namespace pyops::rle {
namespace {

using namespace cpu;

// Takes the rows of one mask in order, within some columns. All else is zero.
class Tracer {
 public:
  explicit Tracer(Range columns)
      : columns_(columns), row_(padded()), above_(padded()), ends_(columns.size() + 1) {}

  // The caller fills this with the next row.
  bool* row() { return reinterpret_cast<bool*>(row_.data()); }

  void add(int y) {
    for (int x = 0; x < columns_.size(); x += kVectorBytes) {
      const auto differs = load_bits<Vec<uint8_t>>(&row_[x]) != load_bits<Vec<uint8_t>>(&above_[x]);
      for (uint64_t bits = byte_bits(differs); bits; bits &= bits - 1) {
        changes_.push_back({x + std::countr_zero(bits), y});
      }
    }
    std::swap(row_, above_);
  }

  // `end` is the row after the last.
  void finish(int end, int height, int64_t n, const Edges& result, std::atomic<int64_t>& used) {
    std::ranges::fill(row_, 0);
    add(end);
    const int count = int(changes_.size());
    const int64_t start = std::min<int64_t>(used.fetch_add(count), result.capacity);
    result.spans[2 * n] = int(start), result.spans[2 * n + 1] = count;
    if (start + count > result.capacity) return;
    for (const auto& [x, y] : changes_) ++ends_[x + 1];
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    for (const auto& [x, y] : changes_)
      result.edges[start + ends_[x]++] = (columns_.begin + x) * height + y;
  }

 private:
  int padded() const { return ceil_div(columns_.size(), kVectorBytes) * kVectorBytes; }

  Range columns_;
  std::vector<uint8_t> row_, above_;
  std::vector<int> ends_;
  std::vector<std::pair<int, int>> changes_;
};

template <class In>
void trace_pasted(const paste_masks::Problem& problem, int64_t n, const Edges& result,
                  std::atomic<int64_t>& used) {
  using A = Acc<In>;
  const int height = problem.images.size[1], width = problem.images.size[2];
  const auto placement = paste_masks::place<A>(problem, n);
  const paste_masks::Finish<bool, A> finish(problem);
  const bool filled = finish.background(placement);
  const Range window = placement.x.window;
  const Range rows = filled ? Range{0, height} : placement.y.window,
              columns = filled ? Range{0, width} : window;

  std::vector<Sample<A>> samples(window.size());
  std::vector<A> stretched(2 * window.size());
  paste_masks::RowMaker<In> maker(problem, n, placement, samples.data(), stretched.data());
  Tracer tracer(columns);
  for (int y = rows.begin; y < rows.end; ++y) {
    if (filled) std::fill_n(tracer.row(), width, true);
    if (placement.y.window.contains(y))
      maker.write(y, finish, tracer.row() + (window.begin - columns.begin));
    tracer.add(y);
  }
  tracer.finish(rows.end, height, n, result, used);
}

}  // namespace

void of_dense(const View& masks, const Edges& result, Context&) {
  const int height = masks.size[1], width = masks.size[2];
  const int64_t step = masks.stride[2];
  std::atomic<int64_t> used = 0;
  Tasks(masks.size[0], masks.size[0] * (500 + 0.05 * height * width)).run([&](int64_t n, int) {
    Tracer tracer({0, width});
    for (int y = 0; y < height; ++y) {
      const uint8_t* __restrict source = masks.at<uint8_t>(n, y);
      bool* __restrict row = tracer.row();
      if (step == 1) {
        for (int x = 0, end = width; x < end; ++x) row[x] = source[x];
      } else {
        for (int x = 0; x < width; ++x) row[x] = source[x * step];
      }
      tracer.add(y);
    }
    tracer.finish(height, height, n, result, used);
  });
}

void of_pasted(const paste_masks::Problem& problem, const Edges& result, Context&) {
  const int64_t* size = problem.images.size;
  std::atomic<int64_t> used = 0;
  dispatch_float(problem.masks.dtype, [&]<class In>() {
    Tasks(size[0], size[0] * (3000 + 0.02 * size[1] * size[2])).run([&](int64_t n, int) {
      trace_pasted<In>(problem, n, result, used);
    });
  });
}

}  // namespace pyops::rle
