// Run edges on the CPU. A mask is packed into bits, and an edge is a bit that differs from the one
// in the row above.
#include <numeric>
#include <vector>

#include "common/cpu/mask_bits.h"
#include "paste_masks/cpu_rows.h"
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
    const int64_t start = std::min<int64_t>(used_.fetch_add(count), result_.capacity);
    result_.spans[2 * n] = int(start), result_.spans[2 * n + 1] = count;
    if (count == 0 || start + count > result_.capacity) return;

    int* edges = result_.edges + start;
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

 private:
  const Edges result_;
  const int height_;
  std::atomic<int64_t> used_ = 0;
};

// What a worker reuses from mask to mask.
template <class A>
struct alignas(64) Room {
  std::vector<Sample<A>> samples;
  std::vector<A> stretched;
  std::vector<uint8_t> row;
  std::vector<uint64_t> words;
};

template <class In, class A>
void trace_pasted(const paste_masks::Problem& problem, int64_t n, Room<A>& room, Tracer& tracer) {
  const auto placement = paste_masks::place<A>(problem, n);
  const paste_masks::Finish<bool, A> finish(problem);
  const bool filled = finish.background(placement);
  const Range window = placement.x.window;
  const Range rows = filled ? Range{0, int(problem.images.size[1])} : placement.y.window;
  const Range columns = filled ? Range{0, int(problem.images.size[2])} : window;

  MaskBits bits{rows.size(), columns.size()};
  room.samples.resize(window.size());
  room.stretched.resize(2 * window.size());
  room.row.resize(columns.size());
  room.words.resize(bits.size());
  bits.words = room.words.data();
  bool* const row = reinterpret_cast<bool*>(room.row.data());
  paste_masks::RowMaker<In> maker(problem, n, placement, room.samples.data(),
                                  room.stretched.data());
  for (int y = rows.begin; y < rows.end && !columns.empty(); ++y) {
    if (filled) std::fill_n(row, columns.size(), true);
    if (placement.y.window.contains(y))
      maker.write(y, finish, row + (window.begin - columns.begin));
    bits.set_row(y - rows.begin, room.row.data(), 1);
  }
  tracer.add(n, bits, rows.begin, columns.begin);
}

}  // namespace

void of_dense(const View& masks, const Edges& result, Context& context) {
  Tracer tracer(result, masks.size[1]);
  const Tasks tasks(masks.size[0], 2 * packing_cost(masks), 16);
  if (are_interleaved(masks)) {
    const MaskBits all = pack_masks(masks, context);
    return tasks.run([&](int64_t n, int) { tracer.add(n, all[n], 0, 0); });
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
    std::vector<Room<Acc<In>>> rooms(tasks.workers());
    tasks.run([&](int64_t n, int worker) { trace_pasted<In>(problem, n, rooms[worker], tracer); });
  });
}

}  // namespace pyops::rle
