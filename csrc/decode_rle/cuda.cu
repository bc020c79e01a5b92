// Masks from edges on CUDA. A block draws a tile. Each thread searches the edges for a column of 32
// pixels, and warps transpose those words into rows, which are written as vectors of bytes.
#include "common/cuda/kernel.cuh"
#include "decode_rle/kernels.h"

namespace pyops::decode_rle {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kVectorBytes = 16;
// A word holds a column of the tile, and a warp writes a row in one instruction.
constexpr int kTileRows = 32, kTileColumns = kWarp * kVectorBytes;
// The spare word lets a lane read past its row, and spreads a column over the banks.
constexpr int kRowWords = kTileColumns / kWarp + 1;

struct Params {
  Problem problem;
  Divisor by_tiles_across;
};

// A bit for each of the 32 pixels from `position` on.
__device__ __forceinline__ unsigned column_word(const int* edges, Range range, int position) {
  int i = first_where(range, [&](int k) { return edges[k] > position; });
  unsigned word = (i - range.begin) % 2 ? ~0u : 0;
  for (; i < range.end; ++i) {
    const unsigned row = unsigned(edges[i]) - position;
    if (row >= kTileRows) break;
    word ^= ~0u << row;
  }
  return word;
}

// Bit j of lane i trades places with bit i of lane j.
__device__ __forceinline__ unsigned transposed(unsigned word) {
  unsigned low = 0xffff;
#pragma unroll
  for (int run = kWarp / 2; run > 0; run /= 2, low ^= low << run) {
    const unsigned other = __shfl_xor_sync(kAllLanes, word, run);
    word = lane_index() & run ? (word & ~low) | (other >> run & low)
                              : (word & low) | (other << run & ~low);
  }
  return word;
}

// A warp writes `count` bytes: vectors where they are aligned, and single ones at both ends.
// bits_at(x) has a bit for each of the kVectorBytes pixels from x on.
template <class BitsAt>
__device__ __forceinline__ void write_row(uint8_t* target, int count, BitsAt bits_at) {
  const int head = std::min(int(-reinterpret_cast<uintptr_t>(target) % kVectorBytes), count);
  const int tail = count - (count - head) % kVectorBytes, lane = lane_index();
  if (const int x = head + lane * kVectorBytes; x < tail) {
    const unsigned bits = bits_at(x);
    Vector<unsigned> bytes;
    // The product puts each of four bits at the bottom of a byte.
    unrolled<4>(4, [&](int i) { bytes.item[i] = (bits >> 4 * i & 15) * 0x00204081 & 0x01010101; });
    store_vector(reinterpret_cast<unsigned*>(target + x), bytes);
  }
  const int x = lane < head ? lane : tail + lane - head;
  if (x < count) target[x] = bits_at(x) & 1;
}

__global__ void __launch_bounds__(kThreads, 4) draw_tiles(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const auto [band, strip] = params.by_tiles_across(blockIdx.x);
  const int top = band * kTileRows, left = strip * kTileColumns;
  const int rows = std::min(problem.height - top, +kTileRows);
  const int columns = std::min(problem.width - left, +kTileColumns);
  unsigned* const tile = shared_memory<unsigned>();

  for (int64_t n = blockIdx.y; n < problem.count; n += gridDim.y) {
    const Range range = problem.edges_of(n);
    const int first = range.empty() ? 0 : problem.edges[range.begin];
    const int last = range.empty() ? 0 : problem.edges[range.end - 1];
    bool has_pixels = false;
#pragma unroll
    for (int x = threadIdx.x; x < kTileColumns; x += kThreads) {
      const int position = (left + std::min(x, columns)) * problem.height + top;
      const bool is_inside = x < columns && position + kTileRows > first && position < last;
      unsigned word = is_inside ? column_word(problem.edges, range, position) : 0;
      if (__any_sync(kAllLanes, word != 0)) {
        word = transposed(word);
        has_pixels = true;
      }
      tile[lane_index() * kRowWords + x / kWarp] = word;
    }
    has_pixels = __syncthreads_or(has_pixels);

    uint8_t* target =
        problem.masks + (n * problem.height + top + warp_index()) * problem.width + left;
    for (int y = warp_index(); y < rows; y += kWarps, target += kWarps * problem.width) {
      if (!has_pixels) {
        write_row(target, columns, [](int) { return 0u; });
        continue;
      }
      const unsigned* const words = tile + y * kRowWords;
      write_row(target, columns, [&](unsigned x) {
        return __funnelshift_r(words[x / kWarp], words[x / kWarp + 1], x);
      });
    }
    __syncthreads();  // The next mask takes the tile.
  }
}

}  // namespace

void draw(const Problem& problem, Context& context) {
  const int64_t tiles_across = ceil_div(problem.width, kTileColumns);
  launch(context, draw_tiles, tiles_across * ceil_div(problem.height, kTileRows), problem.count,
         kThreads, kTileRows * kRowWords * sizeof(unsigned),
         Params{problem, Divisor(tiles_across)});
}

}  // namespace pyops::decode_rle
