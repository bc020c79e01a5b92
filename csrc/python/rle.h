// COCO's run-length strings.
//
// A mask is read down its columns as runs, of zeros first. From the fourth on, a run is stored as
// its difference from the one two before. A number is stored five bits at a time, lowest first,
// each group as the character 48 + bits, plus 32 if more follow; bit 4 of the last is the sign.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pyops::rle {

// `edges` are as csrc/rle/kernels.h defines them.
inline std::string encode(std::span<const int> edges, int64_t pixels) {
  std::string text(7 * (edges.size() + 1), 0);
  char* out = text.data();
  int64_t position = 0, last = 0, second_last = 0, runs = 0;
  const auto end_run = [&](int64_t end) {
    const int64_t run = end - position;
    int64_t number = runs++ < 3 ? run : run - second_last;
    second_last = last, last = run, position = end;
    for (; number < -16 || number > 15; number >>= 5) *out++ = char(48 + 32 + (number & 31));
    *out++ = char(48 + (number & 31));
  };
  for (size_t i = 0; i < edges.size() && edges[i] < pixels; ++i) {
    if (i + 1 < edges.size() && edges[i] == edges[i + 1]) {
      ++i;
    } else {
      end_run(edges[i]);
    }
  }
  end_run(pixels);
  text.resize(out - text.data());
  return text;
}

// The lengths of the runs, or nothing if `text` is not such a string.
inline std::optional<std::vector<int64_t>> decode(std::string_view text) {
  std::vector<int64_t> runs;
  int64_t number = 0;
  int shift = 0;
  for (const char character : text) {
    const int group = character - 48;
    if (group < 0 || group > 63 || shift > 40) return std::nullopt;
    number += int64_t(group < 32 && group >= 16 ? group - 32 : group & 31) * (int64_t(1) << shift);
    shift += 5;
    if (group >= 32) continue;
    runs.push_back(number + (runs.size() < 3 ? 0 : runs[runs.size() - 2]));
    if (runs.back() < 0 || runs.back() > int64_t(1) << 45) return std::nullopt;
    number = shift = 0;
  }
  return shift ? std::nullopt : std::optional(runs);
}

// A mask as the intervals of its set pixels.
struct Intervals {
  std::vector<std::pair<int64_t, int64_t>> set;
  int64_t area = 0;

  // Nothing unless the runs make up `pixels`.
  static std::optional<Intervals> of(const std::vector<int64_t>& runs, int64_t pixels) {
    Intervals mask;
    int64_t position = 0;
    for (size_t i = 0; i < runs.size(); position += runs[i++]) {
      if (runs[i] < 0 || runs[i] > pixels - position) return std::nullopt;
      if (i % 2 == 1) mask.set.emplace_back(position, position + runs[i]), mask.area += runs[i];
    }
    return position == pixels ? std::optional(mask) : std::nullopt;
  }

  float iou(const Intervals& other) const {
    if (set.empty() || other.set.empty()) return 0;
    const auto from = [](const Intervals& mask, int64_t start) {
      return std::ranges::partition_point(mask.set, [&](auto run) { return run.second <= start; });
    };
    auto a = from(*this, other.set[0].first), b = from(other, set[0].first);
    int64_t both = 0;
    while (a != set.end() && b != other.set.end()) {
      both += std::max<int64_t>(std::min(a->second, b->second) - std::max(a->first, b->first), 0);
      const bool a_ends = a->second < b->second;
      a += a_ends, b += !a_ends;
    }
    return both == 0 ? 0 : float(double(both) / (double(area) + other.area - both));
  }
};

}  // namespace pyops::rle
