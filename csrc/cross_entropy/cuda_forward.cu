// The loss on CUDA: one sweep over the logits, resized or not, with a running softmax in registers.
// Each block leaves its sums, and a second launch adds them in a fixed order.
#include "cross_entropy/cuda_pixels.cuh"

namespace pyops::cross_entropy {
namespace {

using namespace cuda;

// Fixed, so that the order of the sums is the same on every GPU.
constexpr int kMaxBlocks = 8192;
constexpr int kFinishThreads = 512;

struct Params {
  Problem problem;
  Partial* partials;
  int blocks;
  Latch* latch;
};

template <class Pixels>
__global__ void __launch_bounds__(kSweepThreads, sizeof(typename Pixels::A) == 8 ? 2 : 3)
    sweep(const __grid_constant__ Params params) {
  using A = typename Pixels::A;
  const Problem& problem = params.problem;
  const Logits& logits = problem.logits;
  const Weighting<A> options(problem);
  Partial sums{};
  int64_t wrong = -1;
  Pixels::for_each(logits, [&](const Pixels& pixels) {
    int labels[kPixels];
    Softmax<A> softmax[kPixels];
    for_pixels([&](int i) {
      labels[i] = i < pixels.count ? problem.target.read(pixels.n, pixels.y(i), pixels.x(i)) : 0;
      softmax[i].start();
    });
    for_each_group({0, logits.classes()}, [&](int first, auto count) {
      GroupValues<A> values;
      pixels.load(logits.values, first, count, values);
      for_pixels([&](int i) {
        softmax[i].add(first, count, [&](int j) { return values[j][i]; }, A(labels[i]), options);
      });
    });
    A losses = 0, shares = 0;
    for_pixels([&](int i) {
      if (i >= pixels.count) return;
      const int64_t n = pixels.n, y = pixels.y(i), x = pixels.x(i), pixel = logits.flat(n, y, x);
      if (labels[i] == kWrong && wrong < 0) wrong = pixel;
      const Target<A> target = target_at<A>(problem, labels[i], n, y, x);
      const A loss = softmax[i].loss(target, options);
      losses += loss;
      shares += target.share();
      if (A* const statistics = static_cast<A*>(problem.statistics)) {
        statistics[pixel] = softmax[i].largest;
        statistics[logits.pixels() + pixel] = softmax[i].sum;
      }
      if (problem.reduction == Reduction::kNone) static_cast<A*>(problem.loss)[pixel] = loss;
    });
    sums.loss += losses;
    sums.share += shares;
  });
  report_first(params.latch, problem.target, wrong);
  sums = {block_sum(sums.loss), block_sum(sums.share)};
  if (threadIdx.x == 0) params.partials[blockIdx.x] = sums;
}

template <class A>
__global__ void __launch_bounds__(kFinishThreads)
    add_blocks(const __grid_constant__ Params params) {
  const Weighting<A> options(params.problem);
  Partial sums{};
  for (int i = threadIdx.x; i < params.blocks; i += kFinishThreads) {
    sums.loss += params.partials[i].loss;
    sums.share += params.partials[i].share;
  }
  double weights = 0;
  for (int c = threadIdx.x; c < params.problem.logits.classes(); c += kFinishThreads) {
    weights += options.of(c);
  }
  sums = {block_sum(sums.loss), block_sum(sums.share)};
  weights = block_sum(weights);
  if (threadIdx.x == 0) finish<A>(params.problem, sums, weights);
}

}  // namespace

// The host could not see that the upstream gradient is 1 without waiting for the device.
const bool kForwardWritesGradient = false;

void forward(const Problem& problem, Context& context) {
  dispatch_pixels(problem.logits, [&]<class Pixels>() {
    const int blocks = int(std::min<int64_t>(Pixels::tasks(problem.logits), kMaxBlocks));
    const Params params{problem, context.scratch<Partial>(blocks), blocks, context.latch};
    launch(context, sweep<Pixels>, blocks, 1, kSweepThreads,
           std::max(Pixels::shared_bytes(problem.logits.values), kBlockSumBytes), params);
    launch(context, add_blocks<typename Pixels::A>, 1, 1, kFinishThreads, kBlockSumBytes, params);
  });
}

}  // namespace pyops::cross_entropy
