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

// The loss of one thread's pixels.
struct ThreadSums {
  Partial sums{};
  int64_t wrong_pixel = -1;  // The first pixel with a wrong label.

  // Adds N pixels, and writes their statistics and unreduced losses if those are wanted. Pixels
  // past the end of the run must be labelled kIgnored.
  template <class A, int N, class Run>
  __device__ __forceinline__ void add(const DeviceProblem<A>& problem, const Run& pixels,
                                      const int (&labels)[N], const Softmax<A> (&softmax)[N]) {
    A pixel_weights[N], losses[N], maxima[N], exp_sums[N], loss = 0, denominator = 0;
    read_pixel_weights(problem.pixel_weight, pixels.in(problem.pixel_weight), pixel_weights);
    const Elements flat = pixels.flat(problem.logits);
    A loss_weights[N];
    unrolled<N>(N, [&](int i) { loss_weights[i] = pixel_weights[i]; });
    if (problem.weighting.gamma != 0) {
      A gradient_weights[N];
      unrolled<N>(N, [&](int i) {
        const auto focal = softmax[i].focal_weights(pixel_weights[i], problem.weighting.gamma);
        loss_weights[i] = focal.of_loss, gradient_weights[i] = focal.of_gradient;
      });
      if (problem.maxima) flat.write(problem.sums + problem.logits.pixels(), gradient_weights);
    }
    int first_wrong = N;
    unrolled<N>(N, [&](int i) {
      const Target<A> target = target_of(labels[i], pixel_weights[i], problem.weighting);
      losses[i] =
          softmax[i].loss({target.label, target.class_weight, loss_weights[i]}, problem.weighting);
      maxima[i] = softmax[i].largest, exp_sums[i] = softmax[i].sum;
      loss += losses[i], denominator += target.mean_weight();
      if (labels[i] == kWrong) first_wrong = std::min(first_wrong, i);
    });
    sums.loss += loss, sums.denominator += denominator;

    if (first_wrong < N && wrong_pixel < 0) wrong_pixel = flat[first_wrong];
    if (problem.maxima) flat.write(problem.maxima, maxima), flat.write(problem.sums, exp_sums);
    if (problem.reduction == Reduction::kNone) flat.write(static_cast<A*>(problem.loss), losses);
  }
};

// Sums both fields over the block in a fixed order, for thread 0. The lower half of each warp adds
// the losses while the upper half adds the denominators, which halves the shuffles. It overwrites
// the start of shared memory.
template <int Threads>
__device__ __forceinline__ Partial sum_over_block(Partial sums) {
  constexpr int kHalf = kWarp / 2;
  const bool upper = lane_index() >= kHalf;
  double sum = (upper ? sums.denominator : sums.loss) +
               __shfl_xor_sync(kAllLanes, upper ? sums.loss : sums.denominator, kHalf);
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
    total.loss += halves[i], total.denominator += halves[i + 1];
  return total;
}

// A thread takes all the classes of its pixels.
template <class Pixels, class A = typename Pixels::A>
__global__ void __launch_bounds__(kSweepThreads, Pixels::kBlocksPerSm)
    sweep_pixels(const __grid_constant__ Params<A> params) {
  const DeviceProblem<A>& problem = params.problem;
  ThreadSums thread_sums;
  Pixels::for_each(problem.logits, [&](const Pixels& pixels) {
    int64_t raw_labels[kPixels] = {};
    pixels.in(problem.target.values).read_integers(problem.target.values, raw_labels);
    int labels[kPixels];
    Softmax<A> softmax[kPixels];
    for_pixels([&](int i) {
      labels[i] = i < pixels.count ? problem.target.classify(raw_labels[i]) : kIgnored;
      softmax[i].start();
    });
    pixels.read_logits(problem.logits.values, [&](int i, int first, auto count, auto logit) {
      softmax[i].add(first, count, logit, A(labels[i]), problem.weighting);
    });
    thread_sums.add(problem, pixels, labels, softmax);
  });
  report_first(params.latch, problem.target, thread_sums.wrong_pixel);
  if (Pixels::kSharedBytes > 0) __syncthreads();
  const Partial sums = sum_over_block<kSweepThreads>(thread_sums.sums);
  if (threadIdx.x == 0) params.partials[blockIdx.x] = sums;
}

// If the pixels are too few to fill the GPU, or a classifier has many classes, each pixel gets a
// whole block. That choice and the block's size depend only on the shape, so all layouts round the
// same way.
constexpr int kFewPixels = 8192, kLongRow = 256;
constexpr int kMaxRowThreads = 256;
constexpr int kRowLoads = 2 * kGroup;  // Loads in flight in each thread.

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

// The Weighting for one thread of `sweep_rows`, whose k-th class is k * blockDim.x + threadIdx.x.
template <class A>
struct StridedWeighting {
  const Weighting<A>& weighting;
  A smoothing_per_class;

  __device__ __forceinline__ A of(int k) const {
    return weighting.of(k * blockDim.x + threadIdx.x);
  }
};

// The softmax of the thread's classes, without the target's logit.
template <class T, class A>
__device__ __forceinline__ Softmax<A> sweep_thread_classes(const View& map, const T* row,
                                                           const Weighting<A>& weighting) {
  const int thread_classes = ceil_div(unsigned(map.size[1]) - threadIdx.x, blockDim.x);
  const int64_t step = blockDim.x * map.stride[1];
  const T* const source = row + threadIdx.x * map.stride[1];
  Softmax<A> softmax;
  softmax.start();
  const auto add = [&](int first, int count) {
    T values[kRowLoads] = {};
    Elements{first * step, step, count}.read<T>(source, values);
    unrolled<kRowLoads / kGroup>(ceil_div(count, kGroup), [&](int group) {
      const int offset = group * kGroup;
      softmax.add(
          first + offset, count - offset, [&](int j) { return A(values[offset + j]); }, kNaN<A>,
          StridedWeighting<A>{weighting, weighting.smoothing_per_class});
    });
  };
  int first = 0;
  for (; first + kRowLoads <= thread_classes; first += kRowLoads) add(first, kRowLoads);
  if (first < thread_classes) add(first, thread_classes - first);
  return softmax;
}

// Merges the threads' partial softmaxes into thread 0's, rescaling each to the block's maximum.
template <class A>
__device__ __forceinline__ void merge_over_block(Softmax<A>& softmax, bool smoothed) {
  A* const maxima = shared_memory<A>(kBlockSumBytes);
  A largest = warp_max(softmax.largest);
  if (lane_index() == 0) maxima[warp_index()] = largest;
  __syncthreads();
  for (int warp = 0; warp < int(blockDim.x) / kWarp; ++warp) {
    largest = running_max(largest, maxima[warp]);
  }
  softmax.sum = A(block_sum(softmax.sum * softmax_exp(softmax.largest - largest)));
  if (smoothed) {
    const A smoothing_sum =
        softmax.smoothing_sum + softmax.weight_sum * (largest - softmax.largest);
    softmax.smoothing_sum = A(block_sum(smoothing_sum));
    softmax.weight_sum = A(block_sum(softmax.weight_sum));
  }
  softmax.largest = largest;
}

template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(A) == 8 ? 2 : 3)
    sweep_rows(const __grid_constant__ Params<A> params) {
  const DeviceProblem<A>& problem = params.problem;
  const Logits& logits = problem.logits;
  ThreadSums thread_sums;
  for (int64_t index = blockIdx.x; index < logits.pixels(); index += gridDim.x) {
    const int64_t n = index / logits.width;
    const PixelRun<0, 1> pixel{n, 0, index - n * logits.width};
    const T* const row = logits.values.at<T>(n, 0, 0, pixel.x);
    int64_t raw_labels[1] = {};
    if (threadIdx.x == 0)
      pixel.in(problem.target.values).read_integers(problem.target.values, raw_labels);
    Softmax<A> softmax = sweep_thread_classes(logits.values, row, problem.weighting);
    merge_over_block(softmax, problem.weighting.smoothing_per_class != 0);
    if (threadIdx.x != 0) continue;

    const int label = problem.target.classify(raw_labels[0]);
    if (label >= 0) softmax.target_logit = A(row[label * logits.values.stride[1]]);
    thread_sums.add<A, 1>(problem, pixel, {label}, {softmax});
  }
  report_first(params.latch, problem.target, thread_sums.wrong_pixel);
  if (threadIdx.x == 0) params.partials[blockIdx.x] = thread_sums.sums;
}

// One block adds the sweep's partial sums in a fixed order, and writes the loss.
template <class A>
__global__ void __launch_bounds__(kFinishThreads)
    add_blocks(const __grid_constant__ Params<A> params) {
  constexpr int kPerThread = kMaxBlocks / kFinishThreads;
  Partial partials[kPerThread] = {}, sums{};
  unrolled<kPerThread>(ceil_div(params.blocks - int(threadIdx.x), kFinishThreads), [&](int k) {
    partials[k] = params.partials[k * kFinishThreads + threadIdx.x];
  });
  for (const Partial& partial : partials)
    sums.loss += partial.loss, sums.denominator += partial.denominator;
  sums = sum_over_block<kFinishThreads>(sums);

  const int classes = params.problem.logits.classes();
  double weights = classes;
  if (params.problem.weighting.weights) {
    weights = 0;
    for (int c = threadIdx.x; c < classes; c += kFinishThreads)
      weights += params.problem.weighting.weights[c];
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

// A gradient from forward is valid only if the upstream gradient is 1, and checking that on the
// host would synchronise.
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
