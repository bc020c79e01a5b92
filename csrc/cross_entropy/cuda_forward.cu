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
  Problem problem;
  Weighting<A> options;
  Partial* partials;
  int blocks;
  Latch* latch;
};

// Writes what is kept of a pixel, and returns its loss.
template <class A>
__device__ __forceinline__ A finish_pixel(const Params<A>& params, int64_t pixel,
                                          const Softmax<A>& softmax, const Target<A>& target) {
  const Problem& problem = params.problem;
  const A loss = softmax.loss(target, params.options);
  if (A* const statistics = static_cast<A*>(problem.statistics)) {
    statistics[pixel] = softmax.largest;
    statistics[problem.logits.pixels() + pixel] = softmax.sum;
  }
  if (problem.reduction == Reduction::kNone) static_cast<A*>(problem.loss)[pixel] = loss;
  return loss;
}

// A thread takes all the classes of its pixels.
template <class Pixels, class A = typename Pixels::A>
__global__ void __launch_bounds__(kSweepThreads, Pixels::kBlocksPerSm)
    sweep_pixels(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.problem;
  const Logits& logits = problem.logits;
  Partial sums{};
  int64_t wrong = -1;
  Pixels::for_each(logits, [&](const Pixels& pixels) {
    int64_t given[kPixels] = {};
    pixels.read_integers(problem.target.values, given);
    A labels[kPixels];
    Softmax<A> softmax[kPixels];
    for_pixels([&](int i) {
      labels[i] = A(problem.target.classify(given[i]));
      softmax[i].start();
    });
    pixels.read_logits(logits.values, {0, logits.classes()},
                       [&](int i, int first, auto count, auto logit) {
                         softmax[i].add(first, count, logit, labels[i], params.options);
                       });

    A pixel_weights[kPixels], losses = 0, shares = 0;
    for_pixels([&](int i) { pixel_weights[i] = 1; });
    read_pixel_weights(problem.pixel_weight, pixels, pixel_weights);
    unrolled<kPixels>(pixels.count, [&](int i) {
      const int64_t pixel = pixels.flat(logits, i);
      if (labels[i] == kWrong && wrong < 0) wrong = pixel;
      const Target<A> target = target_of(int(labels[i]), pixel_weights[i], params.options);
      losses += finish_pixel(params, pixel, softmax[i], target);
      shares += target.share();
    });
    sums.loss += losses;
    sums.share += shares;
  });
  report_first(params.latch, problem.target, wrong);
  sums = {block_sum(sums.loss), block_sum(sums.share)};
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
  const T* source = row + threadIdx.x * map.stride[1];
  Softmax<A> softmax;
  softmax.start();
  const auto add = [&](int first, int count) {
    T values[kRowLoads] = {};
    unrolled<kRowLoads>(count, [&](int k) { values[k] = *source, source += step; });
    unrolled<kRowLoads / kGroup>(ceil_div(count, kGroup), [&](int group) {
      const int skipped = group * kGroup;
      softmax.add(
          first + skipped, count - skipped, [&](int j) { return A(values[skipped + j]); },
          kNaN<A>, StridedWeighting<A>{options, options.spread});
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
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(A) == 8 ? 2 : 4)
    sweep_rows(const __grid_constant__ Params<A> params) {
  const Problem& problem = params.problem;
  const Logits& logits = problem.logits;
  Partial sums{};
  int64_t wrong = -1;
  for (int64_t pixel = blockIdx.x; pixel < logits.pixels(); pixel += gridDim.x) {
    const int64_t n = pixel / logits.width;
    const PixelRun<1> place{n, 0, pixel - n * logits.width};
    const T* const row = logits.values.at<T>(n, 0, 0, place.x);
    int64_t given[1];
    place.read_integers(problem.target.values, given);
    Softmax<A> softmax = sweep_own_classes(logits.values, row, params.options);
    join_over_block(softmax, params.options.spread != 0);
    if (threadIdx.x != 0) continue;

    const int label = problem.target.classify(given[0]);
    if (label >= 0) softmax.picked = A(row[label * logits.values.stride[1]]);
    if (label == kWrong && wrong < 0) wrong = pixel;
    A pixel_weight[1] = {1};
    read_pixel_weights(problem.pixel_weight, place, pixel_weight);
    const Target<A> target = target_of(label, pixel_weight[0], params.options);
    sums.loss += finish_pixel(params, pixel, softmax, target);
    sums.share += target.share();
  }
  report_first(params.latch, problem.target, wrong);
  if (threadIdx.x == 0) params.partials[blockIdx.x] = sums;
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
  sums = {block_sum(sums.loss), block_sum(sums.share)};

  const int classes = params.problem.logits.classes();
  double weights = classes;
  if (params.options.weights) {
    weights = 0;
    for (int c = threadIdx.x; c < classes; c += kFinishThreads) weights += params.options.weights[c];
    weights = block_sum(weights);
  }
  if (threadIdx.x == 0) finish<A>(params.problem, sums, weights);
}

template <class A>
void run(const Problem& problem, Context& context, void (*sweep)(Params<A>), int64_t tasks,
         int threads, int shared_bytes) {
  const int blocks = int(std::min<int64_t>(tasks, kMaxBlocks));
  const Params<A> params{problem, Weighting<A>(problem), context.scratch<Partial>(blocks), blocks,
                         context.latch};
  launch(context, sweep, blocks, 1, threads, shared_bytes, params);
  launch(context, add_blocks<A>, 1, 1, kFinishThreads, kBlockSumBytes, params);
}

}  // namespace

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
