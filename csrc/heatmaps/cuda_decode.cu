// Heatmap decoding on CUDA, in one launch. A block finds the argmax of up to eight maps, and then
// one warp for each map blurs round its peak. The few maps that must be blurred whole are handled
// by the whole block.
#include "heatmaps/cuda_blur.cuh"
#include "heatmaps/refine.h"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

constexpr int kWarps = kMapThreads / kWarp;
constexpr int kPeakRunsInFlight = 8;
constexpr int kWantedBlocks = 128;

// A warp's request that the block blur its whole map.
template <class A>
struct WholeBlur {
  enum State : int { kNotRequested, kRequested, kDone };

  State state;
  A largest[kWarps];  // The maximum over each warp's strips.
};

// The Team of blur.h.
template <class T>
struct WarpTeam {
  using Value = Acc<T>;
  static constexpr int kWidth = kWarp;

  Plane<T> plane;
  int height, width;
  Workspace<Value>* memory;
  WholeBlur<Value>* whole;

  static __device__ __forceinline__ int lane() { return lane_index(); }
  static __device__ __forceinline__ void sync() { __syncwarp(); }
  static __device__ __forceinline__ Value load(const Value* source) { return *source; }
  static __device__ __forceinline__ void store(Value* target, Value value) { *target = value; }
  __device__ __forceinline__ Value at(int y, int x) const { return Value(plane(y, x)); }
  __device__ __forceinline__ Value columns(int y, int x, int, Border border) const {
    return value_at(*this, y, x, border);
  }
};

// Overloads the `blurred_max` of blur.h, because one warp would take too long over a whole map. The
// first call posts a request to the block and returns NaN, which ends the refinement. Once the
// block has answered, the kernel refines that map again.
template <class T, class A>
__device__ __forceinline__ A blurred_max(const WarpTeam<T>& team, const Blur<A>&) {
  WholeBlur<A>& whole = *team.whole;
  if (__any_sync(kAllLanes, whole.state == WholeBlur<A>::kDone)) {
    return warp_max(whole.largest[lane_index() % kWarps]);
  }
  __syncwarp();
  if (lane_index() == 0) whole.state = WholeBlur<A>::kRequested;
  return kNaN<A>;
}

template <class A>
struct Params {
  Decode problem;
  Blur<A> blur;
  int map_shift;   // A block takes 2^map_shift maps.
  int slice_size;  // The pixels of a map that each 32 threads read.
};

template <class A>
struct Memory {
  Best<A, int> peaks[kMapThreads];
  WholeBlur<A> whole[kMaps];
  union {
    Workspace<A> workspace;
    Strip<A> strip;
  } warps[kWarps];
};

template <class T>
__global__ void __launch_bounds__(kMapThreads, sizeof(T) == sizeof(double) ? 1 : 2)
    decode_maps(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  using Whole = WholeBlur<A>;
  const View& maps = params.problem.maps;
  Memory<A>& memory = *shared_memory<Memory<A>>();
  const MapAssignment assignment(maps, params.map_shift);
  const int warp = warp_index(), parts = kMapThreads >> params.map_shift;
  const int slice_begin = assignment.part / kWarp * params.slice_size;
  const Range slice{slice_begin, std::min(slice_begin + params.slice_size, count_pixels(maps))};
  for (int64_t first = int64_t(blockIdx.x) << params.map_shift; first < count_maps(maps);
       first += int64_t(gridDim.x) << params.map_shift) {
    const int count = int(std::min<int64_t>(count_maps(maps) - first, 1 << params.map_shift));
    Best<A, int> peak{-kInfinity<A>, 0};
    if (assignment.map < count) {
      Plane<T>(maps, first + assignment.map)
          .template for_each_run<kPeakRunsInFlight>(
              slice, assignment.part % kWarp, [&](int start, const A(&values)[kRun]) {
                unrolled<kRun>(kRun, [&](int i) { peak.offer(values[i], start + i); });
              });
    }
    memory.peaks[assignment.map * parts + assignment.part] = peak;
    if (lane_index() == 0) memory.whole[warp].state = Whole::kNotRequested;
    __syncthreads();

    bool is_pending = warp < count;
    if (is_pending) {
      const Best<A, int>* const map_peaks = memory.peaks + warp * parts;
      peak = map_peaks[lane_index()];
#pragma unroll 1  // Unrolled, it makes nvcc 12.9 spill registers on sm_100 and sm_120.
      for (int part = lane_index() + kWarp; part < parts; part += kWarp)
        peak.merge(map_peaks[part]);
      peak = warp_best(peak);
    }
    while (true) {
      if (is_pending) {
        const WarpTeam<T> team{{maps, first + warp},
                               int(maps.size[2]),
                               int(maps.size[3]),
                               &memory.warps[warp].workspace,
                               &memory.whole[warp]};
        write_position(params.problem, params.blur, team, first + warp, peak);
        __syncwarp();
        is_pending = memory.whole[warp].state == Whole::kRequested;
      }
      if (!__syncthreads_or(is_pending)) break;
      for (int map = 0; map < count; ++map) {
        if (memory.whole[map].state != Whole::kRequested) continue;
        const A largest = blurred_max_of_strips(Plane<T>(maps, first + map), params.blur,
                                                memory.warps[warp].strip);
        if (lane_index() == 0) memory.whole[map].largest[warp] = largest;
      }
      __syncthreads();
      if (is_pending && lane_index() == 0) memory.whole[warp].state = Whole::kDone;
      __syncwarp();
    }
  }
}

}  // namespace

void decode(const Decode& problem, Context& context) {
  const int64_t maps = count_maps(problem.maps);
  // A block takes fewer maps if SMs would be left idle.
  int map_shift = kMapShift;
  while (map_shift > 0 && maps >> map_shift < kWantedBlocks) --map_shift;
  const int slices = kMaps >> map_shift;
  const int slice_size = ceil_div(count_pixels(problem.maps), slices * kWarp * kRun) * kWarp * kRun;
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    launch(context, decode_maps<T>, ceil_div(maps, 1 << map_shift), 1, kMapThreads,
           sizeof(Memory<A>), Params<A>{problem, Blur<A>(problem), map_shift, slice_size});
  });
}

}  // namespace pyops::heatmaps
