// The class sums on CUDA. Each warp keeps its own sums of one image in scratch memory, and a second
// launch adds them in a fixed order. A softmax reads its logits twice, the second time from a
// cache.
#include "class_sums/cuda_pixels.cuh"

namespace pyops::class_sums {
namespace {

using namespace cuda;

// The grid is one wave on an H100, whatever the GPU, so that the order of the sums is always the
// same.
constexpr int kSms = 132;

template <class A>
struct Params {
  DeviceProblem<A> problem;
  A* partials;  // [image][warp of that image][class][kSums], or null if no sums are wanted.
  Latch* latch;
};

// One warp's sums for a group of classes. Eight lanes share a class, and each owns one of its sums.
template <class A>
class GroupSums {
 public:
  A values[kClasses][kSums] = {};  // This thread's terms.

  // The load of the sum so far is in flight while the terms are made.
  __device__ __forceinline__ GroupSums(A* warp_sums, int first, int count) {
    const int j = lane_index() / kLanesPerClass;
    if (!warp_sums || j >= count || own_sum() >= kSums) return;
    slot_ = warp_sums + (first + j) * kSums + own_sum();
    before_ = *slot_;
  }

  // Adds the warp's terms of sum k to it, and to sum `also`. Each step halves the classes that a
  // lane holds, which takes 6 shuffles in place of 20.
  __device__ __forceinline__ void reduce(Sum k, Sum also = kSums) {
    const auto exchange = [](A low, A high, int distance) {
      const bool is_high = lane_index() & distance;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
    };
    A sum = exchange(exchange(values[0][k], values[2][k], 16),
                     exchange(values[1][k], values[3][k], 16), 8);
    unrolled<3>(3, [&](int step) { sum += __shfl_xor_sync(kAllLanes, sum, 4 >> step); });
    if (own_sum() == k || own_sum() == also) added_ = sum;
  }

  __device__ __forceinline__ void write() const {
    if (slot_) *slot_ = before_ + added_;
  }

 private:
  static_assert(kClasses == 4);
  static constexpr int kLanesPerClass = kWarp / kClasses;

  static __device__ __forceinline__ int own_sum() { return lane_index() % kLanesPerClass; }

  A* slot_ = nullptr;
  A before_ = 0, added_ = 0;
};

template <class Group, class A, class Pixels>
__device__ __forceinline__ void add_softmaxes(const DeviceProblem<A>& problem, const Pixels& pixels,
                                              A* warp_sums, int64_t& wrong) {
  Softmax<A> softmax[kPixels];
  take_softmax<Group, false>(problem, pixels, softmax, wrong);
  A scales[kPixels], losses[kPixels];
  for_pixels(
      [&](int i) { scales[i] = softmax[i].scale(), losses[i] = softmax[i].loss(problem.options); });
  for_class_groups(problem.logits, [&](int first, int count) {
    const Group group(problem.logits.values, pixels, first, count);
    GroupSums<A> sums(warp_sums, first, count);
    for_pixels([&](int i) {
      unrolled<kClasses>(kClasses, [&](int j) {
        const A e = softmax_exp(group.at(pixels, j, i) - softmax[i].largest);
        const A p = softmax[i].label == kIgnored ? A(0) : e * scales[i];
        add_softmax(problem.options, first + j, softmax[i].label, p, losses[i], sums.values[j]);
      });
    });
    sums.reduce(kIntersection), sums.reduce(kPredicted), sums.reduce(kTarget, kWeight);
    if (problem.with_loss) sums.reduce(kLoss);
    sums.write();
  });
}

template <class Group, class A, class Pixels>
__device__ __forceinline__ void add_sigmoids(const DeviceProblem<A>& problem, const Pixels& pixels,
                                             A* warp_sums, int64_t& wrong) {
  SigmoidTargets<typename Group::Element> targets;
  for_class_groups(problem.logits, [&](int first, int count) {
    const Group group(problem.logits.values, pixels, first, count);
    GroupSums<A> sums(warp_sums, first, count);
    targets.read(problem, pixels, first, count, wrong);
    unrolled<kClasses>(count, [&](int j) {
      const auto sigmoids = targets.sigmoids(problem.options, group, pixels, first, j);
      if (problem.options.with_overlap) sigmoids.add_overlap(sums.values[j]);
      if (!problem.with_loss) return;
      A weights[kPixels], losses[kPixels];
      targets.read_weights(problem, pixels, first + j, weights);
      sigmoids.add_loss(pos_weight_of<A>(problem, first + j), weights, sums.values[j], losses);
      if (A* const unsummed = static_cast<A*>(problem.losses.data)) {
        in_channel(pixels, problem.losses, first + j).write(unsummed, losses);
      }
    });
    if (problem.options.with_overlap)
      sums.reduce(kIntersection), sums.reduce(kPredicted), sums.reduce(kTarget);
    if (problem.with_loss) sums.reduce(kLoss), sums.reduce(kWeight);
    sums.write();
  });
}

// The blocks of one row of the grid share an image.
template <class Group, bool kSoftmax, class A = typename Group::A>
__global__ void __launch_bounds__(kSweepThreads, kBlocksPerSm<Group, kSoftmax>)
    sweep(const __grid_constant__ Params<A> params) {
  using Pixels = typename Group::Pixels;
  const DeviceProblem<A>& problem = params.problem;
  const int count = problem.logits.classes() * kSums;
  int64_t wrong = -1;
  for (int64_t n = blockIdx.y; n < problem.logits.values.size[0]; n += gridDim.y) {
    A* warp_sums = params.partials;
    if (warp_sums) {
      warp_sums += ((n * gridDim.x + blockIdx.x) * kWarps + warp_index()) * count;
      for (int i = lane_index(); i < count; i += kWarp) warp_sums[i] = 0;
      __syncwarp();
    }
    Logits image = problem.logits;
    image.values.data = image.values.at<typename Group::Element>(n), image.values.size[0] = 1;
    Pixels::for_each(image, [&](Pixels pixels) {
      pixels.n = n;
      if constexpr (kSoftmax) {
        add_softmaxes<Group>(problem, pixels, warp_sums, wrong);
      } else {
        add_sigmoids<Group>(problem, pixels, warp_sums, wrong);
      }
    });
  }
  // Only a warp's lowest lane reports, as in `report_first`.
  const unsigned lanes = __ballot_sync(kAllLanes, wrong >= 0);
  if ((lanes & -lanes) == 1u << lane_index()) report(params.latch, wrong_target(problem, wrong));
}

template <class A>
struct TotalParams {
  const A* partials;  // [image][row][sum].
  A* totals;          // [image][sum].
  int64_t images, rows, sums;
};

constexpr int kMaxTotalThreads = 1024, kRowsInFlight = 4;

// A block adds up one sum of one image.
template <class A>
__global__ void __launch_bounds__(kMaxTotalThreads)
    add_warps(const __grid_constant__ TotalParams<A> params) {
  for (int64_t n = blockIdx.y; n < params.images; n += gridDim.y) {
    const A* const column = params.partials + n * params.rows * params.sums + blockIdx.x;
    double total = 0;
    for (int row = threadIdx.x; row < params.rows; row += kRowsInFlight * blockDim.x) {
      A values[kRowsInFlight] = {};
      const int count = ceil_div(int(params.rows) - row, blockDim.x);
      Elements{row * params.sums, blockDim.x * params.sums, count}.read<A>(column, values);
      for (const A value : values) total += value;
    }
    total = block_sum(total);
    if (threadIdx.x == 0) params.totals[n * params.sums + blockIdx.x] = A(total);
  }
}

template <class Group, class A = typename Group::A>
void run(const Problem& problem, Context& context) {
  const Problem split = with_split_plane(problem);
  const int64_t images = problem.logits.values.size[0];
  const int64_t tasks = Group::Pixels::tasks(split.logits) / images;
  const int wave = kSms * (problem.softmax ? kH100Blocks<Group, true> : kH100Blocks<Group, false>);
  const int64_t blocks = std::clamp<int64_t>(wave / images, 1, tasks);
  // The parts of a split plane are further rows of partial sums.
  const int64_t rows = blocks * kWarps * split.logits.classes() / problem.logits.classes();
  const int64_t sums = int64_t(problem.logits.classes()) * kSums;
  A* const partials = problem.sums.data ? context.scratch<A>(images * rows * sums) : nullptr;
  launch(context, problem.softmax ? sweep<Group, true> : sweep<Group, false>, blocks, images,
         kSweepThreads, Group::kSharedBytes,
         Params<A>{DeviceProblem<A>(split), partials, context.latch});
  if (!partials) return;
  const int64_t threads = ceil_div(rows, kRowsInFlight * kWarp) * kWarp;
  launch(context, add_warps<A>, sums, images, int(std::min<int64_t>(threads, kMaxTotalThreads)),
         kBlockSumBytes, TotalParams<A>{partials, problem.sums.at<A>(), images, rows, sums});
}

}  // namespace

void clear(void* data, int64_t bytes, Context& context) { fill_bytes(context, data, 0, bytes); }

void forward(const Problem& problem, Context& context) {
  dispatch_float(problem.logits.values.dtype, [&]<class T>() {
    if (problem.logits.resized) return run<ResizedGroup<T>>(problem, context);
    run<FlatGroup<T>>(problem, context);
  });
}

}  // namespace pyops::class_sums
