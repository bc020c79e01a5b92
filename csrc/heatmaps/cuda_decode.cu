// Heatmap decoding on CUDA, in one launch: a warp finds its map's peak, and blurs only round it.
#include "heatmaps/cuda_planes.cuh"
#include "heatmaps/refine.h"

namespace pyops::heatmaps {
namespace {

using namespace cuda;

// The Team of blur.h.
template <class T>
struct WarpTeam {
  using Value = Acc<T>;
  static constexpr int kWidth = kWarp;

  Plane<T> plane;
  int height, width;
  Workspace<Value>* memory;

  static __device__ __forceinline__ int lane() { return lane_index(); }
  static __device__ __forceinline__ void sync() { __syncwarp(); }
  static __device__ __forceinline__ Value numbers(int first) { return Value(first); }
  static __device__ __forceinline__ Value load(const Value* source) { return *source; }
  static __device__ __forceinline__ void store(Value* target, Value value) { *target = value; }
  static __device__ __forceinline__ Value max(Value value) { return warp_max(value); }
  __device__ __forceinline__ Value at(int y, int x) const { return Value(plane(y, x)); }
  __device__ __forceinline__ Value columns(int y, int x, int, Border border) const {
    return value_at(*this, y, x, border);
  }
};

template <class A>
struct Params {
  Decode problem;
  Blur<A> blur;
};

template <class A>
constexpr int kStateBytes = kMapThreads * sizeof(Best<A, int>);

template <class T>
__global__ void __launch_bounds__(kMapThreads, 2)
    decode_maps(const __grid_constant__ Params<Acc<T>> params) {
  using A = Acc<T>;
  const View& maps = params.problem.maps;
  reduce_maps<Best<A, int>>(
      maps,
      [&](int64_t index, int part) {
        Best<A, int> best{-kInfinity<A>, 0};
        Plane<T>(maps, index).for_each_run(part, [&](int first, const A(&values)[kRun]) {
          unrolled<kRun>(kRun, [&](int i) { best.offer(values[i], first + i); });
        });
        return best;
      },
      [&](int64_t index, Best<A, int> best) {
        const WarpTeam<T> team{{maps, index},
                               int(maps.size[2]),
                               int(maps.size[3]),
                               shared_memory<Workspace<A>>(kStateBytes<A>) + warp_index()};
        write_position(params.problem, params.blur, team, index, warp_best(best));
      });
}

}  // namespace

void decode(const Decode& problem, Context& context) {
  dispatch_float(problem.maps.dtype, [&]<class T>() {
    using A = Acc<T>;
    launch(context, decode_maps<T>, ceil_div(count_maps(problem.maps), kMaps), 1, kMapThreads,
           kStateBytes<A> + kMaps * sizeof(Workspace<A>), Params<A>{problem, Blur<A>(problem)});
  });
}

}  // namespace pyops::heatmaps
