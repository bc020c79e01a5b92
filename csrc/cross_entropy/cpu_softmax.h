// The softmax of logits that are not resized, and on request their gradient, with pixels on the
// lanes. A few vectors of pixels are held in the cache with all their classes. Their maxima are
// then known before any exponential is taken, and the gradient can use the same exponentials.
#pragma once

#include "cross_entropy/cpu_pixels.h"

namespace pyops::cross_entropy {

// The vectors of pixels processed together: as many as have accumulators that fit in registers.
// More would read longer runs of each plane, but spill.
constexpr int kGroupVectors = 4;

// A vector of pixels for each of some classes.
template <class T>
struct ClassRows {
  T* data;
  int64_t stride;

  PYOPS_INLINE T* at(int c, int vector) const {
    return data + (c * stride + vector * cpu::kLanes<Acc<std::remove_const_t<T>>>);
  }
};

// Takes the softmax of N vectors of pixels, from the tile's vector `first` on, and leaves
// exp(logit - largest) in `buffer`. Meanwhile it prefetches as many logits, from `ahead` elements
// after the start of `prefetched` on.
template <int N, class From, class T, class A>
PYOPS_INLINE void exponentiate(const Problem& problem, const Targets<A>& targets, int first,
                               ClassRows<const From> logits, ClassRows<A> buffer,
                               Softmax<cpu::Vec<A>>* softmax, ClassRows<const T> prefetched,
                               int64_t ahead) {
  using V = cpu::Vec<A>;
  const Weighting<A> weighting(problem);
  const int classes = problem.logits.classes();
  V label[N], largest[N], sum[N] = {}, target_logit[N] = {};
  PYOPS_UNROLL
  for (int v = 0; v < N; ++v) {
    label[v] = targets.label(first + v), largest[v] = softmax[first + v].largest;
  }
  for (int c = 0; c < classes; ++c) {
    PYOPS_UNROLL
    for (int v = 0; v < N; ++v) {
      const V logit = cpu::load(logits.at(c, v));
      largest[v] = running_max(largest[v], logit);
      cpu::store(buffer.at(c, v), logit);
    }
  }
  for (int v = 0; v < N && weighting.smoothing_per_class != 0; ++v) {
    V smoothing_sum{};
    A weight_sum = 0;
    for (int c = 0; c < classes; ++c) {
      const V below_max = largest[v] - cpu::load(buffer.at(c, v));
      smoothing_sum = cpu::multiply_add(cpu::broadcast(weighting.of(c)), below_max, smoothing_sum);
      weight_sum += weighting.of(c);
    }
    softmax[first + v].smoothing_sum = smoothing_sum, softmax[first + v].weight_sum = weight_sum;
  }
  for (int c = 0; c < classes; ++c) {
    PYOPS_UNROLL
    for (int v = 0; v < N; ++v) {
      cpu::prefetch(prefetched.data, ahead + c * prefetched.stride + v * cpu::kLanes<A>);
      const V logit = cpu::load(buffer.at(c, v));
      const V exponential = softmax_exp(logit - largest[v]);
      target_logit[v] = label[v] == A(c) ? logit : target_logit[v];
      sum[v] += exponential;
      cpu::store(buffer.at(c, v), exponential);
    }
  }
  PYOPS_UNROLL
  for (int v = 0; v < N; ++v) {
    Softmax<V>& result = softmax[first + v];
    result.largest = largest[v], result.sum = sum[v], result.target_logit = target_logit[v];
  }
}

// Calls write(c, vector, gradient) for each exponential that `exponentiate` left in `buffer`.
template <int N, class A, class Write>
PYOPS_INLINE void differentiate(const Problem& problem, const Targets<A>& targets, int first,
                                ClassRows<A> buffer, const Softmax<cpu::Vec<A>>* softmax,
                                Write write) {
  using V = cpu::Vec<A>;
  const Weighting<A> weighting(problem);
  Gradient<V> gradients[N];
  PYOPS_UNROLL
  for (int v = 0; v < N; ++v) {
    gradients[v] = unit_gradient(problem, targets[first + v], softmax[first + v]);
  }
  for (int c = 0, classes = problem.logits.classes(); c < classes; ++c) {
    const auto weight = [&] { return splat<V>(weighting.of(c)); };
    PYOPS_UNROLL
    for (int v = 0; v < N; ++v) {
      const V exponential = cpu::load(buffer.at(c, v));
      write(c, v, gradients[v].from_exponential(splat<V>(A(c)), weight, exponential, weighting));
    }
  }
}

// Computes a tile's softmax one strip of pixels at a time, in a buffer for each worker.
template <class T>
class TileSoftmax {
  using A = Acc<T>;
  using V = cpu::Vec<A>;
  static constexpr int L = cpu::kLanes<A>;

 public:
  TileSoftmax(const Problem& problem, const cpu::Tasks& tasks, Context& context)
      : problem_(problem),
        vectors_(vectors_per_copy(problem.logits)),
        memory_(context, tasks, int64_t(problem.logits.classes()) * vectors_ * L) {}

  // Completes softmax[v] for each of the tile's vectors, and writes the gradient if there is one.
  void reduce(const cpu::Tile<A>& tile, const Targets<A>& targets, int worker,
              Softmax<V>* softmax) const {
    const View &logits = problem_.logits.values, &gradient = problem_.gradient;
    const bool planar = logits.stride[3] == 1 && (!gradient.data || gradient.stride[3] == 1);
    const int direct_vectors = planar ? tile.columns / (kGroupVectors * L) * kGroupVectors : 0;
    cpu::Prefetcher next_labels = tile.next_labels(problem_.target.values);
    reduce_planes(tile, targets, direct_vectors, memory_[worker], softmax, next_labels);
    for (int first = direct_vectors; first < tile.vectors(); first += vectors_) {
      const Range strip{first, std::min(first + vectors_, tile.vectors())};
      reduce_copy(tile, targets, strip, memory_[worker], softmax, next_labels);
    }
  }

 private:
  static constexpr int kCopiedBytes = 16 << 10;  // A copied strip stays in the L1 cache.
  static constexpr int kPixelsAhead = 256;

  static int vectors_per_copy(const Logits& logits) {
    const int groups = kCopiedBytes / (kGroupVectors * cpu::kVectorBytes) / logits.classes();
    const int64_t needed = std::min<int64_t>(ceil_div(logits.width, L), cpu::kTileVectors<A>);
    return int(std::min<int64_t>(std::max(groups, 1) * kGroupVectors, needed));
  }

  // The fast path for planar logits: reads the tile's first `vectors` in place, and writes their
  // gradient directly.
  [[gnu::noinline]] PYOPS_FLATTEN void reduce_planes(const cpu::Tile<A>& tile,
                                                     const Targets<A>& targets, int vectors,
                                                     A* memory, Softmax<V>* softmax,
                                                     cpu::Prefetcher& next_labels) const {
    const View &logits = problem_.logits.values, &gradient = problem_.gradient;
    const ClassRows<A> buffer{memory, kGroupVectors * L};
    const bool non_temporal = is_streamed<T>(problem_.logits);
    for (int first = 0; first < vectors; first += kGroupVectors) {
      for (int v = 0; v < kGroupVectors; ++v) next_labels.step();
      const int64_t x = tile.x + first * L;
      const ClassRows<const T> source{logits.at<T>(tile.n, 0, 0, x), logits.stride[1]};
      exponentiate<kGroupVectors>(problem_, targets, first, source, buffer, softmax, source,
                                  kPixelsAhead);
      if (!gradient.data) continue;
      const ClassRows<T> target{gradient.at<T>(tile.n, 0, 0, x), gradient.stride[1]};
      differentiate<kGroupVectors>(
          problem_, targets, first, buffer, softmax, [&](int c, int v, V value) {
            non_temporal ? cpu::stream(target.at(c, v), value) : cpu::store(target.at(c, v), value);
          });
    }
    if (non_temporal && gradient.data) cpu::finish_streams();
  }

  // The general path, for any layout and for the last pixels of a plane. It works on a planar copy.
  void reduce_copy(const cpu::Tile<A>& tile, const Targets<A>& targets, Range strip, A* memory,
                   Softmax<V>* softmax, cpu::Prefetcher& next_labels) const {
    const View &logits = problem_.logits.values, &gradient = problem_.gradient;
    const int classes = problem_.logits.classes(), padded = strip.size() * L;
    const int pixels = std::min(tile.columns - strip.begin * L, padded);
    const int64_t x = tile.x + strip.begin * L;
    const T* const source = logits.at<T>(tile.n, 0, 0, x);
    cpu::copy_matrix<T, A>({source, logits.stride[1], logits.stride[3]}, {memory, padded, 1},
                           classes, pixels, padded);
    for (int v = 0; v < strip.size(); ++v) next_labels.step();
    for (int first = strip.begin; first < strip.end;) {
      const int offset = (first - strip.begin) * L;
      const ClassRows<A> buffer{memory + offset, padded};
      const int64_t ahead = (offset + padded) * logits.stride[3];
      const bool is_full_group = strip.end - first >= kGroupVectors;
      is_full_group ? reduce_buffered<kGroupVectors>(targets, first, buffer, softmax, source, ahead)
                    : reduce_buffered<1>(targets, first, buffer, softmax, source, ahead);
      first += is_full_group ? kGroupVectors : 1;
    }
    if (!gradient.data) return;
    const cpu::Matrix<T> target{gradient.at<T>(tile.n, 0, 0, x), gradient.stride[1],
                                gradient.stride[3]};
    cpu::copy_matrix<A, T>({memory, padded, 1}, target, classes, pixels, pixels);
  }

  // Computes the softmax of N vectors of copied logits, and replaces them with their gradient if
  // one is wanted. Meanwhile it prefetches as many channels-last logits, from `ahead` elements
  // after `source` on.
  template <int N>
  [[gnu::noinline]] PYOPS_FLATTEN void reduce_buffered(const Targets<A>& targets, int first,
                                                       ClassRows<A> buffer, Softmax<V>* softmax,
                                                       const T* source, int64_t ahead) const {
    const ClassRows<const A> logits{buffer.data, buffer.stride};
    exponentiate<N>(problem_, targets, first, logits, buffer, softmax,
                    ClassRows<const T>{source, N * L}, ahead);
    if (!problem_.gradient.data) return;
    differentiate<N>(problem_, targets, first, buffer, softmax,
                     [&](int c, int v, V value) { cpu::store(buffer.at(c, v), value); });
  }

  const Problem& problem_;
  int vectors_;  // The vectors in a copied strip.
  cpu::PerWorker<A> memory_;
};

}  // namespace pyops::cross_entropy
