// The gradient of logits that are not resized. With forward's statistics each logit needs no other.
// Blocks take their tasks from the last to the first, since what forward read last may still be in
// the second-level cache.
#include "cross_entropy/cuda_pixels.cuh"

namespace pyops::cross_entropy {
namespace {

using namespace cuda;

// With fewer blocks than this, the classes of a planar gradient are shared out as well.
constexpr int kWantedBlocks = 512;

template <class A>
struct PlanesParams {
  DeviceProblem<A> problem;
  int classes;  // Of each row of the grid.
};

// With this few classes the statistics are about as large as the logits, which must be read anyway.
constexpr int kMaxRecomputedClasses = 3;

// Gives the bits that forward saved.
template <class T, class A>
__device__ __forceinline__ void recompute_statistics(const DeviceProblem<A>& problem,
                                                     const PlanarPixels<T>& pixels,
                                                     GradientInputs<A, kPixels>& inputs) {
  Softmax<A> softmax[kPixels];
  for_pixels([&](int i) { softmax[i].start(); });
  pixels.read_logits(problem.logits.values, [&](int i, int first, auto count, auto logit) {
    softmax[i].add(first, count, logit, A(kIgnored), problem.options);
  });
  for_pixels(
      [&](int i) { inputs.maxima[i] = softmax[i].largest, inputs.sums[i] = softmax[i].sum; });
}

// For a gradient in which each class is a plane.
template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(kSweepThreads, PlanarPixels<T>::kBlocksPerSm)
    write_planes(const __grid_constant__ PlanesParams<A> params) {
  using Pixels = PlanarPixels<T>;
  const DeviceProblem<A>& problem = params.problem;
  const Logits& logits = problem.logits;
  const View& result = problem.gradient;
  const int begin = blockIdx.y * params.classes;
  const Range classes{begin, std::min(begin + params.classes, logits.classes())};
  for (int64_t task = Pixels::tasks(logits) - 1 - blockIdx.x; task >= 0; task -= gridDim.x) {
    Pixels::for_task(logits, task, [&](const Pixels& pixels) {
      GradientInputs<A, kPixels> inputs;
      PixelPlaces places(problem, pixels);
      const bool recomputes = logits.classes() <= kMaxRecomputedClasses;
      if (recomputes) places.statistics.count = 0;
      inputs.load(problem, places);
      if (recomputes) recompute_statistics(problem, pixels, inputs);
      const Scaling<A> scaling(*problem.totals);
      Gradient<A> gradients[kPixels];
      for_pixels([&](int i) { gradients[i] = inputs.gradient(i, problem, scaling); });
      T* plane = result.at<T>(pixels.n, begin) + pixels.x;
      for_groups(classes, [&](int first, auto count) {
        T values[count][kPixels];
        pixels.load(logits.values, first, values);
        for_classes(count, [&](int j) {
          for_pixels([&](int i) {
            values[j][i] = T(gradients[i].at(first + j, A(values[j][i]), problem.options));
          });
        });
        for_classes(count, [&](int j) {
          Elements{0, kWarp, pixels.count}.write(plane, values[j]);
          plane += result.stride[1];
        });
      });
    });
  }
}

// A channels-last gradient is one run of elements for each image, and a block takes a span of it.
// The span's pixels go through shared memory to the threads that have their classes.
constexpr int kSpanThreads = 128;
template <class T>
constexpr int kSpanLoads = sizeof(T) == 2 ? 32 : 16;  // That a thread has in flight.
template <class T>
constexpr int kSpan = kSpanThreads * kSpanLoads<T>;

template <class A>
struct SpansParams {
  DeviceProblem<A> problem;
  Divisor by_classes;
  int64_t spans;  // Of each image.
};

struct Span {
  int64_t n;
  int size;
  int64_t first_x;  // The first element's pixel and class.
  int first_class;

  // An element's pixel, counted from the span's first, and its class.
  __device__ __forceinline__ Divisor::Parts place(const Divisor& by_classes, int element) const {
    return by_classes(first_class + element);
  }
};

// For a span of full size. `values` are the thread's logits.
template <bool Smoothed, class T, class A>
__device__ __forceinline__ void write_whole_span(const SpansParams<A>& params, const Span& span,
                                                 const T (&values)[kSpanLoads<T>], T* target) {
  T* const own = target + threadIdx.x;
  unrolled<kSpanLoads<T>>(kSpanLoads<T>, [&](int k) {
    const auto [x, c] = span.place(params.by_classes, threadIdx.x + k * kSpanThreads);
    const Gradient<A> gradient = shared_memory<Gradient<A>>()[x];
    const auto weight = [&, c = c] { return params.problem.options.of(c); };
    const A value = gradient.if_counted(gradient.label == c, Smoothed, weight, A(values[k]));
    own[k * kSpanThreads] = T(gradient.label == kIgnored ? A(0) : value);
  });
}

// For a span of any size, and logits of any strides.
template <class T, class A>
__device__ __forceinline__ void write_any_span(const SpansParams<A>& params, const Span& span,
                                               T* target) {
  constexpr int kBatch = 8;  // Loads in flight.
  const View& logits = params.problem.logits.values;
  for (int start = threadIdx.x; start < span.size; start += kBatch * kSpanThreads) {
    const int count = ceil_div(span.size - start, kSpanThreads);
    T values[kBatch] = {};
    unrolled<kBatch>(count, [&](int k) {
      const auto [x, c] = span.place(params.by_classes, start + k * kSpanThreads);
      values[k] = *logits.at<T>(span.n, c, 0, span.first_x + x);
    });
    unrolled<kBatch>(count, [&](int k) {
      const auto [x, c] = span.place(params.by_classes, start + k * kSpanThreads);
      const Gradient<A> gradient = shared_memory<Gradient<A>>()[x];
      target[start + k * kSpanThreads] = T(gradient.at(c, A(values[k]), params.problem.options));
    });
  }
}

template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(kSpanThreads, sizeof(A) == 8 ? 4 : 6)
    write_spans(const __grid_constant__ SpansParams<A> params) {
  const DeviceProblem<A>& problem = params.problem;
  const View &logits = problem.logits.values, &result = problem.gradient;
  const int classes = problem.logits.classes();
  const bool dense = logits.stride[1] == 1 && logits.stride[3] == classes;
  for (int64_t task = logits.size[0] * params.spans - 1 - blockIdx.x; task >= 0;
       task -= gridDim.x) {
    const int64_t n = task / params.spans, begin = (task - n * params.spans) * kSpan<T>;
    const int size = int(std::min<int64_t>(logits.size[3] * classes - begin, int(kSpan<T>)));
    const int64_t first_x = begin / classes;
    const Span span{n, size, first_x, int(begin - first_x * classes)};

    // The logits' loads are in flight while the pixels' gradients are made.
    const bool whole = dense && size == kSpan<T>;
    T values[kSpanLoads<T>];
    if (whole) {
      Elements{begin + threadIdx.x, kSpanThreads, kSpanLoads<T>}.read<T>(logits.at<T>(n), values);
    }
    const int last_x = span.place(params.by_classes, size - 1).quotient;
    for (int x = threadIdx.x; x <= last_x; x += kSpanThreads) {
      GradientInputs<A, 1> inputs;
      inputs.load(problem, PixelPlaces(problem, PixelRun<0, 1>{n, 0, first_x + x}));
      shared_memory<Gradient<A>>()[x] = inputs.gradient(0, problem, Scaling<A>(*problem.totals));
    }
    __syncthreads();

    T* const target = result.at<T>(n) + begin;
    if (!whole) {
      write_any_span(params, span, target);
    } else if (problem.options.spread != 0) {
      write_whole_span<true>(params, span, values, target);
    } else {
      write_whole_span<false>(params, span, values, target);
    }
    __syncthreads();  // Before the next span's pixels replace these.
  }
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  const Logits& logits = problem.logits;
  const int classes = logits.classes();
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    if (problem.gradient.stride[1] == 1) {
      const int64_t spans = ceil_div(logits.width * classes, kSpan<T>);
      const int most_pixels = kSpan<T> / classes + 2;
      return launch(context, write_spans<T>, logits.values.size[0] * spans, 1, kSpanThreads,
                    most_pixels * sizeof(Gradient<A>),
                    SpansParams<A>{DeviceProblem<A>(problem), Divisor(classes), spans});
    }
    const int64_t tasks = PlanarPixels<T>::tasks(logits);
    const int shares = int(ceil_div<int64_t>(kWantedBlocks, tasks));
    const int share = ceil_div(classes, shares * kGroup) * kGroup;
    launch(context, write_planes<T>, tasks, ceil_div(classes, share), kSweepThreads, 0,
           PlanesParams<A>{DeviceProblem<A>(problem), share});
  });
}

}  // namespace pyops::cross_entropy
