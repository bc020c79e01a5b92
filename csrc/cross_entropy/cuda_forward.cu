// The loss on CUDA: one sweep over the logits, resized or not, with a running softmax in registers.
// Each block leaves its sums, and a second launch adds them in a fixed order.
#include "cross_entropy/cuda_pixels.cuh"

namespace pyops::cross_entropy {
namespace {

using namespace cuda;

// Fixed, so that the order of the sums is the same on every GPU.
constexpr int kMaxBlocks = 8192;
constexpr int kFinishThreads = 512;

template <class A>
struct Params {
  DeviceProblem<A> problem;
  Partial* partials;
  int blocks;
  Latch* latch;
};

// Adds up the pixels of one thread.
struct Tally {
  Partial sums{};
  int64_t wrong = -1;  // The first pixel with a wrong label.

  // Also writes what is kept of the pixels. Those past the run's end must be labelled kIgnored.
  template <class A, int N, class Run>
  __device__ __forceinline__ void add(const DeviceProblem<A>& problem, const Run& pixels,
                                      const int (&labels)[N], const Softmax<A> (&softmax)[N]) {
    A pixel_weights[N], losses[N], maxima[N], exp_sums[N], loss = 0, share = 0;
    read_pixel_weights(problem.pixel_weight, pixels.in(problem.pixel_weight), pixel_weights);
    int first_wrong = N;
    unrolled<N>(N, [&](int i) {
      const Target<A> target = target_of(labels[i], pixel_weights[i], problem.options);
      losses[i] = softmax[i].loss(target, problem.options);
      maxima[i] = softmax[i].largest, exp_sums[i] = softmax[i].sum;
      loss += losses[i], share += target.share();
      if (labels[i] == kWrong) first_wrong = std::min(first_wrong, i);
    });
    sums.loss += loss, sums.share += share;

    const Elements flat = pixels.flat(problem.logits);
    if (first_wrong < N && wrong < 0) wrong = flat[first_wrong];
    if (problem.maxima) flat.write(problem.maxima, maxima), flat.write(problem.sums, exp_sums);
    if (problem.reduction == Reduction::kNone) flat.write(static_cast<A*>(problem.loss), losses);
  }
};

// Both sums over the block in a fixed order, for thread 0. The lower half of each warp adds the
// losses while its upper half adds the shares. Shared memory must not be in use.
template <int Threads>
__device__ __forceinline__ Partial sum_over_block(Partial sums) {
  constexpr int kHalf = kWarp / 2;
  const bool upper = lane_index() >= kHalf;
  double sum = (upper ? sums.share : sums.loss) +
               __shfl_xor_sync(kAllLanes, upper ? sums.loss : sums.share, kHalf);
#pragma unroll
  for (int distance = kHalf / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  double* const halves = shared_memory<double>();
  if (threadIdx.x % kHalf == 0) halves[threadIdx.x / kHalf] = sum;
  __syncthreads();
  Partial total{};
  if (threadIdx.x != 0) return total;
#pragma unroll
  for (int i = 0; i < Threads / kHalf; i += 2)
    total.loss += halves[i], total.share += halves[i + 1];
  return total;
}

// A thread takes all the classes of its pixels.
template <class Pixels, class A = typename Pixels::A>
__global__ void __launch_bounds__(kSweepThreads, Pixels::kBlocksPerSm)
    sweep_pixels(const __grid_constant__ Params<A> params) {
  const DeviceProblem<A>& problem = params.problem;
  Tally tally;
  Pixels::for_each(problem.logits, [&](const Pixels& pixels) {
    int64_t given[kPixels] = {};
    pixels.in(problem.target.values).read_integers(problem.target.values, given);
    int labels[kPixels];
    Softmax<A> softmax[kPixels];
    for_pixels([&](int i) {
      labels[i] = i < pixels.count ? problem.target.classify(given[i]) : kIgnored;
      softmax[i].start();
    });
    pixels.read_logits(problem.logits.values, [&](int i, int first, auto count, auto logit) {
      softmax[i].add(first, count, logit, A(labels[i]), problem.options);
    });
    tally.add(problem, pixels, labels, softmax);
  });
  report_first(params.latch, problem.target, tally.wrong);
  if (Pixels::kSharedBytes > 0) __syncthreads();
  const Partial sums = sum_over_block<kSweepThreads>(tally.sums);
  if (threadIdx.x == 0) params.partials[blockIdx.x] = sums;
}

// Where pixels are too few to fill the GPU, or a table's rows are long, a block takes each pixel.
// The choice and the block's size follow from the shape alone, so every layout rounds alike.
constexpr int kFewPixels = 8192, kLongRow = 256;
constexpr int kMaxRowThreads = 256;
constexpr int kRowLoads = 2 * kGroup;  // That a thread has in flight.

bool takes_block_per_pixel(const Logits& logits) {
  const int classes = logits.classes();
  if (logits.resized || classes < kWarp) return false;
  return logits.pixels() <= std::max(kFewPixels, classes) ||
         (logits.is_table && classes >= kLongRow);
}

// Every thread gets at least one class.
int row_threads(int classes) {
  return std::min(ceil_div(classes, kRowLoads * kWarp) * kWarp, kMaxRowThreads);
}

// The Weighting of one thread's classes, which are a block's size apart.
template <class A>
struct StridedWeighting {
  const Weighting<A>& all;
  A spread;

  __device__ __forceinline__ A of(int k) const { return all.of(k * blockDim.x + threadIdx.x); }
};

// The softmax of the thread's classes, without the target's logit.
template <class T, class A>
__device__ __forceinline__ Softmax<A> sweep_own_classes(const View& map, const T* row,
                                                        const Weighting<A>& options) {
  const int own = ceil_div(unsigned(map.size[1]) - threadIdx.x, blockDim.x);
  const int64_t step = blockDim.x * map.stride[1];
  const T* const source = row + threadIdx.x * map.stride[1];
  Softmax<A> softmax;
  softmax.start();
  const auto add = [&](int first, int count) {
    T values[kRowLoads] = {};
    Elements{first * step, step, count}.read<T>(source, values);
    unrolled<kRowLoads / kGroup>(ceil_div(count, kGroup), [&](int group) {
      const int skipped = group * kGroup;
      softmax.add(
          first + skipped, count - skipped, [&](int j) { return A(values[skipped + j]); }, kNaN<A>,
          StridedWeighting<A>{options, options.spread});
    });
  };
  int first = 0;
  for (; first + kRowLoads <= own; first += kRowLoads) add(first, kRowLoads);
  if (first < own) add(first, own - first);
  return softmax;
}

// Joins the threads' softmaxes into thread 0's.
template <class A>
__device__ __forceinline__ void join_over_block(Softmax<A>& softmax, bool smoothed) {
  A* const maxima = shared_memory<A>(kBlockSumBytes);
  A largest = warp_max(softmax.largest);
  if (lane_index() == 0) maxima[warp_index()] = largest;
  __syncthreads();
  for (int warp = 0; warp < int(blockDim.x) / kWarp; ++warp) {
    largest = running_max(largest, maxima[warp]);
  }
  softmax.sum = A(block_sum(softmax.sum * softmax_exp(softmax.largest - largest)));
  if (smoothed) {
    const A shortfall = softmax.shortfall + softmax.weights * (largest - softmax.largest);
    softmax.shortfall = A(block_sum(shortfall));
    softmax.weights = A(block_sum(softmax.weights));
  }
  softmax.largest = largest;
}

template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(A) == 8 ? 2 : 3)
    sweep_rows(const __grid_constant__ Params<A> params) {
  const DeviceProblem<A>& problem = params.problem;
  const Logits& logits = problem.logits;
  Tally tally;
  for (int64_t index = blockIdx.x; index < logits.pixels(); index += gridDim.x) {
    const int64_t n = index / logits.width;
    const PixelRun<0, 1> pixel{n, 0, index - n * logits.width};
    const T* const row = logits.values.at<T>(n, 0, 0, pixel.x);
    int64_t given[1] = {};
    if (threadIdx.x == 0)
      pixel.in(problem.target.values).read_integers(problem.target.values, given);
    Softmax<A> softmax = sweep_own_classes(logits.values, row, problem.options);
    join_over_block(softmax, problem.options.spread != 0);
    if (threadIdx.x != 0) continue;

    const int label = problem.target.classify(given[0]);
    if (label >= 0) softmax.picked = A(row[label * logits.values.stride[1]]);
    tally.add<A, 1>(problem, pixel, {label}, {softmax});
  }
  report_first(params.latch, problem.target, tally.wrong);
  if (threadIdx.x == 0) params.partials[blockIdx.x] = tally.sums;
}

template <class A>
__global__ void __launch_bounds__(kFinishThreads)
    add_blocks(const __grid_constant__ Params<A> params) {
  constexpr int kPerThread = kMaxBlocks / kFinishThreads;
  Partial partials[kPerThread] = {}, sums{};
  unrolled<kPerThread>(ceil_div(params.blocks - int(threadIdx.x), kFinishThreads), [&](int k) {
    partials[k] = params.partials[k * kFinishThreads + threadIdx.x];
  });
  for (const Partial& partial : partials) sums.loss += partial.loss, sums.share += partial.share;
  sums = sum_over_block<kFinishThreads>(sums);

  const int classes = params.problem.logits.classes();
  double weights = classes;
  if (params.problem.options.weights) {
    weights = 0;
    for (int c = threadIdx.x; c < classes; c += kFinishThreads)
      weights += params.problem.options.weights[c];
    weights = block_sum(weights);
  }
  if (threadIdx.x == 0) finish<A>(params.problem, sums, weights);
}

template <class A>
void run(const Problem& problem, Context& context, void (*sweep)(Params<A>), int64_t tasks,
         int threads, int shared_bytes) {
  const int blocks = int(std::min<int64_t>(tasks, kMaxBlocks));
  const Params<A> params{DeviceProblem<A>(problem), context.scratch<Partial>(blocks), blocks,
                         context.latch};
  launch(context, sweep, blocks, 1, threads, shared_bytes, params);
  launch(context, add_blocks<A>, 1, 1, kFinishThreads, kBlockSumBytes, params);
}

}  // namespace

// The host could not see that the upstream gradient is 1 without waiting for the device.
const bool kForwardWritesGradient = false;

void forward(const Problem& problem, Context& context) {
  const Logits& logits = problem.logits;
  if (takes_block_per_pixel(logits)) {
    return dispatch_float(logits.values.dtype, [&]<class T>() {
      run<Acc<T>>(problem, context, sweep_rows<T>, logits.pixels(), row_threads(logits.classes()),
                  kBlockSumBytes + kMaxRowThreads / kWarp * sizeof(Acc<T>));
    });
  }
  dispatch_pixels(logits, [&]<class Pixels>() {
    run<typename Pixels::A>(problem, context, sweep_pixels<Pixels>, Pixels::tasks(logits),
                            kSweepThreads, std::max(Pixels::kSharedBytes, kBlockSumBytes));
  });
}

}  // namespace pyops::cross_entropy
