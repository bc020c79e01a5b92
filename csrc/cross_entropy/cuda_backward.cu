// The gradient of logits that are not resized. Given forward's statistics, each logit's gradient is
// independent of the others. Blocks take their tasks in reverse order, because what forward read
// last may still be in L2.
#include "cross_entropy/cuda_pixels.cuh"

namespace pyops::cross_entropy {
namespace {

using namespace cuda;

// If the pixels make fewer blocks than this, the classes are split between blocks too, to fill the
// GPU.
constexpr int kWantedBlocks = 512;

template <class A>
struct PlanesParams {
  DeviceProblem<A> problem;
  int classes;  // The classes that each block takes; blockIdx.y chooses which.
};

// With this few classes, loading the statistics costs about as much as loading the logits, which
// are needed anyway. So the statistics are recomputed.
constexpr int kMaxRecomputedClasses = 3;

// Gives exactly the values that forward saved.
template <class T, class A>
__device__ __forceinline__ void recompute_statistics(const DeviceProblem<A>& problem,
                                                     const PlanarPixels<T>& pixels,
                                                     GradientInputs<A, kPixels>& inputs) {
  Softmax<A> softmax[kPixels];
  for_pixels([&](int i) { softmax[i].start(); });
  pixels.read_logits(problem.logits.values, [&](int i, int first, auto count, auto logit) {
    softmax[i].add(first, count, logit, A(kIgnored), problem.weighting);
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
      PixelOffsets offsets(problem, pixels);
      const bool recomputes_statistics = logits.classes() <= kMaxRecomputedClasses;
      if (recomputes_statistics) offsets.statistics.count = 0;
      inputs.load(problem, offsets);
      if (recomputes_statistics) recompute_statistics(problem, pixels, inputs);
      const Scaling<A> scaling(*problem.totals);
      Gradient<A> gradients[kPixels];
      for_pixels([&](int i) { gradients[i] = inputs.gradient(i, problem, scaling); });
      T* plane = result.at<T>(pixels.n, begin) + pixels.x;
      for_groups(classes, [&](int first, auto count) {
        T values[count][kPixels];
        pixels.load(logits.values, first, values);
        for_classes(count, [&](int j) {
          for_pixels([&](int i) {
            values[j][i] = T(gradients[i].at(first + j, A(values[j][i]), problem.weighting));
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

// A channels-last gradient is one contiguous run of elements for each image, and a block writes a
// span of it. The block first puts the Gradient of each of the span's pixels in shared memory. Its
// threads then write consecutive elements, so that loads and stores coalesce.
constexpr int kSpanThreads = 128;
template <class T>
constexpr int kSpanLoads = sizeof(T) == 2 ? 32 : 16;  // Loads in flight in each thread.
template <class T>
constexpr int kSpan = kSpanThreads * kSpanLoads<T>;

template <class A>
struct SpansParams {
  DeviceProblem<A> problem;
  Divisor by_classes;
  int64_t spans;  // The spans in each image.
};

struct Span {
  int64_t n;
  int size;
  int64_t first_x;  // The first element's pixel and class.
  int first_class;

  // An element's pixel, counted from the span's first, and its class.
  __device__ __forceinline__ Divisor::Parts pixel_and_class(const Divisor& by_classes,
                                                            int element) const {
    return by_classes(first_class + element);
  }
};

// For a span of full size. `values` are the thread's logits.
template <bool Smoothed, class T, class A>
__device__ __forceinline__ void write_whole_span(const SpansParams<A>& params, const Span& span,
                                                 const T (&values)[kSpanLoads<T>], T* target) {
  T* const thread_target = target + threadIdx.x;
  unrolled<kSpanLoads<T>>(kSpanLoads<T>, [&](int k) {
    const auto [x, c] = span.pixel_and_class(params.by_classes, threadIdx.x + k * kSpanThreads);
    const Gradient<A> gradient = shared_memory<Gradient<A>>()[x];
    const auto weight = [&, c = c] { return params.problem.weighting.of(c); };
    const A value = gradient.at_counted_pixel(gradient.label == c, Smoothed, weight, A(values[k]));
    thread_target[k * kSpanThreads] = T(gradient.label == kIgnored ? A(0) : value);
  });
}

// For a span of any size, and logits of any strides.
template <class T, class A>
__device__ __forceinline__ void write_any_span(const SpansParams<A>& params, const Span& span,
                                               T* target) {
  constexpr int kLoadsInFlight = 8;
  const View& logits = params.problem.logits.values;
  for (int start = threadIdx.x; start < span.size; start += kLoadsInFlight * kSpanThreads) {
    const int count = ceil_div(span.size - start, kSpanThreads);
    T values[kLoadsInFlight] = {};
    unrolled<kLoadsInFlight>(count, [&](int k) {
      const auto [x, c] = span.pixel_and_class(params.by_classes, start + k * kSpanThreads);
      values[k] = *logits.at<T>(span.n, c, 0, span.first_x + x);
    });
    unrolled<kLoadsInFlight>(count, [&](int k) {
      const auto [x, c] = span.pixel_and_class(params.by_classes, start + k * kSpanThreads);
      const Gradient<A> gradient = shared_memory<Gradient<A>>()[x];
      target[start + k * kSpanThreads] = T(gradient.at(c, A(values[k]), params.problem.weighting));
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
    const bool is_full = dense && size == kSpan<T>;
    T values[kSpanLoads<T>];
    if (is_full) {
      Elements{begin + threadIdx.x, kSpanThreads, kSpanLoads<T>}.read<T>(logits.at<T>(n), values);
    }
    const int last_x = span.pixel_and_class(params.by_classes, size - 1).quotient;
    for (int x = threadIdx.x; x <= last_x; x += kSpanThreads) {
      GradientInputs<A, 1> inputs;
      inputs.load(problem, PixelOffsets(problem, PixelRun<0, 1>{n, 0, first_x + x}));
      shared_memory<Gradient<A>>()[x] = inputs.gradient(0, problem, Scaling<A>(*problem.totals));
    }
    __syncthreads();

    T* const target = result.at<T>(n) + begin;
    if (!is_full) {
      write_any_span(params, span, target);
    } else if (problem.weighting.smoothing_per_class != 0) {
      write_whole_span<true>(params, span, values, target);
    } else {
      write_whole_span<false>(params, span, values, target);
    }
    __syncthreads();  // The next span overwrites the shared gradients.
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
      const int max_pixels = kSpan<T> / classes + 2;
      return launch(context, write_spans<T>, logits.values.size[0] * spans, 1, kSpanThreads,
                    max_pixels * sizeof(Gradient<A>),
                    SpansParams<A>{DeviceProblem<A>(problem), Divisor(classes), spans});
    }
    const int64_t tasks = PlanarPixels<T>::tasks(logits);
    const int class_splits = int(ceil_div<int64_t>(kWantedBlocks, tasks));
    const int classes_per_block = ceil_div(classes, class_splits * kGroup) * kGroup;
    launch(context, write_planes<T>, tasks, ceil_div(classes, classes_per_block), kSweepThreads, 0,
           PlanesParams<A>{DeviceProblem<A>(problem), classes_per_block});
  });
}

}  // namespace pyops::cross_entropy
