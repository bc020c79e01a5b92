// The gradient of resized logits, through the cross-entropy's kernel for that. Its blocks see only
// a few classes, so under a softmax an earlier launch leaves what they need of the others.
#include "class_sums/cuda_pixels.cuh"
#include "cross_entropy/cuda_resized_gradient.cuh"

namespace pyops::class_sums {
namespace {

using namespace cuda;

template <class A>
struct alignas(16) SoftmaxPixel {
  SoftmaxGradient<A> gradient;
  A log_sum_exp;  // One number is enough, because resizing has rounded the logits as coarsely.
};

template <class A>
struct SoftmaxProblem : DeviceProblem<A> {
  SoftmaxPixel<A>* pixels;
};

template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(kSweepThreads, kBlocksPerSm<ResizedGroup<T>, true>)
    prepare_softmaxes(const __grid_constant__ SoftmaxProblem<A> problem) {
  ResizedPixels<T>::for_each(problem.logits, [&](const ResizedPixels<T>& pixels) {
    Softmax<A> softmax[kPixels];
    int64_t unreported = 0;
    take_softmax<ResizedGroup<T>, true>(problem, pixels, softmax, unreported);
    SoftmaxPixel<A> results[kPixels];
    for_pixels([&](int i) {
      results[i] = {gradient_of(problem, pixels.n, softmax[i]),
                    softmax[i].largest + Math<A>::log(softmax[i].sum)};
    });
    pixels.flat(problem.logits).write(problem.pixels, results);
  });
}

// The two losses for `write_resized`.
template <class T>
class SoftmaxColumn {
  using A = Acc<T>;

 public:
  using Problem = SoftmaxProblem<A>;
  using ClassValue = A;
  static constexpr int kQuads = sizeof(A) == 8 ? 1 : 3, kBlocksPerSm = sizeof(A) == 8 ? 3 : 4;

  static __device__ __forceinline__ A class_value(const Problem& problem, int64_t n, int c) {
    return upstream_sums<A>(problem, n, c)[kPredicted];
  }

  __device__ __forceinline__ SoftmaxColumn(const Problem& problem, const PixelRun<1, 0>& top,
                                           Range classes, bool has_pixels)
      : index_(top.flat(problem.logits).first), first_class_(classes.begin) {
    if (has_pixels) next_ = problem.pixels[index_];
  }

  template <class Add>
  __device__ __forceinline__ void step(const Problem& problem, bool has_next, Add add) {
    SoftmaxPixel<A> pixel = next_;
    index_ += problem.logits.width;
    if (has_next) next_ = problem.pixels[index_];
    if (pixel.gradient.label == kIgnored) return;
    pixel.gradient.label -= A(first_class_);
    add([&](int j, A of_predicted, A logit) {
      return pixel.gradient.at(problem.options, j, softmax_exp(logit - pixel.log_sum_exp),
                               of_predicted);
    });
  }

 private:
  int64_t index_;
  int first_class_;
  SoftmaxPixel<A> next_{};
};

template <class T>
class SigmoidColumn {
  using A = Acc<T>;

 public:
  using Problem = DeviceProblem<A>;
  using ClassValue = Upstream<A>;
  static constexpr int kQuads = 1, kBlocksPerSm = sizeof(A) == 8 ? 2 : 4;

  static __device__ __forceinline__ ClassValue class_value(const Problem& problem, int64_t n,
                                                           int c) {
    return Upstream<A>::of(problem, n, c);
  }

  __device__ __forceinline__ SigmoidColumn(const Problem& problem, const PixelRun<1, 0>& top,
                                           Range classes, bool has_pixels)
      : pixel_(top), classes_(classes) {
    if (has_pixels) load_targets(problem);
  }

  template <class Add>
  __device__ __forceinline__ void step(const Problem& problem, bool has_next, Add add) {
    A labels[kClasses] = {}, weights[kClasses];
    unrolled<kClasses>(kClasses, [&](int j) {
      const bool is_read = j == 0 || (!problem.has_indices && j < classes_.size());
      labels[j] = is_read ? problem.options.label_of(targets_[j]) : labels[0];
      weights[j] = 1;
    });
    if (problem.pixel_weight.data) read(problem.pixel_weight, classes_.size(), weights);
    if (problem.losses.data) {
      A of_losses[kClasses] = {};
      channels(problem.losses, classes_.size()).template read<A>(problem.losses.data, of_losses);
      unrolled<kClasses>(kClasses, [&](int j) { weights[j] *= of_losses[j]; });
    }
    ++pixel_.y;
    if (has_next) load_targets(problem);
    add([&](int j, const ClassValue& upstream, A logit) {
      if (j >= classes_.size()) return A(0);
      A gradient[1];
      Sigmoids<A>(problem.options, classes_.begin + j, {logit}, {labels[j]})
          .differentiate(upstream, {weights[j]}, gradient);
      return gradient[0];
    });
  }

 private:
  __device__ __forceinline__ Elements channels(const View& map, int count) const {
    return {in_channel(pixel_, map, classes_.begin).first, map.stride[1], count};
  }

  __device__ __forceinline__ void read(const View& map, int count, A (&values)[kClasses]) const {
    const Elements elements = channels(map, count);
    dispatch_map<T>(map, [&](auto zero) { elements.read<decltype(zero)>(map.data, values); });
  }

  __device__ __forceinline__ void load_targets(const Problem& problem) {
    read(problem.target, problem.has_indices ? 1 : classes_.size(), targets_);
  }

  PixelRun<1, 0> pixel_;
  Range classes_;
  A targets_[kClasses] = {};
};

}  // namespace

void backward_resized(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    const DeviceProblem<A> on_device(problem);
    if (!problem.softmax) return resized_gradient::write<T, SigmoidColumn<T>>(on_device, context);
    const SoftmaxProblem<A> prepared{on_device,
                                     context.scratch<SoftmaxPixel<A>>(problem.logits.pixels())};
    launch(context, prepare_softmaxes<T>, ResizedPixels<T>::tasks(problem.logits), 1, kSweepThreads,
           0, prepared);
    resized_gradient::write<T, SoftmaxColumn<T>>(prepared, context);
  });
}

}  // namespace pyops::class_sums
