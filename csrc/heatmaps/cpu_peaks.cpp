// The highest local maxima on the CPU. Once an image has enough, the lowest of them is a bar that
// most vectors of pixels fail at one comparison.
#include <mutex>
#include <vector>

#include "heatmaps/cpu_planes.h"
#include "heatmaps/peak.h"

namespace pyops::heatmaps {
namespace {

using namespace cpu;

template <class A>
struct Shortlist {
  std::vector<Peak<A>> peaks;
  Peak<A> bar = Peak<A>::none();  // No peak after it is among the best.

  void add(Peak<A> peak, size_t wanted) {
    if (!(peak < bar)) return;
    peaks.push_back(peak);
    if (peaks.size() < 2 * wanted) return;
    std::nth_element(peaks.begin(), peaks.begin() + wanted - 1, peaks.end());
    peaks.resize(wanted);
    bar = peaks.back();
  }
};

// `offset` is the plane's in its image.
template <class A>
void scan(const A* plane, int height, int width, int offset, int wanted, Shortlist<A>& list) {
  constexpr int L = kLanes<A>;
  const int size = height * width;
  for (int i = 0; i < size; i += L) {
    const Vec<A> values = load_up_to(plane + i, size - i, kNaN<A>);
    const bool ties_lose = list.bar.index < offset + i;
    if (!(ties_lose ? any(values > list.bar.score) : any(values >= list.bar.score))) continue;

    // The neighbours above and below, and those to the sides where a row does not end, rule out
    // more.
    auto hopeful = values >= list.bar.score;
    int y = i / width, x = i % width;
    if (i >= width && i + width + L <= size) {
      hopeful &= (values >= load(plane + i - width)) & (values >= load(plane + i + width));
      if (x > 0 && x + L < width) {
        hopeful &= (values >= load(plane + i - 1)) & (values >= load(plane + i + 1));
      }
      if (!any(hopeful)) continue;
    }
    for (int lane = 0; lane < L; ++lane) {
      if (hopeful[lane] && is_peak(values[lane], y, x, height, width, [&](int row, int column) {
            return plane[row * width + column];
          })) {
        list.add({values[lane], offset + i + lane}, wanted);
      }
      if (++x == width) x = 0, ++y;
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
    for_each_plane<T>(maps, {}, context, 100 + size * 0.3, [&](int64_t index, const A* plane, A*) {
      const int64_t n = index / maps.size[1];
      std::unique_lock lock(locks[n]);
      Shortlist<A> own{{}, lists[n].bar};
      lock.unlock();
      scan(plane, maps.size[2], maps.size[3], index % maps.size[1] * size, problem.count, own);
      lock.lock();
      for (const Peak<A>& peak : own.peaks) lists[n].add(peak, problem.count);
    });
    Tasks(maps.size[0], maps.size[0] * 50.0 * problem.count).run([&](int64_t n, int) {
      std::vector<Peak<A>>& found = lists[n].peaks;
      std::sort(found.begin(), found.end());
      found.resize(problem.count, Peak<A>::none());
      for (int rank = 0; rank < problem.count; ++rank) found[rank].write(problem, n, rank);
    });
  });
}

}  // namespace pyops::heatmaps
