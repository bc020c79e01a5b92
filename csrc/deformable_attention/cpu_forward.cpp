// Forward: a weighted sum of each query's taps, with channels on the vector lanes.
#include "deformable_attention/cpu_planes.h"

namespace pyops::deformable_attention {
namespace {

// Puts kVectors vectors of each query's result, from `channel` on, in the batch's rows.
template <int kVectors, class A, class Planes>
[[gnu::noinline]] void sum_taps(Planes planes, const Batch<A>& batch, int channel) {
  using V = cpu::Vec<A>;
  // Separate sums keep about eight multiplications in flight.
  constexpr int kSums = kVectors <= 2 ? kTaps : 2;
  int64_t point = 0;
  for (int query = 0; query < batch.queries; ++query, planes.next_query()) {
    V sums[kSums][kVectors] = {};
    for (const int64_t end = point + batch.points; point < end; ++point) {
      PYOPS_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        V values[kVectors];
        planes.load(batch.offsets[tap][point], channel, values);
        const V factor = cpu::broadcast(batch.factors[tap][point]);
        PYOPS_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          sums[tap % kSums][i] = cpu::multiply_add(factor, values[i], sums[tap % kSums][i]);
        }
      }
    }
    A* row = batch.rows + query * batch.row_size + channel;
    PYOPS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      V total = sums[0][i];
      PYOPS_UNROLL
      for (int other = 1; other < kSums; ++other) total += sums[other][i];
      cpu::store(row + i * cpu::kLanes<A>, total);
    }
  }
}

template <class A>
void attend(const Problem& problem, Context& context) {
  const auto run = [](const Problem& problem, auto planes, const Batch<A>& batch, A*) {
    for_each_channel_run<A>(problem.channels(), [&]<int kVectors>(int channel) {
      sum_taps<kVectors>(planes, batch, channel);
    });
    batch.write(problem.output, batch.rows, batch.row_size);
  };
  for_all_batches<A>(problem, context, 0, run);
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  if (problem.value.dtype == DType::Float64) return attend<double>(problem, context);
  attend<float>(problem, context);
}

}  // namespace pyops::deformable_attention
