// RoIAlign forward on CUDA: one launch for all levels. A block takes one box, chooses its level,
// and builds its two tap tables in shared memory once for all the channels that it pools.
//
//   pool_vectors  channels-last maps. Lanes are on channels, with 16-byte loads. A contiguous
//                 output is transposed through shared memory, so that stores coalesce too.
//   pool_rows     any other strides. Lanes are on the box's columns, so that a warp reads along
//                 map rows. Vertical sums are staged in shared memory and then summed across.
//
// Where many boxes read one map, it is copied to channels-last first.
#include "roi_align/cuda_layout.cuh"
#include "roi_align/cuda_tables.cuh"

namespace pyops::roi_align {
namespace {

using namespace cuda;

constexpr int kThreads = 224;  // Seven warps, which share the usual 7 or 14 rows of bins evenly.
constexpr int kWarps = kThreads / kWarp;
constexpr int kTableBytes = 22 * 1024;  // The shared memory for a box's tables.
constexpr int kSlabVectors = 32;        // pool_vectors: 16-byte vectors of channels per block.
constexpr int kStagedBins = 49;         // pool_vectors: bins per pass. Odd, against bank conflicts.
constexpr int kMinRunBins = 16;         // pool_vectors: the fewest bins that a block takes.
constexpr int kLineBytes = 32;          // pool_rows: bytes of channel sums in each lane.
constexpr int kStagedColumns = 64;   // pool_rows: columns per pass, and the limit on a bin's taps.
constexpr int kLinesPerBlock = 112;  // pool_rows: the most lines that a block takes.
constexpr int kBlocksToFillGpu = 512;  // About as many as a large GPU runs at once.
// With fewer (box, channel) pairs, a copy of the map saves less than its launch takes.
constexpr int kMinPlanesToCopy = 1 << 16;

// The highest occupancy at which each kernel does not spill registers.
template <class T>
constexpr int kVectorBlocksPerSm = sizeof(T) == 8 ? 2 : (sizeof(T) == 2 ? 3 : 4);
template <class T>
constexpr int kRowBlocksPerSm = sizeof(T) == 8 ? 2 : 4;

struct Params {
  Problem problem;
  Latch* latch;
  int slots;         // Taps per bin that the tables have room for; 0 if there are no tables.
  int stage_offset;  // In shared memory, after the tables.
  Divisor by_bins_y, by_bins_x;
  int64_t lines_per_block = 0;  // pool_rows.
  // pool_vectors: a block takes one run of a box's bins for one slab of channels.
  int bins_per_run = 0;
  Divisor by_runs{1};
};

template <class T>
__global__ void __launch_bounds__(kThreads, kVectorBlocksPerSm<T>)
    pool_vectors(const __grid_constant__ Params params) {
  using A = Acc<T>;
  constexpr int N = Vector<T>::kSize;
  const Problem& problem = params.problem;
  const Tables<A> tables(problem, params.slots, params.latch);
  const Region<A>& region = tables.header->region;
  if (!tables.usable()) return pool_without_tables<T, T>(problem, region);

  const View& map = problem.level[region.level].map;
  const int64_t row_bytes = map.stride[2] * sizeof(T), column_bytes = map.stride[3] * sizeof(T);
  const int bins = problem.bins_y() * problem.bins_x();
  const bool transposed = problem.pooled.stride[1] != 1;
  // Channel v * N + c of the slab is staged in row c * kSlabVectors + v, so that neighbouring lanes
  // write to different banks.
  T* const stage = shared_memory<T>(params.stage_offset);

  const auto [slab_index, bin_run] = params.by_runs(blockIdx.y);
  const int slab = slab_index * kSlabVectors * N;
  const int end_bin = std::min(bins, (bin_run + 1) * params.bins_per_run);
  const int vectors = std::min((problem.channels() - slab) / N, +kSlabVectors);
  const Divisor by_vectors(vectors);
  const T* const source = map.at<T>(region.image, slab);
  T* const target = problem.pooled.at<T>(blockIdx.x, slab);

  for (int first_bin = bin_run * params.bins_per_run; first_bin < end_bin;
       first_bin += kStagedBins) {
    const int staged = std::min(end_bin - first_bin, +kStagedBins);
    for (int item = threadIdx.x; item < staged * vectors; item += kThreads) {
      const auto [bin_in_pass, v] = by_vectors(item);
      const int bin = first_bin + bin_in_pass;
      const auto [i, j] = params.by_bins_x(bin);
      A sum[N] = {};
      const int rows = tables.in_bin_row(i), columns = tables.in_bin_column(j);
#pragma unroll 1
      for (int t = 0; t < columns; ++t) {
        const Tap<A> tap = tables.of_bin_column(j)[t];
        const T* const column_start = add_bytes(source + v * N, unsigned(tap.index) * column_bytes);
        const auto read = [&](int, unsigned y) {
          return load_vector<N>(add_bytes(column_start, y * row_bytes));
        };
        A column[N];
        sum_taps(tables.of_bin_row(i), rows, read, column);
#pragma unroll
        for (int c = 0; c < N; ++c) sum[c] = multiply_add(tap.weight, column[c], sum[c]);
      }
      Vector<T> result;
#pragma unroll
      for (int c = 0; c < N; ++c) result.item[c] = T(sum[c]);
      if (transposed) {
#pragma unroll
        for (int c = 0; c < N; ++c) {
          stage[(c * kSlabVectors + v) * kStagedBins + bin - first_bin] = result.item[c];
        }
      } else {
        store_vector(target + int64_t(bin) * problem.channels() + v * N, result);
      }
    }
    if (!transposed) continue;

    __syncthreads();
    for (int v = warp_index(); v < vectors; v += kWarps) {
      T* bins_out = target + int64_t(v * N) * bins + first_bin + lane_index();
#pragma unroll
      for (int c = 0; c < N; ++c, bins_out += bins) {
        const T* const row = stage + (c * kSlabVectors + v) * kStagedBins + lane_index();
#pragma unroll
        for (int bin = 0; bin < kStagedBins; bin += kWarp) {
          if (bin + lane_index() < staged) bins_out[bin] = row[bin];
        }
      }
    }
    __syncthreads();  // The next pass overwrites the stage.
  }
}

// A line is one row of bins for a group of channels. The channels left over by the full groups are
// each a group of their own.
template <class A>
constexpr int kLineChannels = kLineBytes / sizeof(A);

template <class A>
PYOPS_INLINE int channel_groups(const Problem& problem) {
  return problem.channels() / kLineChannels<A> + problem.channels() % kLineChannels<A>;
}

// The padding puts a line's channels in different shared-memory banks.
template <class A>
using LineStage = A[kLineChannels<A>][kStagedColumns + 1];

// Maps the positions of a line's stage to map columns. In a narrow box neighbouring bins share
// columns, so each column is staged once. Otherwise each bin gets `max_taps` positions of its own.
template <class A>
struct StageLayout {
  Range columns;
  int max_taps;
  bool narrow;
  int bins_per_pass;
  float bins_per_position;

  __device__ __forceinline__ StageLayout(const Header<A>& header, int bins_x)
      : columns(header.columns),
        max_taps(std::max(header.max_taps[1], 1)),
        narrow(columns.size() <=
               std::min(std::min(bins_x, +kStagedColumns) * max_taps, +kStagedColumns)),
        bins_per_pass(narrow ? bins_x : kStagedColumns / max_taps),
        bins_per_position(1.0f / max_taps) {}

  __device__ __forceinline__ int count(int bins) const {
    return narrow ? columns.size() : bins * max_taps;
  }

  // The map column staged at `position`, or -1 if no tap uses it.
  __device__ __forceinline__ int column_at(int position, const Tables<A>& tables,
                                           int first_bin) const {
    if (narrow) return columns.begin + position;
    // position / max_taps, without an integer division. Adding a half keeps the product away from
    // whole numbers, where rounding could change the result.
    const int bin = int((position + 0.5f) * bins_per_position), t = position - bin * max_taps;
    const int j = first_bin + bin;
    return t < tables.in_bin_column(j) ? tables.of_bin_column(j)[t].index : -1;
  }

  // The position of tap `t`, on column `x`, of this pass's bin `bin`.
  __device__ __forceinline__ int position_of(int x, int bin, int t) const {
    return narrow ? x - columns.begin : bin * max_taps + t;
  }
};

// A warp pools row `i` of the bins for N channels, from `source` to `target`. `source_bytes` has
// the map's strides for channels, rows and columns.
template <int N, class In, class Out, class A>
__device__ __forceinline__ void pool_line(const Problem& problem, const Tables<A>& tables,
                                          const StageLayout<A>& layout, int i, const In* source,
                                          const int64_t (&source_bytes)[3], Out* target,
                                          LineStage<A>& stage) {
  // In the horizontal pass, this many lanes split a bin's channels between them.
  constexpr int kBinLanes = std::min(N, 4);

  for (int first_bin = 0; first_bin < problem.bins_x(); first_bin += layout.bins_per_pass) {
    const int bins = std::min(problem.bins_x() - first_bin, layout.bins_per_pass);
#pragma unroll 1
    for (int position = lane_index(); position < layout.count(bins); position += kWarp) {
      const int x = layout.column_at(position, tables, first_bin);
      if (x < 0) continue;
      const In* const column_start = add_bytes(source, unsigned(x) * source_bytes[2]);
      const auto read = [&](int, unsigned y) {
        const In* pixel = add_bytes(column_start, y * source_bytes[1]);
        Vector<In, N> values;
#pragma unroll
        for (int c = 0; c < N; ++c, pixel = add_bytes(pixel, source_bytes[0]))
          values.item[c] = *pixel;
        return values;
      };
      A column[N];
      sum_taps(tables.of_bin_row(i), tables.in_bin_row(i), read, column);
#pragma unroll
      for (int c = 0; c < N; ++c) stage[c][position] = column[c];
    }
    __syncwarp();
    const int first_channel = lane_index() % kBinLanes;
#pragma unroll 1
    for (int bin = lane_index() / kBinLanes; bin < bins; bin += kWarp / kBinLanes) {
      const int j = first_bin + bin;
      const auto read = [&](int t, int x) {
        const int position = layout.position_of(x, bin, t);
        Vector<A, N / kBinLanes> values;
#pragma unroll
        for (int c = 0; c < N / kBinLanes; ++c)
          values.item[c] = stage[first_channel + c * kBinLanes][position];
        return values;
      };
      A sum[N / kBinLanes];
      sum_taps(tables.of_bin_column(j), tables.in_bin_column(j), read, sum);
      const int64_t* const stride = problem.pooled.stride;
#pragma unroll
      for (int c = 0; c < N / kBinLanes; ++c) {
        target[(first_channel + c * kBinLanes) * stride[1] + unsigned(j) * stride[3]] = Out(sum[c]);
      }
    }
    __syncwarp();  // The next pass overwrites the stage.
  }
}

template <class In, class Out>
__global__ void __launch_bounds__(kThreads, kRowBlocksPerSm<In>)
    pool_rows(const __grid_constant__ Params params) {
  using A = Acc<Out>;
  constexpr int N = kLineChannels<A>;
  const Problem& problem = params.problem;
  const Tables<A> tables(problem, params.slots, params.latch);
  const Region<A>& region = tables.header->region;
  if (!tables.usable()) return pool_without_tables<In, Out>(problem, region);

  const View& map = problem.level[region.level].map;
  const In* const image = map.at<In>(region.image);
  constexpr int64_t kBytes = sizeof(In);
  const int64_t map_bytes[3] = {map.stride[1] * kBytes, map.stride[2] * kBytes,
                                map.stride[3] * kBytes};
  const StageLayout<A> layout(*tables.header, problem.bins_x());
  LineStage<A>& stage = shared_memory<LineStage<A>>(params.stage_offset)[warp_index()];

  const int groups = channel_groups<A>(problem), full_groups = problem.channels() / N;
  // The box's lines are numbered row by row in each group, and a block takes a run of them.
  const int64_t lines = int64_t(groups) * problem.bins_y();
  const int64_t first = blockIdx.y * params.lines_per_block + warp_index();
  const int64_t end = std::min(lines, (blockIdx.y + 1) * params.lines_per_block);
  int group = int(first / problem.bins_y()), i = int(first % problem.bins_y());
  for (int lines_left = int(end - first); lines_left > 0; lines_left -= kWarps) {
    const int channel = group < full_groups ? group * N : group + full_groups * (N - 1);
    const In* const source = add_bytes(image, unsigned(channel) * map_bytes[0]);
    Out* const target = problem.pooled.at<Out>(blockIdx.x, unsigned(channel), unsigned(i));
    if (group < full_groups) {
      pool_line<N>(problem, tables, layout, i, source, map_bytes, target, stage);
    } else {
      pool_line<1>(problem, tables, layout, i, source, map_bytes, target, stage);
    }
    const auto [groups_passed, row] = params.by_bins_y(i + kWarps);
    group += groups_passed;
    i = row;
  }
}

// The tables' taps per bin: as many as any box can have, if they fit in kTableBytes.
template <class A>
int table_slots(const Problem& problem) {
  const int bins = problem.bins_y() + problem.bins_x();
  const int fitting = (kTableBytes / bins - int(sizeof(int))) / int(sizeof(Tap<A>));
  const int wanted = problem.sampling_ratio > 0 ? 2 * problem.sampling_ratio : kStagedColumns;
  return std::max(std::min({wanted, fitting, kStagedColumns}), 0);
}

// Whether to copy the map to channels-last first. The copy reads and writes each pixel once. It
// pays if the bins read each pixel several times, because those reads then use all of every 32-byte
// sector that they load.
template <class T>
bool copy_pays(const Problem& problem) {
  constexpr int kTapsPerBin = 16, kMinReadsPerPixel = 4;
  const View& map = problem.level[0].map;
  const double boxes = problem.box_count(), bins = problem.bins_y() * problem.bins_x();
  const double pixels = double(map.size[0]) * map.size[2] * map.size[3];
  return problem.levels == 1 && problem.channels() % Vector<T>::kSize == 0 &&
         problem.channels() >= kWarp && boxes * problem.channels() >= kMinPlanesToCopy &&
         boxes * bins * kTapsPerBin >= kMinReadsPerPixel * pixels;
}

template <class In, class Out>
void pool(const Problem& problem, Context& context) {
  using A = Acc<Out>;
  Params params{problem,
                context.latch,
                table_slots<A>(problem),
                0,
                Divisor(problem.bins_y()),
                Divisor(problem.bins_x())};
  params.stage_offset =
      ceil_div(Tables<A>::bytes(problem.bins_y() + problem.bins_x(), params.slots), 16) * 16;
  // Boxes vary fastest in the grid, so that concurrent blocks read the same channels and hit in L2.
  const int boxes = problem.box_count();
  const int blocks_per_box = std::max(kBlocksToFillGpu / std::max(boxes, 1), 1);

  if constexpr (std::is_same_v<In, Out>) {
    constexpr int N = Vector<In>::kSize;
    const auto has_vectors = [](const Level& level) {
      return has_channel_vectors<In, N>(level.map);
    };
    Level* const levels = params.problem.level;
    if (!has_vectors(levels[0]) && copy_pays<In>(problem)) {
      levels[0].map = channels_last_copy(levels[0].map, N, context);
    }
    const int slabs = ceil_div(problem.channels(), kSlabVectors * N);
    if (slabs > 0 && slabs <= kMaxGridY &&
        std::all_of(levels, levels + problem.levels, has_vectors)) {
      constexpr int kStageBytes = kSlabVectors * kStagedBins * sizeof(Vector<In>);
      static_assert(sizeof(Header<A>) + kTableBytes + kStageBytes <= kMaxSharedBytes);
      const int bins = problem.bins_y() * problem.bins_x();
      params.bins_per_run =
          std::max(ceil_div(bins, std::max(blocks_per_box / slabs, 1)), +kMinRunBins);
      const int runs = ceil_div(bins, params.bins_per_run);
      params.by_runs = Divisor(runs);
      return launch(context, pool_vectors<In>, boxes, slabs * runs, kThreads,
                    params.stage_offset + kStageBytes, params);
    }
  }

  // With no channels the launch still checks the boxes.
  const int64_t lines = int64_t(std::max(channel_groups<A>(problem), 1)) * problem.bins_y();
  const int64_t wanted = std::min<int64_t>(ceil_div(lines, blocks_per_box), kLinesPerBlock);
  params.lines_per_block = ceil_div(std::max(wanted, ceil_div(lines, kMaxGridY)), kWarps) * kWarps;
  launch(context, pool_rows<In, Out>, boxes, ceil_div(lines, params.lines_per_block), kThreads,
         params.stage_offset + kWarps * sizeof(LineStage<A>), params);
}

}  // namespace

void forward(const Problem& problem, Context& context) {
  dispatch_forward(problem, [&]<class In, class Out>() { pool<In, Out>(problem, context); });
}

}  // namespace pyops::roi_align
