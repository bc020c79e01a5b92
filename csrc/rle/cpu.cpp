// Run edges on the CPU. A mask is packed into bits, and an edge is a bit that differs from the one
// in the row above.
#include <numeric>
#include <vector>

#include "common/cpu/mask_bits.h"
#include "paste_masks/cpu_rows.h"
#include "resize_masks/cpu_resizer.h"
#include "rle/kernels.h"

namespace pyops::rle {
namespace {

using namespace cpu;

// Calls f(column, y) for the edges of a strip, row by row. The strip is zero outside `rows`.
template <class F>
PYOPS_INLINE void for_each_edge(const uint64_t* words, Range rows, F f) {
  uint64_t above = 0;
  for (int y = rows.begin; y <= rows.end; ++y) {
    const uint64_t word = y < rows.end ? words[y] : 0;
    for (uint64_t bits = word ^ above; bits; bits &= bits - 1) f(std::countr_zero(bits), y);
    above = word;
  }
}

// Writes the edges of masks that are `height` high, from any thread.
class Tracer {
 public:
  Tracer(const Edges& result, int height) : result_(result), height_(height) {}

  // `bits` is the part of mask n from (top, left) on. All else is zero.
  void add(int64_t n, const MaskBits& bits, int top, int left) {
    std::vector<Range> occupied(bits.strips());
    int count = 0;
    for (int strip = 0; strip < bits.strips(); ++strip) {
      const uint64_t* words = bits.strip(strip);
      const Range rows = occupied[strip] = set_rows(words, bits.height);
      if (rows.empty()) continue;
      count += std::popcount(words[rows.begin]) + std::popcount(words[rows.end - 1]);
      for (int y = rows.begin + 1; y < rows.end; ++y)
        count += std::popcount(words[y] ^ words[y - 1]);
    }
    int* edges = reserve(n, count);
    if (!edges) return;
    for (int strip = 0; strip < bits.strips(); ++strip) {
      const uint64_t* words = bits.strip(strip);
      const Range rows = occupied[strip];
      if (rows.empty()) continue;
      int places[kWordBits + 1] = {};
      for_each_edge(words, rows, [&](int column, int) { ++places[column]; });
      std::exclusive_scan(places, std::end(places), places, 0);
      const int corner = (left + strip * kWordBits) * height_ + top;
      for_each_edge(words, rows, [&](int column, int y) {
        edges[places[column]++] = corner + column * height_ + y;
      });
      edges += places[kWordBits];
    }
  }

  // For a mask that is stored column by column, which is the order of its runs. `changes` has room
  // for a bit for each pixel, and one more.
  void add_columns(int64_t n, const uint8_t* bytes, int pixels, uint64_t* changes) {
    constexpr int kBytesAhead = 2048;
    const int words = pixels / kWordBits + 1;
    uint64_t before = 0;
    int count = 0;
    for (int i = 0; i < words; ++i) {
      prefetch(bytes, i * kWordBits + kBytesAhead);
      const uint64_t word = pack_word(bytes + i * kWordBits, 1, pixels - i * kWordBits);
      changes[i] = word ^ (word << 1 | before >> (kWordBits - 1));
      count += std::popcount(changes[i]);
      before = word;
    }
    int* edges = reserve(n, count);
    if (!edges) return;
    const Range changed = set_rows(changes, words);
    for (int i = changed.begin; i < changed.end; ++i) {
      for (uint64_t bits = changes[i]; bits; bits &= bits - 1) {
        *edges++ = i * kWordBits + std::countr_zero(bits);
      }
    }
  }

 private:
  // Records where mask n's edges go. Returns null if there are none, or no room for them.
  int* reserve(int64_t n, int count) {
    const int64_t start = std::min<int64_t>(used_.fetch_add(count), result_.capacity);
    result_.spans[2 * n] = int(start), result_.spans[2 * n + 1] = count;
    return count == 0 || start + count > result_.capacity ? nullptr : result_.edges + start;
  }

  const Edges result_;
  const int height_;
  std::atomic<int64_t> used_ = 0;
};

// What a worker reuses from mask to mask.
template <class A>
struct alignas(64) Workspace {
  paste_masks::RowMemory<A> pasting;
  std::vector<uint8_t> row;
  std::vector<uint64_t> words;
};

template <class In, class A>
void trace_pasted(const paste_masks::Problem& problem, int64_t n, Workspace<A>& workspace,
                  Tracer& tracer) {
  const auto placement = paste_masks::place<A>(problem, n);
  const paste_masks::Finish<bool, A> finish(problem);
  const bool filled = finish.background(placement);
  const Range window = placement.x.window;
  const Range rows = filled ? Range{0, int(problem.images.size[1])} : placement.y.window;
  const Range columns = filled ? Range{0, int(problem.images.size[2])} : window;

  MaskBits bits{rows.size(), columns.size()};
  workspace.row.resize(columns.size());
  workspace.words.resize(bits.size());
  bits.words = workspace.words.data();
  bool* const row = reinterpret_cast<bool*>(workspace.row.data());
  paste_masks::RowMaker<In> maker(problem, n, placement, workspace.pasting);
  for (int y = rows.begin; y < rows.end && !columns.empty(); ++y) {
    if (filled) std::fill_n(row, columns.size(), true);
    if (placement.y.window.contains(y))
      maker.write(y, finish, row + (window.begin - columns.begin));
    bits.set_row(y - rows.begin, workspace.row.data(), 1);
  }
  tracer.add(n, bits, rows.begin, columns.begin);
}

// Fills in a tile of `bits`, which covers `window` of the image. The tile starts a strip.
template <class A>
void pack_resized(const resize_masks::Resizer<A>& resizer, A threshold, Range columns,
                  const resize_masks::Window& window, const MaskBits& bits) {
  uint64_t* const first_strip = bits.strip((columns.begin - window.columns.begin) / kWordBits);
  resizer.for_each_row([=](int y, auto logits_at) {
    uint64_t* target = first_strip + (y - window.rows.begin);
    for (int x = columns.begin; x < columns.end; x += kWordBits, target += bits.height) {
      const int count = std::min(kWordBits, columns.end - x);
      uint64_t word = 0;
      for (int i = 0; i < count; i += kLanes<A>) {
        word |= uint64_t(lane_bits(logits_at(x + i) > threshold)) << i;
      }
      *target = word & ~uint64_t(0) >> (kWordBits - count);
    }
  });
}

// Only those tiles of a mask's box are resized whose cells reach the threshold.
template <class A>
void trace_resized(const resize_masks::Problem& problem, Tracer& tracer, Context& context) {
  using namespace resize_masks;
  constexpr int kTileRows = 64, kTileColumns = 4 * kWordBits;
  const A threshold = A(problem.threshold);
  const int64_t channels = problem.masks.size[1];
  const Plan<A> plan(problem, context);
  const Tasks tasks(problem.count(), problem.count() * (3000 + 0.02 * problem.pixels()));
  const auto rows = Resizer<A>::allocate(problem, plan, tasks, context);
  const PerWorker<uint64_t> words(context, tasks, MaskBits{problem.height, problem.width}.size());
  tasks.run([&](int64_t n, int worker) {
    Window window = window_of(problem, n / channels, n % channels);
    if (window.empty()) window = {};
    const MaskBits bits{window.rows.size(), window.columns.size(), words[worker]};
    std::fill_n(bits.words, bits.size(), 0);
    for_each_tile(window, kTileRows, kTileColumns, [&](const Window& tile) {
      const Region<A> region = plan.region(tile);
      const Resizer<A> resizer(problem, plan, rows[worker], n, region);
      if (resizer.bounds().high <= threshold) return;
      pack_resized(resizer, threshold, tile.columns, window, bits);
    });
    tracer.add(n, bits, window.rows.begin, window.columns.begin);
  });
}

}  // namespace

void of_dense(const View& masks, const Edges& result, Context& context) {
  Tracer tracer(result, masks.size[1]);
  const Tasks tasks(masks.size[0], 2 * packing_cost(masks), 16);
  if (are_interleaved(masks)) {
    const MaskBits all = pack_masks(masks, context);
    return tasks.run([&](int64_t n, int) { tracer.add(n, all[n], 0, 0); });
  }
  if (masks.stride[1] == 1 && masks.stride[2] == masks.size[1]) {
    const int pixels = int(masks.size[1] * masks.size[2]);
    const PerWorker<uint64_t> changes(context, tasks, pixels / kWordBits + 1);
    return tasks.run([&](int64_t n, int worker) {
      tracer.add_columns(n, masks.at<uint8_t>(n), pixels, changes[worker]);
    });
  }
  const MaskBits shape{int(masks.size[1]), int(masks.size[2])};
  const PerWorker<uint64_t> words(context, tasks, shape.size());
  tasks.run([&](int64_t n, int worker) {
    const MaskBits bits{shape.height, shape.width, words[worker]};
    pack_mask(masks, n, bits);
    tracer.add(n, bits, 0, 0);
  });
}

void of_pasted(const paste_masks::Problem& problem, const Edges& result, Context&) {
  const int64_t* size = problem.images.size;
  Tracer tracer(result, size[1]);
  dispatch_float(problem.masks.dtype, [&]<class In>() {
    const Tasks tasks(size[0], size[0] * (3000 + 0.02 * size[1] * size[2]));
    std::vector<Workspace<Acc<In>>> workspaces(tasks.workers());
    tasks.run(
        [&](int64_t n, int worker) { trace_pasted<In>(problem, n, workspaces[worker], tracer); });
  });
}

void of_resized(const resize_masks::Problem& problem, const Edges& result, Context& context) {
  Tracer tracer(result, problem.height);
  resize_masks::dispatch_sum_type(problem,
                                  [&]<class A>() { trace_resized<A>(problem, tracer, context); });
}

}  // namespace pyops::rle
