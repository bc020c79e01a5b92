// Deformable attention on CUDA. A group of lanes sums the taps of one query and head in registers,
// eight points at a time. Each tap is one read of a row, so the bandwidth of L1 is the limit.
#include "deformable_attention/cuda_queries.cuh"

namespace pyops::deformable_attention {
namespace {

using namespace cuda;

// Puts the taps of this lane's point into its slot.
template <class T>
__device__ __forceinline__ void share_taps(const LanePoint<T>& point, SharedTerms<Acc<T>>& terms) {
  const PerTap<int> cells = find_cells(point.place, point.level);
  PerTap<Acc<T>> weights = tap_weights(point.place.fractions, point.weight);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (cells.item[tap] == kNoRow) weights.item[tap] = 0;  // It may have been NaN.
  }
  __syncwarp();  // Other lanes may still be reading the last terms.
  terms.rows[member_index()] = cells;
  terms.weights[member_index()] = weights;
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm<T>(4))
    attend(const __grid_constant__ QueryParams params) {
  using A = Acc<T>;
  const Problem& problem = params.problem;
  const int channels = problem.channels(), points = problem.points();
  const Query query(params);
  SharedTerms<A>& terms = group_memory<SharedTerms<A>>();

  for (int slab = 0; slab < channels; slab += kSlabChannels) {
    const int channel = slab + member_index() * kLaneChannels;
    const Rows<T> values(problem.value, query.head, channel);
    const A initial = params.levels.refused() ? kNaN<A> : 0;
    Channels<A> sums = {initial, initial, initial, initial};
    for (int first = 0; first < points; first += kGroupSize) {
      share_taps(LanePoint<T>(params, query, first), terms);
      unrolled<kGroupSize / kSlotsInFlight>(ceil_div(points - first, kSlotsInFlight), [&](int i) {
        add_slots(terms, i * kSlotsInFlight, values, sums);
      });
    }
    if (query.exists) {
      store_row(problem.output.at<T>() + query.row * channels, channel, channels, sums);
    }
  }
}

}  // namespace

void forward(const Problem& given, Context& context) {
  const LevelTable levels(given, context);
  Problem problem = given;
  problem.value = with_vector_rows(given.value, context);
  dispatch_float(problem.value.dtype,
                 [&]<class T>() { launch_queries<T>(context, attend<T>, problem, levels); });
}

}  // namespace pyops::deformable_attention
