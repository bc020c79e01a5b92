// Walking over logits of any layout, resized or not. A thread holds kPixels pixels and loads many
// of their logits at once, which keeps the memory busy.
//
// PlanarPixels, StagedPixels and ResizedPixels have one interface:
// - `for_each(logits, f)` calls f(pixels) for the thread's share of the grid's `tasks`.
// - `read_logits(map, f)` calls f(i, first, count, logit) for each group of classes of
//   each pixel i, where logit(j) is that of class first + j. A pixel's groups come in order.
//   Every thread of a warp must call it, whether or not it has pixels. From pixel `pixels.count`
//   on, the logits are meaningless, and f may not be called.
#pragma once

#include "common/cuda/kernel.cuh"
#include "common/logits.h"

namespace pyops::cuda {

constexpr int kPixels = 4;
constexpr int kSweepThreads = 128;

template <class F>
__device__ __forceinline__ void for_pixels(F f) {
  unrolled<kPixels>(kPixels, f);
}

template <class F>
__device__ __forceinline__ void for_classes(int count, F f) {
  unrolled<kGroup>(count, f);
}

// Calls f(first, count) for groups of kGroup classes, and then for at most two smaller groups. Each
// count is a compile-time constant, because a predicated-off instruction still takes an issue slot.
// All layouts use the same groups, so they round the same way.
template <class F>
__device__ __forceinline__ void for_groups(Range classes, F f) {
  static_assert(kGroup == 8);
  int first = classes.begin;
#pragma unroll 1
  for (; first + kGroup <= classes.end; first += kGroup) {
    f(first, std::integral_constant<int, kGroup>());
  }
  if (first + 4 <= classes.end) {
    f(first, std::integral_constant<int, 4>());
    first += 4;
  }
  const int rest = classes.end - first;
  if (rest == 3) {
    f(first, std::integral_constant<int, 3>());
  } else if (rest == 2) {
    f(first, std::integral_constant<int, 2>());
  } else if (rest == 1) {
    f(first, std::integral_constant<int, 1>());
  }
}

// `warp_index`, passed through a shuffle so that the compiler knows it is uniform across the warp.
// Branches on it then need no code for reconvergence.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, warp_index(), 0);
}

// `count` elements of an array, from index `first` on and `step` apart. A read leaves the registers
// past `count` unchanged.
struct Elements {
  int64_t first, step;
  int count;

  template <class Stored, class R, int N>
  __device__ __forceinline__ void read(const void* data, R (&values)[N]) const {
    const Stored* source = static_cast<const Stored*>(data) + first;
    unrolled<N>(N, [&](int i) {
      if (i < count) values[i] = R(*source);
      source += step;
    });
  }

  // The branch on the type is taken once, so that the loads are in flight together.
  template <int N>
  __device__ __forceinline__ void read_integers(const View& map, int64_t (&values)[N]) const {
    if (map.dtype == DType::Int64) return read<int64_t>(map.data, values);
    dispatch_integer(map.dtype, [&](auto zero) { read<decltype(zero)>(map.data, values); });
  }

  template <class R, int N>
  __device__ __forceinline__ void write(R* data, const R (&values)[N]) const {
    R* target = data + first;
    unrolled<N>(N, [&](int i) {
      if (i < count) *target = values[i];
      target += step;
    });
  }

  __device__ __forceinline__ int64_t operator[](int i) const { return first + i * step; }
};

// Pixels of one image, from (y, x) on, each `Down` rows and `Across` columns from the last.
template <int Down, int Across>
struct PixelRun {
  int64_t n;
  int y;
  int64_t x;
  int count = 1;

  // Their elements in a map that has one value for each pixel.
  __device__ __forceinline__ Elements in(const View& map) const {
    return {n * map.stride[0] + y * map.stride[2] + x * map.stride[3],
            Down * map.stride[2] + Across * map.stride[3], count};
  }

  // Their flat indices.
  __device__ __forceinline__ Elements flat(const Logits& logits) const {
    return {logits.flat(n, y, x), Down * logits.width + Across, count};
  }
};

// The pixels of logits that are not resized. A warp has kWarpPixels neighbours, and adjacent lanes
// have adjacent ones, so that accesses coalesce whatever the image's size and alignment.
template <class Pixels>
struct FlatPixels : PixelRun<0, kWarp> {
  static constexpr int kWarpPixels = kWarp * kPixels, kBlockPixels = kSweepThreads * kPixels;

  static PYOPS_INLINE int64_t blocks_per_image(const Logits& logits) {
    return ceil_div(uint64_t(logits.width), kBlockPixels);
  }
  static PYOPS_INLINE int64_t tasks(const Logits& logits) {
    return logits.values.size[0] * blocks_per_image(logits);
  }

  template <class F>
  static __device__ __forceinline__ void for_task(const Logits& logits, int64_t task, F f) {
    const int64_t per_image = blocks_per_image(logits), n = task / per_image;
    const int64_t x = (task - n * per_image) * kBlockPixels + uniform_warp_index() * kWarpPixels;
    if (x >= logits.width) return;
    Pixels pixels;
    pixels.n = n, pixels.y = 0, pixels.x = x + lane_index();
    pixels.warp_count = int(std::min<int64_t>(logits.width - x, int(kWarpPixels)));
    pixels.count = ceil_div(pixels.warp_count - lane_index(), kWarp);
    f(pixels);
  }

  template <class F>
  static __device__ __forceinline__ void for_each(const Logits& logits, F f) {
    for (int64_t task = blockIdx.x, end = tasks(logits); task < end; task += gridDim.x) {
      for_task(logits, task, f);
    }
  }

  int warp_count;  // The number of pixels in the whole warp.
};

// Reads logits of any strides straight into registers. It is best where each class is a plane.
template <class T>
struct PlanarPixels : FlatPixels<PlanarPixels<T>> {
  using A = Acc<T>;
  static constexpr int kSharedBytes = 0, kBlocksPerSm = sizeof(A) == 8 ? 2 : 5;

  // Loads `Count` classes from `first` on.
  template <int Count>
  __device__ __forceinline__ void load(const View& map, int first,
                                       T (&values)[Count][kPixels]) const {
    const T* plane = map.at<T>(this->n, 0, 0, this->x) + first * map.stride[1];
    const auto load_planes = [&](Elements pixels) {
      for_classes(Count, [&](int j) {
        for_pixels([&](int i) { values[j][i] = T{}; });
        pixels.read<T>(plane, values[j]);
        plane += map.stride[1];
      });
    };
    if (map.stride[3] == 1 && this->warp_count == this->kWarpPixels) {
      load_planes({0, kWarp, kPixels});  // With a constant step, a class needs only one address.
    } else {
      load_planes({0, kWarp * map.stride[3], this->count});
    }
  }

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, F f) const {
    for_groups({0, int(map.size[1])}, [&](int first, auto count) {
      T values[count][kPixels];
      load(map, first, values);
      for_pixels([&](int i) { f(i, first, count, [&](int j) { return A(values[j][i]); }); });
    });
  }
};

// Reads channels-last logits. A warp loads a 32 x 32 block of pixels and classes with one class in
// each lane, so that the loads coalesce, and transposes it in shared memory.
template <class T>
struct StagedPixels : FlatPixels<StagedPixels<T>> {
  using A = Acc<T>;
  using Stage = T[kWarp][kWarp + 16 / sizeof(T)];  // Padded against bank conflicts.
  static constexpr int kSharedBytes = kSweepThreads / kWarp * sizeof(Stage);
  static constexpr int kBlocksPerSm = sizeof(A) == 8 ? 2 : 5;

  // If a pixel's classes fill less than a 32-byte sector, direct reads already coalesce well.
  static bool suits(const View& map) { return map.stride[1] == 1 && map.size[1] * sizeof(T) >= 32; }

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, F f) const {
    Stage& stage = shared_memory<Stage>()[warp_index()];
    const int lane = lane_index(), classes = int(map.size[1]);
    for_pixels([&](int i) {
      const int rows = this->warp_count - i * kWarp;
      if (rows <= 0) return;
      const T* const corner = map.at<T>(this->n, 0, 0, this->x - lane + i * kWarp);
      for (int begin = 0; begin < classes; begin += kWarp) {
        __syncwarp();  // Lanes may still be reading the last square.
        if (begin + lane < classes) fill_column(stage, corner, {begin + lane, map.stride[3], rows});
        __syncwarp();
        for_groups({begin, std::min(begin + kWarp, classes)}, [&](int first, auto count) {
          const auto group = load_vector<(count > 4 ? kGroup : 4)>(&stage[lane][first - begin]);
          f(i, first, count, [&](int j) { return A(group.item[j]); });
        });
      }
    });
  }

 private:
  static __device__ __forceinline__ void fill_column(Stage& stage, const T* corner, Elements rows) {
    const int lane = lane_index();
    if (rows.count < kWarp) {
#pragma unroll 4
      for (int row = 0; row < rows.count; ++row) stage[row][lane] = corner[rows[row]];
      return;
    }
    T column[kWarp];
    rows.read<T>(corner, column);
    unrolled<kWarp>(kWarp, [&](int row) { stage[row][lane] = column[row]; });
  }
};

// The same as `axis.first_pixel(cell)`. It corrects an estimate by a step or two, which is quicker
// than a binary search.
template <class A>
__device__ __forceinline__ int first_pixel_of(const ResizeAxis<A>& axis, int cell) {
  if (cell <= 0 || cell >= axis.cells) return cell <= 0 ? 0 : axis.pixels;
  int pixel = clamp_to_int(std::ceil((cell + axis.half) / axis.scale - axis.half), 0, axis.pixels);
  while (pixel > 0 && axis.sample(pixel - 1).cell >= cell) --pixel;
  while (pixel < axis.pixels && axis.sample(pixel).cell < cell) ++pixel;
  return pixel;
}

// Gives the same bits as `interpolate`, in one multiplication and one predicated multiply-add.
template <class A>
__device__ __forceinline__ A lerp(A first, A second, A fraction) {
  return add_weighted((1 - fraction) * first, fraction, second);
}

// Reads logits that are resized on the fly. A thread's pixels are in one column and lie between the
// same two rows of logits, so four loads for each class serve them all. Neighbouring threads read
// the same cells, which hit in L1.
template <class T>
struct ResizedPixels : PixelRun<1, 0> {
  using A = Acc<T>;
  static constexpr int kSharedBytes = 0, kBlocksPerSm = sizeof(A) == 8 ? 2 : 4;

  const T* corner;             // The upper left cell, in class 0.
  int64_t to_right, to_lower;  // Offsets to the other cells.
  int rows;                    // Like `count`, but also set in lanes past the image's edge.
  A x_fraction, y_fractions[kPixels];

  static PYOPS_INLINE unsigned parts(const Logits& logits) {  // Tasks for each band.
    return ceil_div(unsigned(logits.height), logits.values.size[2] * kPixels);
  }
  static PYOPS_INLINE unsigned strips(const Logits& logits) {
    return ceil_div(unsigned(logits.width), kSweepThreads);
  }
  static PYOPS_INLINE int64_t tasks(const Logits& logits) {
    return logits.values.size[0] * logits.values.size[2] * parts(logits) * strips(logits);
  }

  template <class F>
  static __device__ __forceinline__ void for_each(const Logits& logits, F f) {
    const View& map = logits.values;
    const ResizeAxis<A> down = logits.down<A>(), across = logits.across<A>();
    const unsigned tasks_per_band = parts(logits), per_image = down.cells * tasks_per_band;
    for (int64_t task = blockIdx.x, end = tasks(logits); task < end; task += gridDim.x) {
      const int64_t line = task / strips(logits), n = line / per_image;
      const unsigned part = unsigned(line - n * per_image);
      const int cell = part / tasks_per_band, strip = int(task - line * strips(logits));
      const int warp_x = strip * kSweepThreads + uniform_warp_index() * kWarp;
      if (warp_x >= across.pixels) continue;
      const int x = warp_x + lane_index();
      // Two lanes find the two ends of the band of pixels that lie in this row of cells.
      const int edge = first_pixel_of(down, cell + lane_index() % 2);
      const Range band{__shfl_sync(kAllLanes, edge, 0), __shfl_sync(kAllLanes, edge, 1)};
      const Sample<A> column = across.sample(x);
      ResizedPixels pixels;
      pixels.n = n, pixels.x = x, pixels.x_fraction = column.fraction;
      pixels.corner = map.at<T>(n, 0, cell, column.cell);
      pixels.to_right = column.cell + 1 < across.cells ? map.stride[3] : 0;
      pixels.to_lower = cell + 1 < down.cells ? map.stride[2] : 0;
      for (int y = band.begin + part % tasks_per_band * kPixels; y < band.end;
           y += tasks_per_band * kPixels) {
        pixels.y = y, pixels.rows = std::min(band.end - y, int(kPixels));
        pixels.count = x < across.pixels ? pixels.rows : 0;
        for_pixels([&](int i) { pixels.y_fractions[i] = down.sample(y + i).fraction; });
        f(pixels);
      }
    }
  }

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, F f) const {
    const T* cell = corner;
    for_groups({0, int(map.size[1])}, [&](int first, auto classes) {
      T corners[4][classes];  // Upper left, upper right, lower left, lower right.
      unrolled<4>(4, [&](int k) {
        const int64_t offset = (k < 2 ? 0 : to_lower) + (k % 2 == 0 ? 0 : to_right);
        Elements{offset, map.stride[1], classes}.read<T>(cell, corners[k]);
      });
      cell += classes * map.stride[1];
      A upper[classes], lower[classes];
      for_classes(classes, [&](int j) {
        upper[j] = lerp(A(corners[0][j]), A(corners[1][j]), x_fraction);
        lower[j] = lerp(A(corners[2][j]), A(corners[3][j]), x_fraction);
      });
      const auto visit_row = [&](int i) {
        f(i, first, classes, [&](int j) { return lerp(upper[j], lower[j], y_fractions[i]); });
      };
      visit_row(0), visit_row(1);
      if (rows > 2) visit_row(2), visit_row(3);  // At a scale of two, bands have only two rows.
    });
  }
};

// Lets the lowest lane that has a wrong label report it. `pixel` is the flat index of this thread's
// wrong label, or negative. A map with one wrong label usually has millions, which would all
// contend for the latch.
__device__ __forceinline__ void report_first(Latch* latch, const Labels& labels, int64_t pixel) {
  const unsigned lanes = __ballot_sync(kAllLanes, pixel >= 0);
  if ((lanes & -lanes) == 1u << lane_index()) report(latch, labels.wrong(pixel));
}

// Calls f.operator()<Pixels>() with the type that walks over these logits.
template <class F>
void dispatch_pixels(const Logits& logits, F&& f) {
  dispatch_float(logits.values.dtype, [&]<class T>() {
    if (logits.resized) return f.template operator()<ResizedPixels<T>>();
    if (StagedPixels<T>::suits(logits.values)) return f.template operator()<StagedPixels<T>>();
    f.template operator()<PlanarPixels<T>>();
  });
}

}  // namespace pyops::cuda
