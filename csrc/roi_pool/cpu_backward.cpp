// RoIPool backward on the CPU. A task owns a block of channels of one image, so there are no
// atomics.
#include "roi_pool/cpu_plan.h"

namespace pyops::roi_pool {
namespace {

// Adds one box's grads[bin][N] to `sums`, which is [pixel][N] over `pixels` of the plane. One more
// pixel at its end takes the gradients that have no source, so that no branch depends on the data.
template <int N, class A>
PYOPS_FLATTEN void add_box(int bins, const int* sources, const A* grads, int channels, Range pixels,
                           A* sums, int64_t ahead, Prefetcher next_grads) {
  const unsigned first = pixels.begin, spare_pixel = pixels.size();
  for (int bin = 0; bin < bins; ++bin, sources += channels, grads += N) {
    if constexpr (N > kNarrowBlock) {
      next_grads.step();
      prefetch(sources, ahead);
      if (channels == N) {
        auto offsets = load_bits<Vec<unsigned, N>>(sources) - first;
        offsets = offsets < spare_pixel ? offsets : spare_pixel;
        // The empty asm forces the offsets through memory. Scalar loads are quicker than extracting
        // each lane.
        alignas(64) unsigned stored_offsets[N];
        store_bits(stored_offsets, offsets);
        asm("" : "+m"(stored_offsets));
        PYOPS_UNROLL
        for (int c = 0; c < N; ++c) sums[int64_t(stored_offsets[c]) * N + c] += grads[c];
        continue;
      }
    }
    for (int c = 0; c < std::min(channels, N); ++c) {
      sums[int64_t(std::min(unsigned(sources[c]) - first, spare_pixel)) * N + c] += grads[c];
    }
  }
}

template <int N, class T>
void scatter(const Problem& problem, Context& context) {
  using A = Acc<T>;
  const View &map = problem.map, &pooled = problem.pooled;
  const Plan<A> plan(problem, nullptr);
  const int64_t blocks = ceil_div(map.size[1], N), size = map.size[2] * map.size[3];
  const Tasks tasks(map.size[0] * blocks, map.size[1] * (0.3 * map.size[0] * size +
                                                         double(pooled.size[0]) * problem.bins()));
  const PerWorker<A> sums(context, tasks, (size + 1) * N),
      grads(context, tasks, int64_t(problem.bins()) * N);
  const int64_t ahead = sources_ahead(problem, N);
  tasks.run([&](int64_t task, int worker) {
    const int64_t n = task / blocks, first = task % blocks * N;
    const int channels = int(std::min<int64_t>(N, map.size[1] - first));
    const auto strip = [&](int64_t begin, int64_t end) {
      return Strip<T>{map.at<T>(n, first) + begin * map.stride[3], map.stride[1], map.stride[3],
                      channels, end - begin};
    };
    const auto group = plan.images.find(int(n));
    if (group == plan.images.end()) return clear(strip(0, size));

    // Only the rows that the boxes cover are summed.
    const int64_t begin = group->second.rows.begin * map.size[3],
                  end = group->second.rows.end * map.size[3];
    A* const sum = sums[worker];
    std::fill_n(sum, (end - begin + 1) * N, A(0));
    for (const int k : group->second.boxes) {
      const int64_t run = has_flat_planes(pooled) ? problem.bins() : pooled.size[3];
      for (int i = 0; i * run < problem.bins(); ++i) {
        pack<N>(strip_of<N, const T>(pooled, k, first, i, 0, run), grads[worker] + i * run * N);
      }
      // Boxes of one image usually follow each other.
      const int64_t next_box = std::min<int64_t>(k + 1, pooled.size[0] - 1);
      add_box<N>(problem.bins(), sources_of(problem, k, first), grads[worker], channels,
                 {int(begin), int(end)}, sum, ahead,
                 prefetch_bins<N, T>(pooled, next_box, first, problem.bins()));
    }
    clear(strip(0, begin));
    unpack<N>(sum, strip(begin, end));
    clear(strip(end, size));
  });
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  dispatch_float(problem.map.dtype, [&]<class T>() {
    dispatch_block<kLanes<Acc<T>>>(problem.map.size[1],
                                   [&]<int N>() { scatter<N, T>(problem, context); });
  });
}

}  // namespace pyops::roi_pool
