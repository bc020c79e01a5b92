// The cross-entropy's gradient of resized logits.
#include "cross_entropy/cuda_pixels.cuh"
#include "cross_entropy/cuda_resized_gradient.cuh"

namespace pyops::cross_entropy {
namespace {

using namespace cuda;

template <class A>
class Column {
 public:
  using Problem = DeviceProblem<A>;
  using ClassValue = A;
  static constexpr int kQuads = sizeof(A) == 8 ? 1 : 3;
// Five blocks fit an SM without spilling registers only on sm_90.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
  static constexpr int kBlocksPerSm = sizeof(A) == 8 ? 3 : 5;
#else
  static constexpr int kBlocksPerSm = sizeof(A) == 8 ? 3 : 4;
#endif

  static __device__ __forceinline__ A class_value(const Problem& problem, int64_t, int c) {
    return problem.weighting.of(c);
  }

  __device__ __forceinline__ Column(const Problem& problem, const PixelRun<1, 0>& top,
                                    Range classes, bool has_pixels)
      : offsets_(problem, top),
        inputs_(first_inputs(problem, offsets_, has_pixels)),
        scaling_(*problem.totals),
        first_class_(classes.begin) {}

  template <class Add>
  __device__ __forceinline__ void step(const Problem& problem, bool has_next, Add add) {
    const Gradient<A> gradient = inputs_.gradient(0, problem, scaling_);
    offsets_.advance();
    if (has_next) inputs_.load(problem, offsets_);
    if (gradient.label == kIgnored) return;
    const A target = gradient.label - A(first_class_);
    const auto add_as = [&](auto smoothed) {
      add([&](int j, A weight, A logit) {
        return gradient.at_counted_pixel(target == A(j), smoothed, [&] { return weight; }, logit);
      });
    };
    if (problem.weighting.smoothing_per_class != 0) return add_as(std::true_type());
    add_as(std::false_type());
  }

 private:
  static __device__ __forceinline__ GradientInputs<A, 1> first_inputs(const Problem& problem,
                                                                      const PixelOffsets& offsets,
                                                                      bool has_pixels) {
    GradientInputs<A, 1> inputs;
    if (has_pixels) inputs.load(problem, offsets);
    return inputs;
  }

  PixelOffsets offsets_;
  GradientInputs<A, 1> inputs_;
  Scaling<A> scaling_;
  int first_class_;
};

}  // namespace

void backward_resized(const Problem& problem, Context& context) {
  dispatch_float(problem.gradient.dtype, [&]<class T>() {
    using A = Acc<T>;
    if (problem.logits.pixels() == 0) {  // There is no scale to resize by.
      const int64_t* size = problem.gradient.size;
      const int64_t bytes = size[0] * size[1] * size[2] * size[3] * sizeof(T);
      return fill_bytes(context, problem.gradient.data, 0, bytes);
    }
    resized_gradient::write<T, Column<A>>(DeviceProblem<A>(problem), context);
  });
}

}  // namespace pyops::cross_entropy
