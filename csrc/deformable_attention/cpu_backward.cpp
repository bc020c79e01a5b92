// Backward, in two passes. The points' gradients read the taps, as forward does. The value's
// gradient adds to them, and each of its tasks owns some cells, so nothing is atomic.
#include "deformable_attention/cpu_planes.h"

namespace pyops::deformable_attention {
namespace {

// A contiguous tensor at `data` with the shape and type of `like`.
View gradient_view(const View& like, void* data) {
  const int64_t* size = like.size;
  return {data,
          {size[0], size[1], size[2], size[3]},
          {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1},
          like.dtype};
}

// Each tap's dot product with its query's gradient. Summing one vector's lanes is slow, so a
// point's four products are folded into one vector, and those of many points are transposed and
// added.
template <class A>
struct DotProducts {
  using V = cpu::Vec<A>;
  static constexpr int L = cpu::kLanes<A>;
  static constexpr int kTapsPerVector = std::min(kTaps, L), kPerPoint = kTaps / kTapsPerVector;

  // [points, kPerPoint]. Lane i holds part of the product of the vector's tap i % kTapsPerVector.
  V* parts;

  // Adds the products over kVectors vectors of channels, from `channel` on.
  template <int kVectors, class Planes>
  [[gnu::noinline]] void add(Planes planes, const Batch<A>& shared, int channel) const {
    const Batch<A> batch = shared;  // Stores to `parts` cannot change a local copy.
    V* const target = parts;
    int64_t point = 0;
    for (int query = 0; query < batch.queries; ++query, planes.next_query()) {
      V grad[kVectors];
      batch.load_row(query, channel, grad);
      for (const int64_t end = point + batch.points; point < end; ++point) {
        V products[kTaps];
        PYOPS_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          V values[kVectors];
          planes.load(batch.offsets[tap][point], channel, values);
          products[tap] = grad[0] * values[0];
          PYOPS_UNROLL
          for (int i = 1; i < kVectors; ++i) {
            products[tap] = cpu::multiply_add(grad[i], values[i], products[tap]);
          }
        }
        const auto keep = [&](int index, V folded) {
          V& part = target[point * kPerPoint + index];
          part = channel == 0 ? folded : part + folded;
        };
        if constexpr (kPerPoint == 1) {
          keep(0, fold(fold(products[0], products[2]), fold(products[1], products[3])));
        } else {
          keep(0, fold(products[0], products[1]));
          keep(1, fold(products[2], products[3]));
        }
      }
    }
  }

  // For a vector of points.
  PYOPS_INLINE Taps<V> totals(int64_t point) const {
    V sums[kTaps] = {};
    PYOPS_UNROLL
    for (int index = 0; index < kPerPoint; ++index) {
      V rows[L];
      PYOPS_UNROLL
      for (int i = 0; i < L; ++i) rows[i] = parts[(point + i) * kPerPoint + index];
      cpu::transpose(rows);
      PYOPS_UNROLL
      for (int i = 0; i < L; ++i) sums[index * kTapsPerVector + i % kTapsPerVector] += rows[i];
    }
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // Interleaves one half of each group of kTapsPerVector lanes of two vectors.
  template <int kHalf>
  static constexpr int interleave(int i) {
    const int within = i % kTapsPerVector;
    return i - within + kHalf * kTapsPerVector / 2 + within / 2 + i % 2 * L;
  }

  // Partial sums of `a` on the even lanes, and of `b` on the odd.
  static PYOPS_INLINE V fold(V a, V b) {
    return cpu::shuffle<interleave<0>>(a, b) + cpu::shuffle<interleave<1>>(a, b);
  }
};

// Replaces the batch's locations and weights with their gradients.
template <class A>
[[gnu::noinline]] void differentiate_points(const Batch<A> batch, const DotProducts<A> products) {
  using V = cpu::Vec<A>;
  constexpr int L = cpu::kLanes<A>;
  for (int64_t point = 0; point < int64_t(batch.queries) * batch.points; point += L) {
    const auto at = batch.place(point);
    const PointGradient<V> grad =
        point_gradient(products.totals(point), at.fractions, cpu::load(batch.weights + point),
                       at.height, at.width);
    const V x = at.reaches ? grad.x : V{}, y = at.reaches ? grad.y : V{};
    A* pairs = batch.locations + 2 * point;
    cpu::store(pairs, cpu::shuffle<[](int i) { return i / 2 + i % 2 * L; }>(x, y));
    cpu::store(pairs + L, cpu::shuffle<[](int i) { return (L + i) / 2 + i % 2 * L; }>(x, y));
    cpu::store(batch.weights + point, at.reaches ? grad.weight : V{});
  }
}

template <class A>
void point_gradients(const Problem& problem, Context& context) {
  const auto run = [](const Problem& problem, auto planes, const Batch<A>& batch, A* scratch) {
    const DotProducts<A> products{reinterpret_cast<cpu::Vec<A>*>(scratch)};
    batch.read(problem.output, batch.rows, batch.row_size);
    for_each_channel_run<A>(problem.channels(), [&]<int kVectors>(int channel) {
      products.template add<kVectors>(planes, batch, channel);
    });
    differentiate_points(batch, products);
    if (problem.locations_grad) {
      batch.write(gradient_view(problem.locations, problem.locations_grad), batch.locations,
                  2 * int64_t(batch.points));
    }
    if (problem.weights_grad) {
      batch.write(gradient_view(problem.weights, problem.weights_grad), batch.weights,
                  batch.points);
    }
  };
  for_all_batches<A>(problem, context, DotProducts<A>::kPerPoint * cpu::kLanes<A>, run);
}

// Adds each query's gradient to its taps' sums, for kVectors vectors of channels from `channel` on.
template <int kVectors, class A>
[[gnu::noinline]] void scatter(Planes<A, true> sums, const Batch<A> batch, int channel) {
  using V = cpu::Vec<A>;
  int64_t point = 0;
  for (int query = 0; query < batch.queries; ++query, sums.next_query()) {
    V grad[kVectors];
    batch.load_row(query, channel, grad);
    for (const int64_t end = point + batch.points; point < end; ++point) {
      PYOPS_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        A* sum = sums.address(batch.offsets[tap][point], channel);
        const V factor = cpu::broadcast(batch.factors[tap][point]);
        PYOPS_UNROLL
        for (int i = 0; i < kVectors; ++i, sum += cpu::kLanes<A>) {
          cpu::store(sum, cpu::multiply_add(factor, grad[i], cpu::load(sum)));
        }
      }
    }
  }
}

// The cells of a plane that one task owns, and the levels that they are on.
struct Share {
  Range cells;
  std::span<const Level> levels;
};

// Cuts a plane into about `wanted` shares, of at most `max_cells` each: not at all, or into
// levels, or into bands of them. Every cell is summed in the order of the queries however it is
// cut.
std::vector<Share> share_out(const Problem& problem, int64_t wanted, int64_t max_cells) {
  constexpr int kMaxBands = 8;  // Each band's task finds all the taps on its level.
  const std::span levels(problem.levels, problem.level_count);
  if (wanted == 1 && problem.cells() <= max_cells) return {{{0, problem.cells()}, levels}};
  std::vector<Share> shares;
  for (const Level& level : levels) {
    const int64_t cells = int64_t(level.height) * level.width;
    const int64_t for_threads = ceil_div(wanted * level.points.size(), problem.points());
    const int64_t bands = std::min(
        cells, std::max(ceil_div(cells, max_cells), std::min<int64_t>(for_threads, kMaxBands)));
    const auto edge = [&](int64_t band) { return level.start + int(cells * band / bands); };
    for (int64_t band = 0; band < bands; ++band) {
      shares.push_back({{edge(band), edge(band + 1)}, {&level, 1}});
    }
  }
  return shares;
}

// A task sums a share of one plane in its own memory, and then copies it out. With few taps that
// copy would be most of the work, so if it can, a task sums a share of all an image's planes in
// place.
template <class A>
void value_gradient(const Problem& original, Context& context) {
  const View value_grad = gradient_view(original.value, original.value_grad);
  const int64_t row_size = padded<A>(original.channels());
  const bool in_place = !is_dense(original) && row_size == original.channels() &&
                        value_grad.dtype == acc_dtype(value_grad.dtype);
  const Problem problem = in_place ? with_heads_as_queries(original) : original;
  const int heads_together = in_place ? problem.heads() : 1;
  const int64_t cell_size = heads_together * row_size;
  const int64_t heads = problem.weights.size[2], planes = problem.images() * heads;

  // Padding a few channels must not multiply the memory of a large plane.
  constexpr int64_t kSmallPlane = 1 << 16;
  const int64_t max_cells =
      std::max(kSmallPlane, 2 * int64_t(problem.cells()) * problem.channels() / row_size);
  const double cost = cost_of_taps<A>(original) + 0.2 * planes * problem.cells() * cell_size;
  const int workers = cpu::Tasks(INT64_MAX, cost).workers();
  const bool evenly_shared = planes % workers == 0 || planes >= 4 * workers;
  const std::vector<Share> shares =
      share_out(problem, evenly_shared ? 1 : ceil_div(2 * int64_t(workers), planes), max_cells);

  int largest = 0;
  for (const Share& share : shares) largest = std::max(largest, share.cells.size());
  const int64_t spare_size = kSpareCells<A> * cell_size;
  const int64_t sums_size = spare_size + (in_place ? 0 : largest * cell_size);
  const cpu::Tasks tasks(planes * shares.size(), cost);
  const cpu::PerWorker<A> memory(context, tasks, sums_size + Batch<A>::size(problem));
  tasks.run([&](int64_t task, int worker) {
    const Share& share = shares[task % shares.size()];
    const int64_t plane = task / shares.size(), image = plane / heads;
    const int head = int(plane % heads);
    A* spare_end = std::fill_n(memory[worker], spare_size, A(0));
    A* first_sum = in_place ? value_grad.at<A>(image, share.cells.begin) : spare_end;
    std::fill_n(first_sum, share.cells.size() * cell_size, A(0));
    if (!points_of(share.levels).empty()) {
      Planes<A, true> sums(first_sum, cell_size, heads_together, int(row_size),
                           {spare_end, cell_size});
      Batch<A> batch(problem, image, head, share.levels, memory[worker] + sums_size);
      batch.for_each(0, problem.queries(), [&] {
        if (!batch.find_taps(share.cells)) return;
        sums.locate(batch);
        if (in_place) sums.prefetch(batch);
        batch.read(problem.output, batch.rows, row_size);
        for_each_channel_run<A>(problem.channels(), [&]<int kVectors>(int channel) {
          scatter<kVectors>(sums, batch, channel);
        });
      });
    }
    if (in_place) return;
    HeadRows<A>(value_grad, image, head)
        .write(share.cells.begin, share.cells.size(), first_sum, row_size);
  });
}

template <class A>
void gradients(const Problem& problem, Context& context) {
  if (problem.locations_grad || problem.weights_grad) point_gradients<A>(problem, context);
  if (problem.value_grad) value_gradient<A>(problem, context);
}

}  // namespace

void backward(const Problem& problem, Context& context) {
  if (problem.value.dtype == DType::Float64) return gradients<double>(problem, context);
  gradients<float>(problem, context);
}

}  // namespace pyops::deformable_attention
