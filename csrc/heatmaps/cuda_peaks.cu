// The top-k local maxima on CUDA. The first launch keeps the best two peaks of each small chunk of
// an image. In the second, one block for each image selects the top k from those. A chunk can hold
// a third peak of the top k only if its second was selected, so the block reads those few chunks
// again.
#include "common/cuda/byte_offset.cuh"
#include "heatmaps/cuda_shortlist.cuh"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

// A thread reads a strip of one column, and a warp's strips are a chunk. Doubles take twice the
// registers, so a thread holds fewer.
template <class A>
constexpr int kStripRows = sizeof(A) == sizeof(float) ? 8 : 2;

constexpr int kScanThreads = 256, kScanWarps = kScanThreads / kWarp;
constexpr int kMinSelectThreads = 128, kMaxSelectThreads = 1024;
static_assert(kMaxPeaks <= kMaxSelectThreads);

template <class A>
constexpr int kKeptInFlight = sizeof(A) == sizeof(float) ? 5 : 2;

template <class A>
struct Params {
  Peaks problem;
  Peak<A>* kept;  // [N, 2, chunks]
  int strips, chunks;
  int bands;  // The strips in a column.
  Divisor by_channels, by_width, by_bands, by_pixels;
  int64_t first_image = 0;  // The first image of this launch.
};

// Strips are numbered in the order of their addresses, so that a warp's loads coalesce.
struct Strip {
  int channel, band, x;

  template <class A>
  static __device__ __forceinline__ Strip numbered(const Params<A>& params, int number) {
    if (is_channels_last(params.problem.maps)) {
      const auto [position, channel] = params.by_channels(number);
      const auto [band, x] = params.by_width(position);
      return {channel, band, x};
    }
    const auto [row, x] = params.by_width(number);
    const auto [channel, band] = params.by_bands(row);
    return {channel, band, x};
  }

  template <class A>
  static __device__ __forceinline__ Strip holding(const Params<A>& params, const Peak<A>& peak) {
    const auto [channel, pixel] = params.by_pixels(peak.index);
    const auto [y, x] = params.by_width(pixel);
    return {channel, y / kStripRows<A>, x};
  }

  template <class A>
  __device__ __forceinline__ int number(const Params<A>& params) const {
    const View& maps = params.problem.maps;
    const int channels = int(maps.size[1]), width = int(maps.size[3]);
    return is_channels_last(maps) ? (band * width + x) * channels + channel
                                  : (channel * params.bands + band) * width + x;
  }
};

// The local maxima in one strip.
template <class A>
struct StripPeaks {
  A scores[kStripRows<A>];  // NaN where there is no peak.
  int first, width;

  __device__ __forceinline__ Peak<A> operator[](int row) const {
    return {scores[row], first + row * width};
  }
};

// Finds the pixels of this lane's strip that are at least each of their neighbours. NaN is not a
// peak, and neither is a pixel next to one. Past a border the edge pixel is read again.
template <class T, class A>
__device__ __forceinline__ StripPeaks<A> read_chunk(const Params<A>& params, int64_t n, int chunk) {
  const View& maps = params.problem.maps;
  const int height = int(maps.size[2]), width = int(maps.size[3]);
  const int number = chunk * kWarp + lane_index();
  const Strip strip = Strip::numbered(params, std::min(number, params.strips - 1));
  const int top = strip.band * kStripRows<A>, rows = number < params.strips ? height - top : 0;
  const T* const centre = maps.at<T>(n, strip.channel, 0, strip.x);
  const T* const columns[3] = {strip.x > 0 ? centre - maps.stride[3] : centre, centre,
                               strip.x < width - 1 ? centre + maps.stride[3] : centre};
  T pixels[kStripRows<A> + 2][3];
  unrolled<kStripRows<A> + 2>(kStripRows<A> + 2, [&](int i) {
    const unsigned y = i == 0 ? std::max(top - 1, 0) : std::min(top + i - 1, height - 1);
    const uint64_t bytes = y * (maps.stride[2] * sizeof(T));
    unrolled<3>(3, [&](int j) { pixels[i][j] = *add_bytes(columns[j], bytes); });
  });
  StripPeaks<A> found{{}, (strip.channel * height + top) * width + strip.x, width};
  unrolled<kStripRows<A>>(kStripRows<A>, [&](int i) {
    const A score = A(pixels[i + 1][1]);
    bool is_peak = i < rows;
    unrolled<9>(9, [&](int j) { is_peak &= j == 4 || score >= A(pixels[i + j / 3][j % 3]); });
    found.scores[i] = is_peak ? score : kNaN<A>;
  });
  return found;
}

// Removes the best of the warp's peaks, and returns it to every lane.
template <class A>
__device__ __forceinline__ Peak<A> take_best(StripPeaks<A>& found) {
  // fmax passes over NaN.
  const auto larger = [](A a, A b) { return std::fmax(a, b); };
  A score = found.scores[0];
  unrolled<kStripRows<A> - 1>(kStripRows<A>,
                              [&](int i) { score = larger(score, found.scores[i + 1]); });
  score = warp_reduce(score, larger);
  Peak<A> lane_best = Peak<A>::none();
  PYOPS_UNROLL
  for (int i = kStripRows<A> - 1; i >= 0; --i) {
    if (found.scores[i] == score) lane_best = found[i];
  }
  const int index = warp_reduce(lane_best.index, [](int a, int b) { return std::min(a, b); });
  unrolled<kStripRows<A>>(kStripRows<A>, [&](int i) {
    if (found[i].index == index) found.scores[i] = kNaN<A>;
  });
  // Take the score from the winning lane, because the reduction may have swapped 0 and -0.
  const int lane = __ffs(__ballot_sync(kAllLanes, lane_best.index == index)) - 1;
  return {__shfl_sync(kAllLanes, lane_best.score, lane), index};
}

template <class T>
__global__ void __launch_bounds__(kScanThreads, 4)
    scan_chunks(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const int chunk = blockIdx.x * kScanWarps + warp_index();
  if (chunk >= params.chunks) return;
  const int64_t n = params.first_image + blockIdx.y;
  StripPeaks<A> found = read_chunk<T>(params, n, chunk);
  const Peak<A> first = take_best(found), second = take_best(found);
  if (lane_index() < 2) {
    params.kept[(2 * n + lane_index()) * params.chunks + chunk] = lane_index() ? second : first;
  }
}

// Deals `count` peaks out to the block's threads, a batch at a time, and calls f(batch) in every
// thread. Batches are padded with Peak::none().
template <class A, class F>
__device__ __forceinline__ void for_each_batch(const Peak<A>* kept, int count, F f) {
#pragma unroll 1
  for (int first = 0; first < count; first += kKeptInFlight<A> * blockDim.x) {
    Peak<A> peaks[kKeptInFlight<A>];
    unrolled<kKeptInFlight<A>>(kKeptInFlight<A>, [&](int i) {
      const unsigned index = first + i * blockDim.x + threadIdx.x;
      peaks[i] = Peak<A>::none();
      if (index < unsigned(count)) peaks[i] = *add_bytes(kept, uint64_t(index) * sizeof(Peak<A>));
    });
    f(peaks);
  }
}

// The selected peaks that were second in their chunk. Each implies that its chunk's first was
// selected too, so they are at most half of the selection.
template <class A>
struct ChunksToRescan {
  Peak<A> seconds[kMaxPeaks / 2];
  int count;
};

template <class T>
__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    select_peaks(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const int wanted = params.problem.count, chunks = params.chunks;
  ChunksToRescan<A>& rescan = *shared_memory<ChunksToRescan<A>>();
  const auto chunk_of = [&](const Peak<A>& peak) {
    return Strip::holding(params, peak).number(params) / kWarp;
  };
  const int64_t n = params.first_image + blockIdx.x;
  const Peak<A>* const kept = params.kept + n * 2 * chunks;
  if (threadIdx.x == 0) rescan.count = 0;
  Shortlist<A> list(shared_memory<Peak<A>>(sizeof(ChunksToRescan<A>)), wanted);
  if (chunks > 2 * wanted) {
    Peak<A> first = Peak<A>::none(), second = first;
    for_each_batch(kept, chunks, [&](const auto& peaks) {
      for (const Peak<A>& peak : peaks) {
        second = peak < first ? first : peak < second ? peak : second;
        first = peak < first ? peak : first;
      }
    });
    list.set_threshold(first, second);
  }
  for_each_batch(kept, 2 * chunks, [&](auto& peaks) { list.add(peaks); });
  list.flush();

  if (const Peak<A> peak = list.ranked_peak(); list.passes(peak)) {
    if (kept[chunks + chunk_of(peak)].index == peak.index) {
      rescan.seconds[atomicAdd(&rescan.count, 1)] = peak;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < rescan.count; first += blockDim.x / kWarp) {
    const int index = first + warp_index();
    const Peak<A> second = index < rescan.count ? rescan.seconds[index] : Peak<A>::none();
    Peak<A> peaks[kStripRows<A>];
    unrolled<kStripRows<A>>(kStripRows<A>, [&](int i) { peaks[i] = Peak<A>::none(); });
    if (list.passes(second)) {
      const StripPeaks<A> found = read_chunk<T>(params, n, chunk_of(second));
      unrolled<kStripRows<A>>(kStripRows<A>, [&](int i) {
        if (second < found[i]) peaks[i] = found[i];
      });
    }
    list.add(peaks);
  }
  list.flush();
  if (int(threadIdx.x) < wanted) list.ranked_peak().write(params.problem, n, threadIdx.x);
}

}  // namespace

void peaks(const Peaks& problem, Context& context) {
  const View& maps = problem.maps;
  dispatch_float(maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int bands = int(ceil_div(maps.size[2], kStripRows<A>));
    const int strips = int(maps.size[1] * bands * maps.size[3]), chunks = ceil_div(strips, kWarp);
    // Enough threads to hold twice the wanted peaks, and to load the best peak of every chunk in
    // one batch.
    const int wanted_threads = std::max(2 * problem.count, chunks / kKeptInFlight<A>);
    int threads = kMinSelectThreads;
    while (threads < std::min(wanted_threads, kMaxSelectThreads)) threads *= 2;
    Params<A> params{problem,
                     context.scratch<Peak<A>>(maps.size[0] * 2 * chunks),
                     strips,
                     chunks,
                     bands,
                     Divisor(maps.size[1]),
                     Divisor(maps.size[3]),
                     Divisor(bands),
                     Divisor(count_pixels(maps))};
    const size_t shared_bytes = sizeof(ChunksToRescan<A>) + Shortlist<A>::shared_bytes(threads);
    for (; params.first_image < maps.size[0]; params.first_image += kMaxGridY) {
      const int64_t images = std::min(maps.size[0] - params.first_image, kMaxGridY);
      launch(context, scan_chunks<T>, ceil_div(chunks, kScanWarps), images, kScanThreads, 0,
             params);
      launch(context, select_peaks<T>, images, 1, threads, shared_bytes, params);
    }
  });
}

}  // namespace pyops::heatmaps
