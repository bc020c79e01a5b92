// Argmax and the confusion matrix on CUDA. A block counts in 32-bit bins in shared memory if they
// fit. A thread adds a run of pixels with the same bin in one atomic, because a dominant class
// would otherwise serialize the atomics.
#include "common/cuda/logits.cuh"
#include "confusion_matrix/kernels.h"

namespace pyops::confusion_matrix {
namespace {

using namespace cuda;

// Each block ends by adding its bins to the global matrix, so fewer blocks mean fewer atomics. With
// this many, a block's counts still fit 32 bits.
constexpr int kMaxBlocks = 1024;
constexpr int kLabelThreads = 256;
constexpr int kLabelsPerThread = 16;

struct Params {
  Problem problem;
  Latch* latch;
  int bins_offset;  // In shared memory, or negative if the bins do not fit.
};

// A thread's part of the histogram. Every thread of the block must construct one and call `finish`,
// because both have a barrier.
class Counter {
 public:
  __device__ __forceinline__ explicit Counter(const Params& params) : params_(params) {
    for (int bin = threadIdx.x; bin < shared_bins(); bin += blockDim.x) shared()[bin] = 0;
    __syncthreads();
  }

  // Labels are as `Labels::classify` gives them. `pixel` is their flat index.
  __device__ __forceinline__ void add(int truth, int predicted, int64_t pixel) {
    const int bin = params_.problem.bin(truth, predicted);
    if (bin != bin_) {
      flush();
      bin_ = bin, run_length_ = 0;
      if (bin == params_.problem.wrong_bin() && wrong_pixel_ < 0)
        wrong_pixel_ = pixel, wrong_in_target_ = truth < 0;
    }
    ++run_length_;
  }

  __device__ __forceinline__ void finish() {
    flush();
    const Problem& problem = params_.problem;
    report_first(params_.latch, wrong_in_target_ ? problem.target : problem.prediction,
                 wrong_pixel_);
    __syncthreads();
    for (int bin = threadIdx.x; bin < shared_bins(); bin += blockDim.x) {
      if (const unsigned count = shared()[bin]) add_to_matrix(bin, count);
    }
  }

 private:
  __device__ __forceinline__ int shared_bins() const {
    return params_.bins_offset < 0 ? 0 : params_.problem.bins();
  }
  __device__ __forceinline__ unsigned* shared() const {
    return shared_memory<unsigned>(params_.bins_offset);
  }
  __device__ __forceinline__ void add_to_matrix(int bin, unsigned long long count) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(params_.problem.counts) + bin, count);
  }
  __device__ __forceinline__ void flush() const {
    if (bin_ == kIgnored) return;
    if (params_.bins_offset < 0) return add_to_matrix(bin_, run_length_);
    atomicAdd(shared() + bin_, run_length_);
  }

  const Params& params_;
  int bin_ = kIgnored;
  unsigned run_length_ = 0;
  int64_t wrong_pixel_ = -1;
  bool wrong_in_target_ = false;
};

// Calls f(i, class) for each of the thread's pixels.
template <class Pixels, class F>
__device__ __forceinline__ void pick_classes(const Logits& logits, const Pixels& pixels, F f) {
  using A = typename Pixels::A;
  Best<A, int> best[kPixels];
  for_pixels([&](int i) { best[i] = {-kInfinity<A>, 0}; });
  pixels.read_logits(logits.values, [&](int i, int first, auto count, auto logit) {
    for_classes(count, [&](int j) { best[i].offer(logit(j), first + j); });
  });
  unrolled<kPixels>(pixels.count, [&](int i) {
    f(i, logits.classes() == 1 ? binary_class<int>(best[i].value) : best[i].index);
  });
}

struct ArgmaxParams {
  Logits logits;
  int64_t* classes;
};

template <class Pixels>
__global__ void __launch_bounds__(kSweepThreads, Pixels::kBlocksPerSm)
    write_classes(const __grid_constant__ ArgmaxParams params) {
  Pixels::for_each(params.logits, [&](const Pixels& pixels) {
    pick_classes(params.logits, pixels, [&](int i, int picked) {
      params.classes[pixels.flat(params.logits)[i]] = picked;
    });
  });
}

template <class Pixels>
__global__ void __launch_bounds__(kSweepThreads, Pixels::kBlocksPerSm)
    count_logits(const __grid_constant__ Params params) {
  const Logits& logits = params.problem.logits;
  Counter counter(params);
  Pixels::for_each(logits, [&](const Pixels& pixels) {
    const Labels& target = params.problem.target;
    int64_t truth[kPixels] = {};
    pixels.in(target.values).read_integers(target.values, truth);
    pick_classes(logits, pixels, [&](int i, int picked) {
      counter.add(target.classify(truth[i]), picked, pixels.flat(logits)[i]);
    });
  });
  counter.finish();
}

// Reads `count` neighbouring labels in their own type, by 16-byte loads where that is possible.
__device__ __forceinline__ void read_labels(const Labels& labels, int64_t n, int64_t x, int count,
                                            int (&out)[kLabelsPerThread]) {
  constexpr int N = kLabelsPerThread;
  dispatch_integer(labels.values.dtype, [&](auto zero) {
    const auto* source = labels.values.at<decltype(zero)>(n, 0, 0, x);
    const int64_t step = labels.values.stride[3];
    if (count == N && step == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
      const auto vector = load_vector<N>(source);
      unrolled<N>(N, [&](int i) { out[i] = labels.classify(vector.item[i]); });
    } else {
      unrolled<N>(count, [&](int i) { out[i] = labels.classify(source[i * step]); });
    }
  });
}

// A thread's task is a run of labels in one image.
PYOPS_INLINE int64_t runs_per_image(const Problem& problem) {
  return ceil_div(problem.target.values.size[3], kLabelsPerThread);
}

__global__ void __launch_bounds__(kLabelThreads, 2)
    count_labels(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int64_t width = problem.target.values.size[3], runs = runs_per_image(problem);
  Counter counter(params);
  const int64_t first = blockIdx.x * kLabelThreads + threadIdx.x, step = gridDim.x * kLabelThreads;
  // A grid-stride loop over (image, run), which carries by hand to avoid a 64-bit division in each
  // step.
  const int64_t image_step = step / runs, run_step = step % runs;
  for (int64_t n = first / runs, run = first % runs; n < problem.target.values.size[0];
       run += run_step, n += image_step + (run >= runs), run -= run >= runs ? runs : 0) {
    const int64_t x = run * kLabelsPerThread;
    const int count = int(std::min<int64_t>(width - x, int(kLabelsPerThread)));
    int truth[kLabelsPerThread], predicted[kLabelsPerThread];
    read_labels(problem.target, n, x, count, truth);
    read_labels(problem.prediction, n, x, count, predicted);
    unrolled<kLabelsPerThread>(
        count, [&](int i) { counter.add(truth[i], predicted[i], n * width + x + i); });
  }
  counter.finish();
}

}  // namespace

void argmax(const Logits& logits, int64_t* classes, Context& context) {
  dispatch_pixels(logits, [&]<class Pixels>() {
    launch(context, write_classes<Pixels>, Pixels::tasks(logits), 1, kSweepThreads,
           Pixels::kSharedBytes, ArgmaxParams{logits, classes});
  });
}

void count(const Problem& problem, Context& context) {
  fill_bytes(context, problem.counts, 0, problem.bins() * sizeof(int64_t));
  const auto start = [&](void (*kernel)(Params), int64_t blocks, int threads, int staging_bytes) {
    const int64_t with_bins = staging_bytes + int64_t(problem.bins()) * sizeof(unsigned);
    const bool bins_fit = with_bins <= kMaxSharedBytes;
    launch(context, kernel, std::min<int64_t>(blocks, kMaxBlocks), 1, threads,
           bins_fit ? with_bins : staging_bytes,
           Params{problem, context.latch, bins_fit ? staging_bytes : -1});
  };
  if (problem.logits.classes() == 0) {
    const int64_t runs = problem.target.values.size[0] * runs_per_image(problem);
    return start(count_labels, ceil_div(runs, kLabelThreads), kLabelThreads, 0);
  }
  dispatch_pixels(problem.logits, [&]<class Pixels>() {
    start(count_logits<Pixels>, Pixels::tasks(problem.logits), kSweepThreads, Pixels::kSharedBytes);
  });
}

}  // namespace pyops::confusion_matrix
