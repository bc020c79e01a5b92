// Masks from edges on the CPU. Runs go down columns but memory goes along rows, so a bit is first
// set for each pixel that differs from the one above. Each row is then the last, with those
// flipped.
#include <bit>
#include <memory>
#include <utility>

#include "common/cpu/parallel.h"
#include "decode_rle/kernels.h"

namespace pyops::decode_rle {
namespace {

using namespace cpu;

constexpr int kWordBits = 64;
constexpr double kCostPerByte = 0.03, kCostPerRow = 5, kCostPerEdge = 4;

// A worker's memory. Both parts are clear between masks.
class Painter {
 public:
  Painter(int height, int width)
      : height_(height),
        width_(width),
        row_words_(ceil_div(width, kWordBits)),
        flips_(int64_t(height + 1) * row_words_),
        row_(width) {}

  // A run that reaches the last row ends in a row of flips below it.
  void mark_flips(const int* edges, int count) {
    const int pixels = height_ * width_;
    int x = 0, position = 0;
    for (int i = 0; i + 1 < count; i += 2) {
      position = std::clamp(edges[i], position, pixels);
      const int end = std::clamp(edges[i + 1], position, pixels);
      while (position < end) {
        // Most runs are in the last one's column or the next, and need no division.
        if (position - x * height_ >= height_) ++x;
        if (position - x * height_ >= height_) x = position / height_;
        const int top = position - x * height_, bottom = std::min(end - x * height_, height_);
        flip(top, x);
        flip(bottom, x);
        rows_ = rows_.hull({top, bottom});
        words_ = words_.hull({x / kWordBits, x / kWordBits + 1});
        position += bottom - top;
      }
    }
  }

  void paint(uint8_t* mask) {
    const auto [top, bottom] = std::exchange(rows_, {});
    const Range words = std::exchange(words_, {});
    const int64_t width = width_;
    uint8_t* const row = row_.data();
    // One long fill is quicker than a short one at each end of every row.
    memset(mask, 0, height_ * width);
    const int left = words.begin * kWordBits, right = std::min(words.end * kWordBits, width_);
    for (int y = top; y <= bottom; ++y) {  // The last turn only clears the row and the flips.
      uint64_t* const flips = &flips_[int64_t(y) * row_words_];
      for (int word = words.begin; word < words.end; ++word) {
        for (uint64_t bits = std::exchange(flips[word], 0); bits; bits &= bits - 1) {
          row[word * kWordBits + std::countr_zero(bits)] ^= 1;
        }
      }
      if (y < bottom) memcpy(mask + y * width + left, row + left, right - left);
    }
  }

 private:
  void flip(int y, int x) {
    flips_[int64_t(y) * row_words_ + x / kWordBits] ^= uint64_t(1) << x % kWordBits;
  }

  int height_, width_, row_words_;
  std::vector<uint64_t> flips_;
  std::vector<uint8_t> row_;
  Range rows_{}, words_{};  // Where the mask has pixels.
};

}  // namespace

void draw(const Problem& problem, Context&) {
  const int64_t pixels = int64_t(problem.height) * problem.width;
  const double cost = problem.count * (kCostPerByte * pixels + kCostPerRow * problem.height) +
                      kCostPerEdge * problem.edge_count;
  const Tasks tasks(problem.count, cost, 16);
  std::vector<std::unique_ptr<Painter>> painters(tasks.workers());
  tasks.run([&](int64_t n, int worker) {
    std::unique_ptr<Painter>& painter = painters[worker];
    if (!painter) painter = std::make_unique<Painter>(problem.height, problem.width);
    if (const Range edges = problem.edges_of(n); !edges.empty()) {
      painter->mark_flips(problem.edges + edges.begin, edges.size());
    }
    painter->paint(problem.masks + n * pixels);
  });
}

}  // namespace pyops::decode_rle
