// Walking over logits of any layout, resized or not. A thread holds kPixels pixels and loads many
// of their logits at once, which keeps the memory busy.
//
// PlanarPixels, StagedPixels and ResizedPixels have one interface:
// - `for_each(logits, f)` calls f(pixels) for the thread's share of the grid's `tasks`.
// - `read_logits(map, classes, f)` calls f(i, first, count, logit) for each group of classes of
//   each pixel i, where logit(j) is that of class first + j. A pixel's groups come in order.
//   Every thread of a warp must call it, whether or not it has pixels.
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

// A count of which the compiler knows a bound.
template <int Bound>
struct AtMost {
  int count;

  __device__ __forceinline__ operator int() const { return std::min(count, int(Bound)); }
};

// `for_each_group`, with shorter code for a short last group: an instruction that is predicated
// off takes as long to issue as any other.
template <class F>
__device__ __forceinline__ void for_groups(Range classes, F f) {
  for_each_group(classes, [&](int first, auto count) {
    if constexpr (std::is_same_v<decltype(count), int>) {
      if (count <= kGroup / 2) return f(first, AtMost<kGroup / 2>{count});
    }
    f(first, count);
  });
}

// Up to N pixels of one image, from (y, x) on, each `Down` rows and `Across` columns from the last.
template <int N, int Down = 0, int Across = 0>
struct PixelRun {
  static constexpr int kSize = N;

  int64_t n;
  int y;
  int64_t x;
  int count = N;

  __device__ __forceinline__ int64_t flat(const Logits& logits, int i) const {
    return logits.flat(n, y, x) + i * (Down * logits.width + Across);
  }

  // These read maps that have one value for each pixel. They leave the rest of `values` alone.
  template <class Stored, class R>
  __device__ __forceinline__ void read(const View& map, R (&values)[N]) const {
    read_from(static_cast<const Stored*>(map.data) + offset(map), map, values);
  }

  // The branch on the type is taken once, so that the loads are in flight together.
  __device__ __forceinline__ void read_integers(const View& map, int64_t (&values)[N]) const {
    const int64_t first = offset(map);
    const auto read_as = [&](auto zero) {
      read_from(static_cast<const decltype(zero)*>(map.data) + first, map, values);
    };
    if (map.dtype == DType::Int64) return read_as(int64_t());
    dispatch_integer(map.dtype, read_as);
  }

 private:
  __device__ __forceinline__ int64_t offset(const View& map) const {
    return n * map.stride[0] + y * map.stride[2] + x * map.stride[3];
  }

  template <class Stored, class R>
  __device__ __forceinline__ void read_from(const Stored* first, const View& map,
                                            R (&values)[N]) const {
    const int64_t step = Down * map.stride[2] + Across * map.stride[3];
    unrolled<N>(count, [&](int i) { values[i] = R(first[i * step]); });
  }
};

// The pixels of logits that are not resized. A warp has kWarpPixels neighbours, and adjacent lanes
// have adjacent ones, so that accesses coalesce whatever the image's size and alignment.
template <class Pixels>
struct FlatPixels : PixelRun<kPixels, 0, kWarp> {
  static constexpr int kWarpPixels = kWarp * kPixels, kBlockPixels = kSweepThreads * kPixels;

  static PYOPS_INLINE int64_t tasks(const Logits& logits) {
    return logits.values.size[0] * ceil_div(logits.width, kBlockPixels);
  }

  template <class F>
  static __device__ __forceinline__ void for_task(const Logits& logits, int64_t task, F f) {
    const int64_t per_image = ceil_div(logits.width, kBlockPixels), n = task / per_image;
    const int64_t x = (task - n * per_image) * kBlockPixels + warp_index() * kWarpPixels;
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

  int warp_count;  // Of the whole warp's pixels.
};

// Reads logits of any strides straight into registers. It is best where each class is a plane.
template <class T>
struct PlanarPixels : FlatPixels<PlanarPixels<T>> {
  using A = Acc<T>;
  static constexpr int kSharedBytes = 0, kBlocksPerSm = sizeof(A) == 8 ? 2 : 5;

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, Range classes, F f) const {
    const T* const pixel = map.at<T>(this->n, 0, 0, this->x);
    const bool dense = map.stride[3] == 1 && this->warp_count == this->kWarpPixels;
    for_groups(classes, [&](int first, auto count) {
      T values[kGroup][kPixels] = {};
      const auto load = [&](int pixels, int64_t step) {
        const T* plane = pixel + first * map.stride[1];
        for_classes(count, [&](int j) {
          unrolled<kPixels>(pixels, [&](int i) { values[j][i] = plane[i * step]; });
          plane += map.stride[1];
        });
      };
      // With a constant step, one address serves all of a class's loads.
      dense ? load(kPixels, kWarp) : load(this->count, kWarp * map.stride[3]);
      for_pixels([&](int i) { f(i, first, count, [&](int j) { return A(values[j][i]); }); });
    });
  }
};

// For logits whose classes are adjacent. A warp loads a square of pixels and classes with a class
// in each lane, and turns it in shared memory.
template <class T>
struct StagedPixels : FlatPixels<StagedPixels<T>> {
  using A = Acc<T>;
  using Stage = A[kWarp][kWarp + 16 / sizeof(A)];  // The padding spreads the pixels over the banks.
  static constexpr int kSharedBytes = kSweepThreads / kWarp * sizeof(Stage);
  static constexpr int kBlocksPerSm = sizeof(A) == 8 ? 2 : 5;

  // Pixels of up to one 32-byte sector are close enough together to be read directly.
  static bool suits(const View& map) {
    return map.stride[1] == 1 && map.size[1] * sizeof(T) > 32 &&
           map.stride[3] <= std::numeric_limits<int>::max();
  }

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, Range classes, F f) const {
    Stage& stage = shared_memory<Stage>()[warp_index()];
    const int lane = lane_index(), pitch = int(map.stride[3]);
    for_pixels([&](int i) {
      const int rows = this->warp_count - i * kWarp;
      if (rows <= 0) return;
      const T* const corner = map.at<T>(this->n, 0, 0, this->x - lane + i * kWarp);
      for (int begin = classes.begin; begin < classes.end; begin += kWarp) {
        __syncwarp();  // Lanes may still be reading the last square.
        if (begin + lane < classes.end) fill_column(stage, corner + (begin + lane), pitch, rows);
        __syncwarp();
        for_groups({begin, std::min(begin + kWarp, classes.end)}, [&](int first, auto count) {
          const auto group = load_vector<kGroup>(&stage[lane][first - begin]);
          f(i, first, count, [&](int j) { return group.item[j]; });
        });
      }
    });
  }

 private:
  static __device__ __forceinline__ void fill_column(Stage& stage, const T* source, int pitch,
                                                     int rows) {
    const int lane = lane_index();
    if (rows < kWarp) {
#pragma unroll 4
      for (int row = 0; row < rows; ++row) stage[row][lane] = A(source[int64_t(row) * pitch]);
      return;
    }
    T column[kWarp];
    unrolled<kWarp>(kWarp, [&](int row) { column[row] = source[int64_t(row) * pitch]; });
    unrolled<kWarp>(kWarp, [&](int row) { stage[row][lane] = A(column[row]); });
  }
};

// `axis.first_pixel(cell)`, in a step or two from an estimate.
template <class A>
__device__ __forceinline__ int first_pixel_of(const ResizeAxis<A>& axis, int cell) {
  if (cell <= 0 || cell >= axis.cells) return cell <= 0 ? 0 : axis.pixels;
  int pixel = clamp_to_int(std::ceil((cell + axis.half) / axis.scale - axis.half), 0, axis.pixels);
  while (pixel > 0 && axis.sample(pixel - 1).cell >= cell) --pixel;
  while (pixel < axis.pixels && axis.sample(pixel).cell < cell) ++pixel;
  return pixel;
}

// `interpolate`, with the same bits, as one multiplication and one predicated multiply-add.
template <class A>
__device__ __forceinline__ A lerp(A first, A second, A fraction) {
  return add_weighted((1 - fraction) * first, fraction, second);
}

// One column of pixels in rows of logits, resized across.
template <class T>
struct ResizedColumn {
  using A = Acc<T>;

  Sample<A> sample;
  int64_t to_right;  // The offset from the left cell to the right one.

  __device__ __forceinline__ ResizedColumn(const Logits& logits, int x) {
    const ResizeAxis<A> across = logits.across<A>();
    sample = across.sample(x);
    to_right = (across.next(sample.cell) - sample.cell) * logits.values.stride[3];
  }

  // Reads `count` classes from `first` on in one row, with all their loads in flight together.
  template <int N>
  __device__ __forceinline__ void read(const View& map, int64_t n, int first, int count, int row,
                                       A (&values)[N]) const {
    T left[N] = {}, right[N] = {};
    const T* cell = map.at<T>(n, first, row, sample.cell);
    unrolled<N>(count, [&](int j) {
      left[j] = *cell, right[j] = cell[to_right];
      cell += map.stride[1];
    });
    unrolled<N>(N, [&](int j) { values[j] = lerp(A(left[j]), A(right[j]), sample.fraction); });
  }
};

// Rows of one column that lie between the same two rows of logits, so that a class costs four loads
// for them all. Neighbouring threads read the same cells, which the first-level cache serves.
template <class T>
struct ResizedPixels : PixelRun<kPixels, 1, 0> {
  using A = Acc<T>;
  static constexpr int kSharedBytes = 0, kBlocksPerSm = sizeof(A) == 8 ? 2 : 4;

  ResizedColumn<T> column;
  int upper_row, lower_row;
  A fractions[kPixels];

  static PYOPS_INLINE int parts(const Logits& logits) {  // Tasks for each band.
    return int(ceil_div(logits.height, logits.values.size[2] * kPixels));
  }
  static PYOPS_INLINE int64_t tasks(const Logits& logits) {
    return logits.values.size[0] * logits.values.size[2] * parts(logits) *
           ceil_div(logits.width, kSweepThreads);
  }

  template <class F>
  static __device__ __forceinline__ void for_each(const Logits& logits, F f) {
    const ResizeAxis<A> rows = logits.down<A>();
    const int strips = ceil_div(int(logits.width), kSweepThreads), splits = parts(logits);
    for (int64_t task = blockIdx.x, end = tasks(logits); task < end; task += gridDim.x) {
      const int64_t line = task / strips, n = line / (rows.cells * splits);
      const int part = int(line - n * rows.cells * splits), cell = part / splits;
      const int x = int(task - line * strips) * kSweepThreads + threadIdx.x;
      if (x >= logits.width) continue;
      ResizedPixels pixels{{n, 0, x}, {logits, x}, cell, rows.next(cell), {}};
      const Range band{first_pixel_of(rows, cell), first_pixel_of(rows, cell + 1)};
      for (int y = band.begin + part % splits * kPixels; y < band.end; y += splits * kPixels) {
        pixels.y = y, pixels.count = std::min(band.end - y, int(kPixels));
        for_pixels([&](int i) { pixels.fractions[i] = rows.sample(y + i).fraction; });
        f(pixels);
      }
    }
  }

  template <class F>
  __device__ __forceinline__ void read_logits(const View& map, Range classes, F f) const {
    for_groups(classes, [&](int first, auto group_size) {
      A upper[kGroup], lower[kGroup];
      column.read(map, n, first, group_size, upper_row, upper);
      column.read(map, n, first, group_size, lower_row, lower);
      unrolled<kPixels>(count, [&](int i) {
        f(i, first, group_size, [&](int j) { return lerp(upper[j], lower[j], fractions[i]); });
      });
    });
  }
};

// Reports one of the warp's wrong labels. `pixel` is a thread's, as a flat index, or negative.
// The latch is across the bus, and in a map with one wrong label there are usually millions.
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
