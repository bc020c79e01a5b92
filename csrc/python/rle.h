// COCO's run-length strings.
//
// A mask is read down its columns as runs, of zeros first. From the fourth on, a run is stored as
// its difference from the one two before. A number is stored five bits at a time, lowest first,
// each group as the character 48 + bits, plus 32 if more follow; bit 4 of the last is the sign.
#pragma once

#include <algorithm>
#include <cstdint>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mask_iou/kernels.h"

namespace pyops::rle {

// Calls f(length) for each run of a mask, from its edges as csrc/rle/kernels.h defines them.
template <class F>
void for_each_run(std::span<const int> edges, int64_t pixels, F f) {
  int64_t start = 0;
  for (size_t i = 0; i < edges.size() && edges[i] < pixels; ++i) {
    if (i + 1 < edges.size() && edges[i] == edges[i + 1]) {
      ++i;  // The run goes on into the next column.
    } else {
      f(edges[i] - start);
      start = edges[i];
    }
  }
  f(pixels - start);
}

// The result is in `text`.
inline std::string_view encode(std::span<const int> edges, int64_t pixels, std::string& text) {
  text.resize(std::max(text.size(), 7 * (edges.size() + 1)));
  char* out = text.data();
  int64_t last = 0, second_last = 0, runs = 0;
  for_each_run(edges, pixels, [&](int64_t run) {
    int64_t number = runs++ < 3 ? run : run - second_last;
    second_last = last, last = run;
    for (; number < -16 || number > 15; number >>= 5) *out++ = char(48 + 32 + (number & 31));
    *out++ = char(48 + (number & 31));
  });
  return {text.data(), out};
}

// Calls add(length) for each run. False if that ever is, or if `text` is not such a string.
template <class Add>
bool decode(std::string_view text, Add add) {
  int64_t number = 0, last = 0, second_last = 0, runs = 0;
  int shift = 0;
  for (const char character : text) {
    const unsigned group = character - 48;
    if (group > 63 || shift > 40) return false;
    number += int64_t(group & 31) << shift;
    shift += 5;
    if (group >= 32) continue;
    const int64_t run = number - (int64_t(group / 16) << shift) + (runs++ < 3 ? 0 : second_last);
    if (!add(run)) return false;
    second_last = last, last = run, number = shift = 0;
  }
  return shift == 0;
}

// A mask as the intervals of its set pixels, in column-major order.
class Intervals {
 public:
  using Interval = std::pair<int64_t, int64_t>;

  Intervals(int64_t height, int64_t width, size_t max_runs)
      : height_(height), pixels_(height * width) {
    set_.reserve(max_runs / 2);
  }

  // Takes the runs in turn. False for one that does not fit.
  bool add(int64_t run) {
    if (run < 0 || run > pixels_ - position_) return false;
    if (is_set_ && run > 0) {
      set_.emplace_back(position_, position_ + run), area_ += run;
      if (position_ - column_ >= height_) {
        column_ +=
            position_ - column_ < 2 * height_ ? height_ : (position_ - column_) / height_ * height_;
      }
      const int64_t y = position_ - column_;
      top_ = y + run > height_ ? 0 : std::min(top_, y), bottom_ = std::max(bottom_, y + run);
    }
    position_ += run, is_set_ = !is_set_;
    return true;
  }

  bool is_whole() const { return position_ == pixels_; }
  std::span<const Interval> set_runs() const { return set_; }

  float iou(const Intervals& other) const {
    if (std::max(top_, other.top_) >= std::min(bottom_, other.bottom_)) return 0;
    const int64_t begin = std::max(set_.front().first, other.set_.front().first);
    const int64_t end = std::min(set_.back().second, other.set_.back().second);
    if (begin >= end) return 0;
    // Each step waits for the last, so two halves are merged at once.
    const int64_t middle = begin + (end - begin) / 2;
    Merge left(*this, other, begin, middle), right(*this, other, middle, end);
    while (left.has_more() && right.has_more()) left.step(), right.step();
    while (left.has_more()) left.step();
    while (right.has_more()) right.step();
    return mask_iou::ratio(left.both + right.both, area_, other.area_);
  }

 private:
  // Counts the pixels from `begin` to `end` that two masks share.
  struct Merge {
    const Interval *a, *a_end, *b, *b_end;
    int64_t begin, end, both = 0;

    Merge(const Intervals& one, const Intervals& other, int64_t from, int64_t to)
        : a(one.after(from)),
          a_end(one.set_.data() + one.set_.size()),
          b(other.after(from)),
          b_end(other.set_.data() + other.set_.size()),
          begin(from),
          end(to) {}

    bool has_more() const { return a != a_end && b != b_end && std::max(a->first, b->first) < end; }
    void step() {
      both += std::max<int64_t>(
          std::min({a->second, b->second, end}) - std::max({a->first, b->first, begin}), 0);
      const bool a_ends = a->second < b->second;
      a += a_ends, b += !a_ends;
    }
  };

  // The first interval that ends after `position`.
  const Interval* after(int64_t position) const {
    return std::partition_point(set_.data(), set_.data() + set_.size(),
                                [&](const Interval& run) { return run.second <= position; });
  }

  int64_t height_, pixels_;
  std::vector<Interval> set_;
  int64_t area_ = 0, position_ = 0;
  int64_t column_ = 0;                  // Where the column of the last interval starts.
  int64_t top_ = height_, bottom_ = 0;  // No set pixel is outside these rows.
  bool is_set_ = false;
};

}  // namespace pyops::rle
