// RoIPool's forward pass on CUDA. A block takes one slab of channels and a run of bins. Where it
// can, the run spans many boxes, so that the pixels which they share hit in L1. Four lanes work on
// each bin.
#include <climits>

#include "common/cuda/byte_offset.cuh"
#include "roi_pool/cuda_sources.cuh"
#include "roi_pool/math.h"

namespace pyops::roi_pool {
namespace {

using namespace cuda;

constexpr int kPackThreads = 256;
constexpr int kBinLanes = 4;
constexpr int kLaneChannels = 4;
constexpr int kMinBlockBins = 32, kMaxBlockBoxes = 512, kWantedBlocks = 256;
// With fewer outputs, packing the map saves less time than its launch takes.
constexpr int64_t kMinOutputsToPack = 1 << 20;

struct BlockShape {
  int threads, bins;
};
// A large block has an SM's L1 to itself. Where boxes seldom overlap, small ones share out the work
// more evenly.
constexpr BlockShape kLargeBlock{1024, 2048}, kSmallBlock{256, 64};

// Doubles take twice the registers.
template <class A>
constexpr int kMaxThreads = kLargeBlock.threads * sizeof(float) / sizeof(A);

// How a bin's lanes read the map.
enum class Access {
  kVectors,  // Each lane has its own channels, which are one vector.
  kColumns,  // The lanes have the same channels, and neighbouring columns.
  kAny,      // Each lane has its own channels, at any strides.
};

template <Access kAccess>
constexpr int kSlab = kAccess == Access::kColumns ? kLaneChannels : kBinLanes * kLaneChannels;
constexpr int kPackedSlab = kSlab<Access::kVectors>;

// The most pixels that a lane can load at once without spilling registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
template <Access kAccess>
constexpr int kMaxPixelsInFlight = kAccess == Access::kAny ? 2 : 4;
#else
template <Access kAccess>
constexpr int kMaxPixelsInFlight = 4;
#endif

struct Params {
  Problem problem;
  Latch* latch;
  int64_t slab_stride;
  unsigned pixel_bytes;  // From one pixel to the next, for all but Access::kAny.
  int block_bins, box_bins;
  Divisor by_box_bins, by_columns, by_width;
  bool has_pooled_vectors;
};

template <class A>
struct Maxima {
  Maximum<A, int> channel[kLaneChannels];
};

// Offers every `kStep`-th column of a bin to `maxima`, row by row. `planes` points to each
// channel's plane.
template <class T, Access kAccess, int kStep>
__device__ __forceinline__ void scan_bin(const Params& params,
                                         const T* const (&planes)[kLaneChannels], Range rows,
                                         Range columns, Maxima<Acc<T>>& maxima) {
  constexpr int kPixelsInFlight = kMaxPixelsInFlight<kAccess>;
  if (rows.empty() || columns.empty()) return;
  const View& map = params.problem.map;
  const auto pixel_of = [&](const T* plane, int source) {
    if constexpr (kAccess == Access::kAny) {
      const auto [y, x] = params.by_width(source);
      return plane + (y * map.stride[2] + x * map.stride[3]);
    } else {
      return add_bytes(plane, uint64_t(unsigned(source)) * params.pixel_bytes);
    }
  };
  const int width = int(map.size[3]), span = (columns.size() - 1) / kStep * kStep;
  const int last = (rows.end - 1) * width + columns.begin + span, to_next_row = width - span;
  int next = rows.begin * width + columns.begin, row_last = next + span;
  while (next <= last) {
    Vector<T, kLaneChannels> pixels[kPixelsInFlight];
    int sources[kPixelsInFlight];
    unrolled<kPixelsInFlight>(kPixelsInFlight, [&](int p) {
      // Past the end the last pixel is read again, which changes nothing and needs no branch.
      sources[p] = p == 0 ? next : std::min(next, last);
      if constexpr (kAccess == Access::kVectors) {
        pixels[p] = load_vector<kLaneChannels>(pixel_of(planes[0], sources[p]));
      } else {
        unrolled<kLaneChannels>(
            kLaneChannels, [&](int c) { pixels[p].item[c] = *pixel_of(planes[c], sources[p]); });
      }
      const bool ends_row = next == row_last;
      next += ends_row ? to_next_row : kStep;
      if (ends_row) row_last += width;
    });
    unrolled<kPixelsInFlight>(kPixelsInFlight, [&](int p) {
      unrolled<kLaneChannels>(kLaneChannels, [&](int c) {
        maxima.channel[c].offer(Acc<T>(pixels[p].item[c]), sources[p]);
      });
    });
  }
}

// One step of a transposing reduction between two lanes `distance` apart. The lower lane gets the
// better of their two `low` values, and the upper lane the better of their two `high` values.
template <class A>
__device__ __forceinline__ Maximum<A, int> exchange(Maximum<A, int> low, Maximum<A, int> high,
                                                    int distance) {
  const bool is_upper = threadIdx.x & distance;
  const Maximum<A, int> kept = is_upper ? high : low, sent = is_upper ? low : high;
  const Maximum<A, int> other{__shfl_xor_sync(kAllLanes, sent.value, distance),
                              __shfl_xor_sync(kAllLanes, sent.source, distance)};
  const bool wins =
      (other.value > kept.value) | ((other.value == kept.value) & (other.source < kept.source));
  return wins ? other : kept;
}

// Writes one bin of up to N channels, from channel `first` on.
template <class T, int N>
__device__ __forceinline__ void write_bin(const Params& params, int64_t box, int bin, int64_t first,
                                          const Maximum<Acc<T>, int>* maxima) {
  const Problem& problem = params.problem;
  const int64_t channels = problem.pooled.size[1];
  if (first >= channels) return;
  const int count = int(std::min<int64_t>(channels - first, N));
  Vector<T, N> values;
  Vector<int, N> sources;
  unrolled<N>(N, [&](int c) {
    values.item[c] = T(maxima[c].value);
    sources.item[c] = maxima[c].source;
  });
  const auto write = [&](auto* target, int64_t stride, const auto& vector, bool is_vector) {
    if constexpr (N > 1) {
      if (is_vector) return store_vector(target, vector);
    }
    unrolled<N>(count, [&](int c) { target[c * stride] = vector.item[c]; });
  };
  const auto [i, j] = params.by_columns(bin);
  write(problem.pooled.at<T>(box, first, i, j), problem.pooled.stride[1], values,
        params.has_pooled_vectors);
  if (!problem.sources) return;
  write(problem.sources + source_offset(problem, box, bin) + first, 1, sources, channels % N == 0);
}

template <class T, Access kAccess>
__global__ void __launch_bounds__(kMaxThreads<Acc<T>>, 1)
    pool_bins(const __grid_constant__ Params params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const View& map = problem.map;

  // The block's bins are numbered from the first bin of its first box.
  const int64_t start = int64_t(blockIdx.x) * params.block_bins,
                first_box = start / params.box_bins;
  const int begin = int(start - first_box * params.box_bins);
  const int end = begin + int(std::min<int64_t>(params.block_bins,
                                                problem.boxes.size[0] * params.box_bins - start));
  Region<A>* const regions = shared_memory<Region<A>>();
  for (int k = threadIdx.x; k <= params.by_box_bins(end - 1).quotient; k += blockDim.x) {
    regions[k] = locate<A>(problem, int(first_box + k), [&](const WrongValue& wrong) {
      // Several blocks locate the same box, and only its first one reports.
      if (blockIdx.y == 0 && (k > 0 || begin == 0)) report(params.latch, wrong);
    });
  }
  __syncthreads();

  const int part = threadIdx.x % kBinLanes;
  for (int64_t slab = blockIdx.y; slab * kSlab<kAccess> < map.size[1]; slab += gridDim.y) {
    const int64_t first_channel = slab * kSlab<kAccess>;
    const int last_channel =
        int(std::min<int64_t>(map.size[1] - first_channel, +kSlab<kAccess>)) - 1;
    for (int base = begin + warp_index() * (kWarp / kBinLanes); base < end;
         base += blockDim.x / kBinLanes) {
      // Lanes past the last bin or channel repeat it, and write nothing.
      const int number = base + lane_index() / kBinLanes;
      const auto [k, bin] = params.by_box_bins(std::min(number, end - 1));
      const auto [i, j] = params.by_columns(bin);
      const Region<A> region = regions[k];
      const Range rows = region.y[i], columns = region.x[j];
      const T* const pixels = map.at<T>(std::max(region.image, 0)) + slab * params.slab_stride;
      const int channel_group =
          kAccess == Access::kColumns ? 0 : std::min(part, last_channel / kLaneChannels);
      const T* planes[kLaneChannels];
      Maxima<A> maxima;
      unrolled<kLaneChannels>(kLaneChannels, [&](int c) {
        planes[c] =
            pixels + std::min(channel_group * kLaneChannels + c, last_channel) * map.stride[1];
        maxima.channel[c] = {region.initial(rows, columns), -1};
      });
      if constexpr (kAccess == Access::kColumns) {
        scan_bin<T, kAccess, kBinLanes>(params, planes, rows, {columns.begin + part, columns.end},
                                        maxima);
        // Each lane has scanned some columns of all four channels. This leaves it with one channel
        // of the whole bin.
        const auto* const found = maxima.channel;
        const auto best =
            exchange(exchange(found[0], found[1], 1), exchange(found[2], found[3], 1), 2);
        if (number < end) write_bin<T, 1>(params, first_box + k, bin, first_channel + part, &best);
      } else {
        scan_bin<T, kAccess, 1>(params, planes, rows, columns, maxima);
        if (number < end) {
          write_bin<T, kLaneChannels>(params, first_box + k, bin,
                                      first_channel + part * kLaneChannels, maxima.channel);
        }
      }
    }
  }
}

struct PackParams {
  View map;
  void* packed;  // [N, slabs, H, W, kPackedSlab]
  int slabs;
  Divisor by_slabs, by_width;
};

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_slabs(const __grid_constant__ PackParams params) {
  const View& map = params.map;
  const int pixels = int(map.size[2] * map.size[3]);
  const int pixel = blockIdx.x * (kPackThreads / kBinLanes) + threadIdx.x / kBinLanes;
  const int lane_channel = threadIdx.x % kBinLanes * kLaneChannels;
  if (pixel >= pixels) return;
  const auto [y, x] = params.by_width(pixel);
  for (int64_t index = blockIdx.y; index < map.size[0] * params.slabs; index += gridDim.y) {
    const auto [n, slab] = params.by_slabs(int(index));
    const int64_t first = int64_t(slab) * kPackedSlab + lane_channel;
    const T* const source = map.at<T>(n, first, y, x);
    Vector<T, kLaneChannels> values{};
    unrolled<kLaneChannels>(int(std::min<int64_t>(map.size[1] - first, +kLaneChannels)),
                            [&](int c) { values.item[c] = source[c * map.stride[1]]; });
    store_vector(
        static_cast<T*>(params.packed) + (index * pixels + pixel) * kPackedSlab + lane_channel,
        values);
  }
}

// Whether the output is at least as large as the map, whose pixels are then read many times.
bool is_crowded(const Problem& problem) {
  const View& map = problem.map;
  return map.size[0] * map.size[2] * map.size[3] <= problem.boxes.size[0] * problem.bins();
}

bool is_worth_packing(const Problem& problem) {
  const View& map = problem.map;
  return is_crowded(problem) && map.size[1] >= kPackedSlab &&
         problem.boxes.size[0] * problem.bins() * map.size[1] >= kMinOutputsToPack &&
         map.size[0] * map.size[1] <= INT_MAX;
}

// Copies the map so that each slab is dense and channels-last, and points `params` to the copy.
template <class T>
void pack(Params& params, Context& context) {
  View& map = params.problem.map;
  const int64_t slabs = ceil_div(map.size[1], kPackedSlab), pixels = map.size[2] * map.size[3];
  params.slab_stride = pixels * kPackedSlab;
  T* const packed = context.scratch<T>(map.size[0] * slabs * params.slab_stride);
  launch(context, pack_slabs<T>, ceil_div(pixels * kBinLanes, kPackThreads), map.size[0] * slabs,
         kPackThreads, 0,
         PackParams{map, packed, int(slabs), Divisor(slabs), Divisor(map.size[3])});
  map.data = packed;
  map.stride[0] = slabs * params.slab_stride;
  map.stride[1] = 1;
  map.stride[2] = map.size[3] * kPackedSlab;
  map.stride[3] = kPackedSlab;
}

template <class T, Access kAccess>
void launch_pooling(Params params, Context& context) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  params.pixel_bytes = unsigned(problem.map.stride[3] * sizeof(T));
  const int64_t bins = problem.boxes.size[0] * params.box_bins;
  const int64_t slabs = ceil_div(std::max<int64_t>(problem.map.size[1], 1), kSlab<kAccess>);
  const int64_t even_share = ceil_div(bins, ceil_div<int64_t>(kWantedBlocks, slabs));
  const BlockShape limit = is_crowded(problem) ? kLargeBlock : kSmallBlock;
  const int64_t max_bins = std::min<int64_t>(limit.bins, int64_t(kMaxBlockBoxes) * params.box_bins);
  params.block_bins = int(std::min(ceil_div(even_share, kMinBlockBins) * kMinBlockBins, max_bins));
  const int boxes = params.block_bins / params.box_bins + 2;  // The run may cut two boxes.
  const int threads = std::min({limit.threads, kMaxThreads<A>, params.block_bins * kBinLanes});
  launch(context, pool_bins<T, kAccess>, ceil_div(bins, params.block_bins), slabs, threads,
         boxes * sizeof(Region<A>), params);
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  if (problem.boxes.size[0] == 0) return;
  dispatch_float(problem.map.dtype, [&]<class T>() {
    const View& map = problem.map;
    // With no channels there is nothing to pool, but each box's batch index is still checked.
    const int box_bins = map.size[1] > 0 ? problem.bins() : 1;
    Params params{problem,
                  context.latch,
                  kPackedSlab * map.stride[1],
                  0,
                  0,
                  box_bins,
                  Divisor(box_bins),
                  Divisor(problem.pooled.size[3]),
                  Divisor(map.size[3]),
                  has_channel_vectors<T, kLaneChannels>(problem.pooled)};
    const bool is_flat = has_flat_planes(map) && map.stride[3] <= int64_t(UINT_MAX / sizeof(T));
    if (is_flat && has_channel_vectors<T, kLaneChannels>(map)) {
      launch_pooling<T, Access::kVectors>(params, context);
    } else if (is_worth_packing(problem)) {
      pack<T>(params, context);
      launch_pooling<T, Access::kVectors>(params, context);
    } else if (is_flat && (map.stride[1] != 1 || map.size[1] <= kLaneChannels)) {
      params.slab_stride = kSlab<Access::kColumns> * map.stride[1];
      launch_pooling<T, Access::kColumns>(params, context);
    } else {
      launch_pooling<T, Access::kAny>(params, context);
    }
  });
}

}  // namespace pyops::roi_pool
