// The top-k local maxima on the CPU. Once an image has k candidates, the lowest is a threshold that
// rejects most vectors of pixels in one comparison.
#include <bit>
#include <mutex>
#include <span>
#include <vector>

#include "heatmaps/cpu_planes.h"
#include "heatmaps/peak.h"

namespace pyops::heatmaps {
namespace {

using namespace cpu;

// Collects up to twice the wanted peaks, and then drops the worse half.
template <class A>
struct Shortlist {
  static constexpr int L = kLanes<A>, kMaxRankedByCounting = 14 * L;
  std::vector<Peak<A>> peaks;
  Peak<A> threshold = Peak<A>::none();  // A peak must rank before this one to be kept.

  void add(Peak<A> peak, size_t wanted) {
    if (!(peak < threshold)) return;
    if (peaks.empty()) peaks.reserve(std::min<size_t>(2 * wanted, 256));
    peaks.push_back(peak);
    if (peaks.size() < 2 * wanted) return;
    if (peaks.size() <= kMaxRankedByCounting) {
      rank();
    } else {
      std::nth_element(peaks.begin(), peaks.begin() + wanted - 1, peaks.end());
    }
    peaks.resize(wanted);
    threshold = peaks.back();
  }

  // Sorts the peaks. In a short list, each peak's rank is found by counting those before it, which
  // vectorizes and has no branch to mispredict.
  void rank() {
    const int count = int(peaks.size());
    if (count > kMaxRankedByCounting) return std::sort(peaks.begin(), peaks.end());

    Vec<A> scores[kMaxRankedByCounting / L];
    Integers<A> indices[kMaxRankedByCounting / L];
    Peak<A> copy[kMaxRankedByCounting];
    std::ranges::copy(peaks, copy);
    for (int i = 0; i < ceil_div(count, L) * L; ++i) {
      const Peak<A>& peak = copy[std::min(i, count - 1)];
      scores[i / L][i % L] = peak.score, indices[i / L][i % L] = peak.index;
    }
    for (int v = 0; v * L < count; ++v) {
      Integers<A> ranks{};
      for (const Peak<A>& other : std::span(copy, count)) {
        const auto ranks_before =
            other.index < indices[v] ? other.score >= scores[v] : other.score > scores[v];
        ranks -= ranks_before;  // A true comparison is -1 in its lane.
      }
      for (int i = v * L; i < std::min((v + 1) * L, count); ++i) peaks[ranks[i % L]] = copy[i];
    }
  }
};

// Calls f(peak) for the plane's local maxima that may rank before `threshold`, which f can raise.
// `offset` is the flat index of the plane's first pixel in its image.
template <class A, class F>
PYOPS_FLATTEN void scan(const A* plane, int height, int width, const Coordinates<A>& start,
                        int offset, const Peak<A>& threshold, F f) {
  constexpr int L = kLanes<A>;
  const int size = height * width;
  // The lanes that fall outside the plane are never used.
  const auto load_shifted = [&](int i) {
    if (i >= 0 && i + L <= size) return load(plane + i);
    A values[2 * L] = {};
    const int first = std::max(i, 0);
    if (i > -L && i < size) store(values + (first - i), load_up_to(plane + first, size - first));
    return load(values);
  };
  for (int i = 0; i < size; i += L) {
    const Vec<A> values = load_up_to(plane + i, size - i, kNaN<A>);
    unsigned candidates = lane_bits(threshold.index < offset + i ? values > threshold.score
                                                                 : values >= threshold.score);
    if (!candidates) continue;

    // Keep the lanes that are at least each of their eight neighbours. NaN is not a peak, and
    // neither is a pixel next to one.
    Coordinates<A> coordinates = start;
    coordinates.advance(i % width, i / width);
    const unsigned at_row_edge[] = {lane_bits(coordinates.y == 0), 0,
                                    lane_bits(coordinates.y == A(height - 1))};
    const unsigned at_column_edge[] = {lane_bits(coordinates.x == 0), 0,
                                       lane_bits(coordinates.x == A(width - 1))};
    PYOPS_UNROLL
    for (int j = 0; j < 9; ++j) {
      const int neighbour = i + (j / 3 - 1) * width + (j % 3 - 1);
      if (j != 4)
        candidates &= lane_bits(values >= load_shifted(neighbour)) | at_row_edge[j / 3] |
                      at_column_edge[j % 3];
    }
    for (; candidates; candidates &= candidates - 1) {
      const int pixel = i + std::countr_zero(candidates);
      f(Peak<A>{values[pixel - i], offset + pixel});
    }
  }
}

}  // namespace

void peaks(const Peaks& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    const View& maps = problem.maps;
    std::vector<Shortlist<A>> lists(maps.size[0]);
    std::vector<std::mutex> locks(maps.size[0]);
    const int size = count_pixels(maps);
    const Coordinates<A> start(maps.size[3]);
    for_each_plane<T>(maps, {}, context, 100 + size * 0.3, [&](int64_t index, const A* plane, A*) {
      const int64_t n = index / maps.size[1];
      std::unique_lock lock(locks[n]);
      Shortlist<A> plane_list{{}, lists[n].threshold};
      lock.unlock();
      scan(plane, maps.size[2], maps.size[3], start, index % maps.size[1] * size,
           plane_list.threshold, [&](const Peak<A>& peak) { plane_list.add(peak, problem.count); });
      lock.lock();
      for (const Peak<A>& peak : plane_list.peaks) lists[n].add(peak, problem.count);
    });
    Tasks(maps.size[0], maps.size[0] * 50.0 * problem.count).run([&](int64_t n, int) {
      lists[n].rank();
      std::vector<Peak<A>>& found = lists[n].peaks;
      found.resize(problem.count, Peak<A>::none());
      for (int rank = 0; rank < problem.count; ++rank) found[rank].write(problem, n, rank);
    });
  });
}

}  // namespace pyops::heatmaps
