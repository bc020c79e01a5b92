// The sums and the gradient of one buffered tile, with pixels on the lanes.
#include "class_sums/cpu_tiles.h"
#include "class_sums/math.h"

namespace pyops::class_sums {
namespace {

using namespace cpu;

int element_bytes(DType dtype) {
  if (dtype >= DType::Bool) return dispatch_integer(dtype, [](auto zero) { return sizeof(zero); });
  return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

View channel_of(View map, int c) {
  map.data = static_cast<char*>(map.data) + c * map.stride[1] * element_bytes(map.dtype);
  return map;
}

// Prefetches a map's next flat tile while the arithmetic of this one runs. Resized logits are small
// and their targets are read in long rows, so for those it asks for one line again and again.
class NextTile {
 public:
  template <class A>
  NextTile(const Problem& problem, const View& map, const Tile<A>& tile)
      : data_(static_cast<const char*>(map.data)) {
    if (problem.logits.resized) return;
    const int64_t bytes = element_bytes(map.dtype);
    start_ = (tile.n * map.stride[0] + (tile.x + tile.columns) * map.stride[3]) * bytes;
    per_vector_ = kLanes<A> * bytes;
    per_class_ = map.stride[1] == 1 ? tile.vectors() * per_vector_ : map.stride[1] * bytes;
  }

  PYOPS_INLINE void fetch(int c, int vector) const {
    const int64_t offset = start_ + c * per_class_ + vector * per_vector_;
    prefetch(data_, offset);
    if (per_vector_ > 64) prefetch(data_, offset + 64);
  }

 private:
  const char* data_;
  int64_t start_ = 0, per_class_ = 0, per_vector_ = 0;
};

// A tile's values from one channel of a map.
template <class A>
struct Values {
  alignas(64) A data[kTilePixels];

  PYOPS_INLINE Vec<A> operator[](int vector) const { return load(data + vector * kLanes<A>); }
  PYOPS_INLINE void set(int vector, Vec<A> value) { store(data + vector * kLanes<A>, value); }
};

// Reads the labels of channel c, and reports the first that is wrong. The padding is kIgnored.
template <class A>
[[gnu::noinline]] void read_labels(const Problem& problem, const Tile<A>& tile, int c, Latch* latch,
                                   Values<A>& labels) {
  const Options<A> options(problem);
  tile.read(channel_of(problem.target, c), labels.data);
  const int vectors = tile.vectors();
  if (options.keeps_probabilities && tile.columns % kLanes<A> == 0) {
    Integers<A> is_special{};
    for (int v = 0; v < vectors; ++v) {
      is_special |= ~((labels[v] >= 0) & (labels[v] <= 1));
    }
    if (!any(is_special)) return;
  }
  Vec<A> total{};
  tile.for_each_vector([&](int v, int64_t, int64_t, int count) {
    Vec<A> label = options.label_of(labels[v]);
    if (count < kLanes<A>) label = lane_numbers<A>() < A(count) ? label : broadcast(A(kIgnored));
    labels.set(v, label);
    total += label;
  });
  if (!latch || !any(total != total)) return;
  int entry = 0;
  while (!std::isnan(labels.data[entry])) ++entry;
  const int padded = tile.vectors_per_row() * kLanes<A>;
  const int64_t* size = problem.target.size;
  const int64_t line = (tile.n * size[1] + c) * size[2] + tile.y + entry / padded;
  report(latch, wrong_target(problem, line * size[3] + tile.x + entry % padded));
}

// Calls f(c, labels, weights) for each class. The weights are 1 if the problem has none.
template <class A, class F>
PYOPS_INLINE void for_each_channel(const Problem& problem, const Tile<A>& tile, Latch* latch, F f) {
  Values<A> labels, weights;
  if (!problem.pixel_weight.data) std::fill_n(weights.data, tile.vectors() * kLanes<A>, A(1));
  for (int c = 0; c < problem.logits.classes(); ++c) {
    if (c < problem.target.size[1]) read_labels(problem, tile, c, latch, labels);
    if (c < problem.pixel_weight.size[1]) {
      tile.read(channel_of(problem.pixel_weight, c), weights.data);
    }
    f(c, labels, weights);
  }
}

template <class A>
PYOPS_INLINE void add_to_class(int c, const Vec<A> (&tile_sums)[kSums], A* sums) {
  PYOPS_UNROLL
  for (int k = 0; k < kSums; ++k) {
    A* const sum = sums + (c * kSums + k) * kLanes<A>;
    store(sum, load(sum) + tile_sums[k]);
  }
}

template <class A>
PYOPS_FLATTEN void add_sigmoids(const Problem& problem, const Tile<A>& tile, const Buffer<A> buffer,
                                A* sums, Latch* latch) {
  const Options<A> options(problem);
  const NextTile next_logits(problem, problem.logits.values, tile);
  const NextTile next_targets(problem, problem.target, tile);
  for_each_channel(problem, tile, latch, [&](int c, const auto& labels, const auto& weights) {
    const A pos_weight = pos_weight_of<A>(problem, c);
    Vec<A> tile_sums[kSums] = {};
    for (int v = 0, vectors = tile.vectors(); v < vectors; ++v) {
      next_logits.fetch(c, v), next_targets.fetch(c, v);
      const Sigmoids<Vec<A>> sigmoid(options, c, {load(buffer.at(c, v))}, {labels[v]});
      if (options.with_overlap) sigmoid.add_overlap(tile_sums);
      if (options.with_loss) {
        Vec<A> loss[1];
        sigmoid.add_loss(pos_weight, {weights[v]}, tile_sums, loss);
        store(buffer.at(c, v), loss[0]);
      }
    }
    add_to_class(c, tile_sums, sums);
  });
}

template <class A>
PYOPS_FLATTEN void differentiate_sigmoids(const Problem& problem, const Tile<A>& tile,
                                          const Buffer<A> buffer) {
  const Options<A> options(problem);
  const NextTile next_logits(problem, problem.logits.values, tile);
  const NextTile next_targets(problem, problem.target, tile);
  const bool is_summed = problem.sums.data;
  for_each_channel(problem, tile, nullptr, [&](int c, const auto& labels, const auto& weights) {
    const auto upstream = Upstream<A>::of(problem, tile.n, c);
    Values<A> of_losses;
    if (!is_summed) tile.read(channel_of(problem.losses, c), of_losses.data);
    for (int v = 0, vectors = tile.vectors(); v < vectors; ++v) {
      next_logits.fetch(c, v), next_targets.fetch(c, v);
      const Sigmoids<Vec<A>> sigmoid(options, c, {load(buffer.at(c, v))}, {labels[v]});
      const Vec<A> weight = is_summed ? weights[v] : weights[v] * of_losses[v];
      Vec<A> gradient[1];
      sigmoid.differentiate(upstream, {weight}, gradient);
      store(buffer.at(c, v), gradient[0]);
    }
  });
}

// Takes the softmax of one vector of pixels, and replaces its logits with exp(logit - largest), or
// 0 where it is ignored. It calls visit(c, is_target, exponential) for each class.
template <class A, class Visit>
PYOPS_INLINE Softmax<Vec<A>> exponentiate(const Buffer<A> buffer, int classes, int v, Vec<A> label,
                                          const NextTile& next_logits, Visit visit) {
  using V = Vec<A>;
  // Two maxima hide the latency of the comparison. They are finite, so that -inf adds 0, not NaN.
  V even = broadcast(std::numeric_limits<A>::lowest());
  V odd = running_max(even, load(buffer.at(classes - 1, v)));
  for (int c = 0; c + 1 < classes; c += 2) {
    even = running_max(even, load(buffer.at(c, v)));
    odd = running_max(odd, load(buffer.at(c + 1, v)));
  }
  Softmax<V> softmax{label, running_max(even, odd), V{}, V{}, V{}};
  V class_number{};
  for (int c = 0; c < classes; ++c, class_number += 1) {
    next_logits.fetch(c, v);
    const V logit = load(buffer.at(c, v)), exponential = softmax_exp(logit - softmax.largest);
    const auto is_target = label == class_number;
    softmax.target_logit = is_target ? logit : softmax.target_logit;
    softmax.sum += exponential;
    visit(c, is_target, exponential);
    store(buffer.at(c, v), label == kIgnored ? V{} : exponential);
  }
  return softmax;
}

template <class A>
PYOPS_FLATTEN void add_softmaxes(const Problem& problem, const Tile<A>& tile,
                                 const Buffer<A> buffer, A* sums, Latch* latch) {
  const Options<A> options(problem);
  const NextTile next_logits(problem, problem.logits.values, tile);
  const NextTile next_targets(problem, problem.target, tile);
  const int classes = problem.logits.classes(), vectors = tile.vectors();
  Values<A> labels, scales, losses;
  read_labels(problem, tile, 0, latch, labels);
  for (int v = 0; v < vectors; ++v) {
    next_targets.fetch(0, v);
    const auto softmax = exponentiate(buffer, classes, v, labels[v], next_logits, [](auto...) {});
    scales.set(v, softmax.scale()), losses.set(v, softmax.loss(options));
  }
  for (int c = 0; c < classes; ++c) {
    Vec<A> tile_sums[kSums] = {};
    for (int v = 0; v < vectors; ++v) {
      add_softmax(options, c, labels[v], load(buffer.at(c, v)) * scales[v], losses[v], tile_sums);
    }
    tile_sums[kWeight] = tile_sums[kTarget];
    add_to_class(c, tile_sums, sums);
  }
}

template <class A>
PYOPS_FLATTEN void differentiate_softmaxes(const Problem& problem, const Tile<A>& tile,
                                           const Buffer<A> buffer) {
  using V = Vec<A>;
  const Options<A> options(problem);
  const NextTile next_logits(problem, problem.logits.values, tile);
  const NextTile next_targets(problem, problem.target, tile);
  const int classes = problem.logits.classes(), vectors = tile.vectors();
  const Matrix<const A> upstream{problem.sums.at<A>(tile.n), kSums, 1};
  Values<A> labels, scales, offsets, target_terms;
  read_labels(problem, tile, 0, nullptr, labels);
  for (int v = 0; v < vectors; ++v) {
    next_targets.fetch(0, v);
    V upstream_sum{}, of_intersection{}, of_loss{};
    auto softmax = exponentiate(
        buffer, classes, v, labels[v], next_logits, [&](int c, auto is_target, V exponential) {
          const V term = options.squared ? exponential * exponential : exponential;
          upstream_sum = multiply_add(broadcast(*upstream.at(c, kPredicted)), term, upstream_sum);
          const V intersection = broadcast(*upstream.at(c, kIntersection));
          const V loss = broadcast(*upstream.at(c, kLoss));
          of_intersection = is_target ? intersection : of_intersection;
          of_loss = is_target ? loss : of_loss;
        });
    softmax.upstream_sum = upstream_sum;
    const auto gradient = SoftmaxGradient<V>::of(options, softmax, of_intersection, of_loss);
    scales.set(v, softmax.scale());
    offsets.set(v, gradient.offset), target_terms.set(v, gradient.target_term);
  }
  for (int c = 0; c < classes; ++c) {
    const A of_predicted = *upstream.at(c, kPredicted);
    for (int v = 0; v < vectors; ++v) {
      const SoftmaxGradient<V> gradient{labels[v], offsets[v], target_terms[v]};
      const V value = gradient.at(options, c, load(buffer.at(c, v)) * scales[v], of_predicted);
      store(buffer.at(c, v), gradient.label == kIgnored ? V{} : value);
    }
  }
}

}  // namespace

template <class A>
void add_tile(const Problem& problem, const Tile<A>& tile, Buffer<A> buffer, A* sums,
              Latch* latch) {
  (problem.softmax ? add_softmaxes<A> : add_sigmoids<A>)(problem, tile, buffer, sums, latch);
}

template <class A>
void differentiate_tile(const Problem& problem, const Tile<A>& tile, Buffer<A> buffer) {
  (problem.softmax ? differentiate_softmaxes<A> : differentiate_sigmoids<A>)(problem, tile, buffer);
}

template void add_tile(const Problem&, const Tile<float>&, Buffer<float>, float*, Latch*);
template void add_tile(const Problem&, const Tile<double>&, Buffer<double>, double*, Latch*);
template void differentiate_tile(const Problem&, const Tile<float>&, Buffer<float>);
template void differentiate_tile(const Problem&, const Tile<double>&, Buffer<double>);

}  // namespace pyops::class_sums
