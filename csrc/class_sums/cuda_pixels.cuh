// What the CUDA kernels read and write for a thread's pixels. They walk as the cross-entropy's
// sweep does, but every layout takes kClasses classes of all the thread's pixels at a time.
#pragma once

#include "class_sums/math.h"
#include "common/cuda/logits.cuh"

namespace pyops::class_sums {

using cuda::kPixels;
using cuda::kWarp;

constexpr int kClasses = 4;
constexpr int kWarps = cuda::kSweepThreads / kWarp;

// A Problem, with the values that the host computes once for all threads.
template <class A>
struct DeviceProblem : Problem {
  Options<A> options;

  explicit DeviceProblem(const Problem& problem) : Problem(problem), options(problem) {}
};

// With one class a thread would have too few loads in flight. So if the plane divides evenly, its
// parts become kClasses classes with the same parameters. Flat indices stay as they were.
inline Problem with_split_plane(Problem problem) {
  Logits& logits = problem.logits;
  if (logits.classes() > 1 || logits.resized || logits.width % kClasses != 0) return problem;
  logits.width /= kClasses;
  for (View* map : {&logits.values, &problem.target, &problem.pixel_weight, &problem.losses,
                    &problem.gradient}) {
    map->size[1] = kClasses, map->size[3] = logits.width;
    map->stride[1] = logits.width * map->stride[3];
  }
  problem.pos_weight.stride[0] = problem.sums.stride[1] = 0;
  return problem;
}

// Calls f(first, count) for each group of classes.
template <class F>
__device__ __forceinline__ void for_class_groups(const Logits& logits, F f) {
#pragma unroll 1
  for (int first = 0; first < logits.classes(); first += kClasses) {
    f(first, std::min(logits.classes() - first, int(kClasses)));
  }
}

// Calls f(zero) with a zero of a map's type, which Problem limits to these.
template <class T, class F>
__device__ __forceinline__ void dispatch_map(const View& map, F f) {
  if (map.dtype == DType::Int64) return f(int64_t());
  if (map.dtype >= DType::Bool) return f(uint8_t());
  if (sizeof(T) == 2 && map.dtype != DType::Float32) return f(T());
  f(Acc<T>());
}

template <class Pixels>
__device__ __forceinline__ cuda::Elements in_channel(const Pixels& pixels, const View& map, int c) {
  cuda::Elements elements = pixels.in(map);
  elements.first += c * map.stride[1];
  return elements;
}

// Calls f(j, plane, elements) for `count` channels from `first` on, where `elements` are the
// pixels' places in `plane`. In the usual case those are known at compile time.
template <class Stored, int N, class Pixels, class F>
__device__ __forceinline__ void for_planes(const View& map, const Pixels& pixels, int first,
                                           int count, F f) {
  const cuda::Elements start = in_channel(pixels, map, first);
  const auto visit = [&](int planes, cuda::Elements elements) {
    Stored* plane = static_cast<Stored*>(map.data) + start.first;
    cuda::unrolled<N>(N, [&](int j) {
      if (j < planes) f(j, plane, elements);
      plane += map.stride[1];
    });
  };
  if constexpr (std::is_base_of_v<cuda::PixelRun<0, kWarp>, Pixels>) {
    if (map.stride[3] == 1 && pixels.warp_count == Pixels::kWarpPixels) {
      return visit(count, {0, kWarp, kPixels});
    }
  }
  visit(count, {0, start.step, start.count});
}

// Reads `count` channels of a map from `first` on. Other entries become 0.
template <class T, int N, class Pixels>
__device__ __forceinline__ void read_map(const View& map, const Pixels& pixels, int first,
                                         int count, Acc<T> (&values)[N][kPixels]) {
  dispatch_map<T>(map, [&](auto zero) {
    using Stored = decltype(zero);
    // Nothing is converted until all the loads are in flight.
    Stored stored[N][kPixels] = {};
    for_planes<Stored, N>(map, pixels, first, count, [&](int j, Stored* plane, cuda::Elements at) {
      at.read<Stored>(plane, stored[j]);
    });
    cuda::unrolled<N>(
        N, [&](int j) { cuda::for_pixels([&](int i) { values[j][i] = Acc<T>(stored[j][i]); }); });
  });
}

// Turns the targets of channel c into labels, and pixels past the run's end into ignored ones.
// `wrong` becomes the flat index of a wrong target, if it was negative.
template <class A, class Pixels>
__device__ __forceinline__ void to_labels(const DeviceProblem<A>& problem, const Pixels& pixels,
                                          int c, A (&labels)[kPixels], int64_t& wrong) {
  A total = 0;
  cuda::for_pixels([&](int i) {
    const A label = problem.options.label_of(labels[i]);
    labels[i] = i < pixels.count ? label : A(kIgnored);
    total += labels[i];
  });
  if (total == total || wrong >= 0) return;
  int first = 0;
  cuda::for_pixels([&](int i) { first = first == i && labels[i] == labels[i] ? i + 1 : first; });
  const int64_t planes_before = pixels.n * (problem.target.size[1] - 1) + c;
  wrong = pixels.flat(problem.logits)[first] +
          planes_before * problem.logits.height * problem.logits.width;
}

// A group of logits that are not resized. Classes past the last are -inf.
template <class T>
struct FlatGroup {
  using Element = T;
  using A = Acc<T>;
  using Pixels = cuda::PlanarPixels<T>;
  using Stage = T[kClasses][kWarp * kPixels + 8];  // Padded against bank conflicts.
  static constexpr int kSharedBytes = kWarps * sizeof(Stage);
  static constexpr bool kIsResized = false;

  T values[kClasses][kPixels];

  __device__ __forceinline__ FlatGroup(const View& map, const Pixels& pixels, int first,
                                       int count) {
    for_each([&](int j, int i) { values[j][i] = T(-kInfinity<A>); });
    if (is_transposed(map)) {
      for_own_elements(map, pixels, first, count,
                       [&](int j, int i, const T* element) { values[j][i] = *element; });
      transpose<true>();
      return;
    }
    for_planes<T, kClasses>(map, pixels, first, count, [&](int j, T* plane, cuda::Elements at) {
      at.read<T>(plane, values[j]);
    });
  }

  __device__ __forceinline__ A at(const Pixels&, int j, int i) const { return A(values[j][i]); }

  // Writes the values to a map of T, and leaves them in no useful order.
  __device__ __forceinline__ void write(const View& map, const Pixels& pixels, int first,
                                        int count) {
    if (is_transposed(map)) {
      transpose<false>();
      return for_own_elements(map, pixels, first, count,
                              [&](int j, int i, T* element) { *element = values[j][i]; });
    }
    for_planes<T, kClasses>(map, pixels, first, count, [&](int j, T* plane, cuda::Elements at) {
      at.write(plane, values[j]);
    });
  }

 private:
  // In a channels-last map, kClasses neighbouring lanes access one pixel, so that they coalesce.
  static constexpr int kPixelsPerAccess = kWarp / kClasses;

  static __device__ __forceinline__ bool is_transposed(const View& map) {
    return map.stride[1] == 1 && map.size[1] > 2;
  }

  template <class F>
  static __device__ __forceinline__ void for_each(F f) {
    cuda::unrolled<kClasses>(kClasses, [&](int j) { cuda::for_pixels([&](int i) { f(j, i); }); });
  }

  // The pixel, within the warp's, that this lane accesses through values[j][i].
  static __device__ __forceinline__ int own_pixel(int j, int i) {
    return (j * kPixels + i) * kPixelsPerAccess + cuda::lane_index() / kClasses;
  }

  template <class F>
  static __device__ __forceinline__ void for_own_elements(const View& map, const Pixels& pixels,
                                                          int first, int count, F f) {
    const int lane = cuda::lane_index(), end = lane % kClasses < count ? pixels.warp_count : 0;
    T* element = map.at<T>(pixels.n, first + lane % kClasses, 0, pixels.x - lane + own_pixel(0, 0));
    for_each([&](int j, int i) {
      if (own_pixel(j, i) < end) f(j, i, element);
      element += kPixelsPerAccess * map.stride[3];
    });
  }

  // Changes between the order of the accesses and that of the arithmetic.
  template <bool kToArithmetic>
  __device__ __forceinline__ void transpose() {
    Stage& stage = cuda::shared_memory<Stage>()[cuda::warp_index()];
    const int lane = cuda::lane_index();
    const auto slot = [&](bool for_arithmetic, int j, int i) -> T& {
      return for_arithmetic ? stage[j][i * kWarp + lane] : stage[lane % kClasses][own_pixel(j, i)];
    };
    __syncwarp();  // Lanes may still be reading the last group.
    for_each([&](int j, int i) { slot(!kToArithmetic, j, i) = values[j][i]; });
    __syncwarp();
    for_each([&](int j, int i) { values[j][i] = slot(kToArithmetic, j, i); });
  }
};

// A group of resized logits. Classes past the last are -inf.
template <class T>
struct ResizedGroup {
  using Element = T;
  using A = Acc<T>;
  using Pixels = cuda::ResizedPixels<T>;
  static constexpr int kSharedBytes = 0;
  static constexpr bool kIsResized = true;

  A upper[kClasses], lower[kClasses];

  __device__ __forceinline__ ResizedGroup(const View& map, const Pixels& pixels, int first,
                                          int count) {
    T corners[4][kClasses];  // Upper left, upper right, lower left, lower right.
    cuda::unrolled<4>(4, [&](int k) {
      for (T& corner : corners[k]) corner = T(-kInfinity<A>);
      const int64_t offset = (k < 2 ? 0 : pixels.to_lower) + (k % 2 == 0 ? 0 : pixels.to_right);
      cuda::Elements{first * map.stride[1] + offset, map.stride[1], count}.read<T>(pixels.corner,
                                                                                   corners[k]);
    });
    cuda::unrolled<kClasses>(kClasses, [&](int j) {
      upper[j] = cuda::lerp(A(corners[0][j]), A(corners[1][j]), pixels.x_fraction);
      lower[j] = cuda::lerp(A(corners[2][j]), A(corners[3][j]), pixels.x_fraction);
    });
  }

  __device__ __forceinline__ A at(const Pixels& pixels, int j, int i) const {
    return cuda::lerp(upper[j], lower[j], pixels.y_fractions[i]);
  }
};

// As many blocks as fit an SM of an H100 without spilling registers.
template <class Group, bool kSoftmax>
constexpr int kH100Blocks = sizeof(typename Group::A) == 8   ? 2
                            : kSoftmax || !Group::kIsResized ? 5
                                                             : 4;

// Code for other GPUs takes more registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
template <class Group, bool kSoftmax>
constexpr int kBlocksPerSm = kH100Blocks<Group, kSoftmax>;
#else
template <class Group, bool kSoftmax>
constexpr int kBlocksPerSm = kH100Blocks<Group, kSoftmax> - 1;
#endif

// The labels and weights of a thread's pixels under a sigmoid, one group of classes at a time.
template <class T>
struct SigmoidTargets {
  using A = Acc<T>;

  A labels[kClasses][kPixels];

  // Class indices are the same for every group, and are read with the first.
  template <class Pixels>
  __device__ __forceinline__ void read(const DeviceProblem<A>& problem, const Pixels& pixels,
                                       int first, int count, int64_t& wrong) {
    if (problem.has_indices && first > 0) return;
    const int channels = problem.has_indices ? 1 : count;
    read_map<T>(problem.target, pixels, first, channels, labels);
    // As unsigned integers, negative numbers and NaN are larger than 1.
    using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    Bits largest = 0;
    for (const auto& row : labels) {
      for (const A target : row) largest = std::max(largest, bit_cast<Bits>(target));
    }
    const bool are_probabilities = largest <= bit_cast<Bits>(A(1));
    if (problem.options.keeps_probabilities && are_probabilities && pixels.count == kPixels) return;
    cuda::unrolled<kClasses>(kClasses, [&](int j) {
      if (j < channels) {
        to_labels(problem, pixels, first + j, labels[j], wrong);
      } else {
        cuda::for_pixels([&](int i) { labels[j][i] = labels[0][i]; });
      }
    });
  }

  // The sigmoids of a group's class j.
  template <class Group>
  __device__ __forceinline__ Sigmoids<A, kPixels> sigmoids(const Options<A>& options,
                                                           const Group& group,
                                                           const typename Group::Pixels& pixels,
                                                           int first, int j) const {
    A logits[kPixels];
    cuda::for_pixels([&](int i) { logits[i] = group.at(pixels, j, i); });
    return {options, first + j, logits, labels[j]};
  }

  template <class Pixels>
  static __device__ __forceinline__ void read_weights(const Problem& problem, const Pixels& pixels,
                                                      int c, A (&weights)[kPixels]) {
    for (A& weight : weights) weight = 1;
    if (!problem.pixel_weight.data) return;
    dispatch_map<T>(problem.pixel_weight, [&](auto zero) {
      if constexpr (!std::is_same_v<decltype(zero), int64_t>) {
        in_channel(pixels, problem.pixel_weight, c)
            .template read<decltype(zero)>(problem.pixel_weight.data, weights);
      }
    });
  }
};

// Reads the pixels' labels, and makes one pass over their classes with a running maximum.
template <class Group, bool kForGradient, class A, class Pixels>
__device__ __forceinline__ void take_softmax(const DeviceProblem<A>& problem, const Pixels& pixels,
                                             Softmax<A> (&softmax)[kPixels], int64_t& wrong) {
  A labels[1][kPixels];
  read_map<typename Group::Element>(problem.target, pixels, 0, 1, labels);
  to_labels(problem, pixels, 0, labels[0], wrong);
  cuda::for_pixels([&](int i) {
    // The maximum is finite, so that -inf adds 0, not NaN.
    softmax[i] = {labels[0][i], std::numeric_limits<A>::lowest(), 0, 0, 0};
  });
  for_class_groups(problem.logits, [&](int first, int count) {
    const Group group(problem.logits.values, pixels, first, count);
    A of_predicted[kClasses] = {};
    if constexpr (kForGradient) {
      cuda::unrolled<kClasses>(count, [&](int j) {
        of_predicted[j] = problem.sums.template at<A>(pixels.n)[(first + j) * kSums + kPredicted];
      });
    }
    cuda::for_pixels([&](int i) {
      Softmax<A>& pixel = softmax[i];
      A logits[kClasses], largest = pixel.largest;
      cuda::unrolled<kClasses>(kClasses, [&](int j) {
        logits[j] = group.at(pixels, j, i);
        largest = running_max(largest, logits[j]);
        if (pixel.label == A(first + j)) pixel.target_logit = logits[j];
      });
      const auto term = [&](A e) { return problem.options.squared ? e * e : e; };
      const A rescale = softmax_exp(pixel.largest - largest);
      pixel.largest = largest, pixel.sum *= rescale;
      if (kForGradient) pixel.upstream_sum *= term(rescale);
      cuda::unrolled<kClasses>(kClasses, [&](int j) {
        const A e = softmax_exp(logits[j] - largest);
        pixel.sum += e;
        if (kForGradient) {
          pixel.upstream_sum = multiply_add(of_predicted[j], term(e), pixel.upstream_sum);
        }
      });
    });
  });
}

// The coefficients of a pixel's gradient, after `take_softmax`.
template <class A>
__device__ __forceinline__ SoftmaxGradient<A> gradient_of(const DeviceProblem<A>& problem,
                                                          int64_t n, const Softmax<A>& softmax) {
  const int c = softmax.label >= 0 ? int(softmax.label) : 0;
  const A* const upstream = upstream_sums<A>(problem, n, c);
  return SoftmaxGradient<A>::of(problem.options, softmax, upstream[kIntersection], upstream[kLoss]);
}

}  // namespace pyops::class_sums
