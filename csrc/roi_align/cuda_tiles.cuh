// RoIAlign's backward cuts the maps into tiles. The kernel here finds which boxes touch each tile,
// and estimates each tile's work.
#pragma once

#include "common/cuda/kernel.cuh"
#include "roi_align/math.h"

namespace pyops::roi_align {

constexpr int kTile = 8;  // Pixels on a side.
constexpr int kPlaceWarps = 4;
constexpr int kTilesInFlight = 8;  // Atomics that a lane starts before it waits for the first.

struct Tile {
  int level, image, y, x;
};

struct Footprint {
  Range rows, columns;
  int image, level;
};

// A tile's workload. It is cleared by a memset and grown by atomics, so the start of its range of
// boxes is stored as a distance from the end. A term is one bin's contribution to one row of a
// tile.
struct alignas(16) TileWork {
  unsigned long long terms;  // An estimate.
  int end, begin_from_end;   // The tile's boxes are among [box_count - begin_from_end, end).
};

template <class A>
struct Tiling {
  Problem problem;
  Region<A>* regions;                 // [K]
  Footprint* footprints;              // [K]
  TileWork* workloads;                // [tiles]
  unsigned long long* crowded_count;  // The length of `crowded`.
  int64_t* crowded;                   // The numbers of the crowded tiles, in no fixed order.
  // Tiles are numbered from the coarsest level, whose tiles meet the most boxes and so start first.
  int64_t first_tile[kMaxLevels];
  int64_t tiles;
  unsigned crowded_terms;  // A tile with at least this many terms is crowded.

  PYOPS_INLINE int tiles_down(int level) const {
    return ceil_div(int(problem.level[level].map.size[2]), kTile);
  }
  PYOPS_INLINE int tiles_across(int level) const {
    return ceil_div(int(problem.level[level].map.size[3]), kTile);
  }

  PYOPS_INLINE int64_t number_of(const Tile& tile) const {
    const int64_t row = int64_t(tile.image) * tiles_down(tile.level) + tile.y / kTile;
    return first_tile[tile.level] + row * tiles_across(tile.level) + tile.x / kTile;
  }

  PYOPS_INLINE Tile tile_at(int64_t number) const {
    int level = 0;
    while (number < first_tile[level]) ++level;
    number -= first_tile[level];
    const int64_t row = number / tiles_across(level), image = row / tiles_down(level);
    return {level, int(image), int(row - image * tiles_down(level)) * kTile,
            int(number - row * tiles_across(level)) * kTile};
  }
};

// About how many terms a box has in each of its `down` by `across` tiles.
template <class A>
PYOPS_INLINE int terms_per_tile(const Tiling<A>& tiling, const Axis<A>& y, int down, int across) {
  const Problem& problem = tiling.problem;
  const A rows_per_bin = std::min(2 * y.samples, std::fabs(y.bin) + 2);
  const A terms_down =
      std::min(A(problem.bins_y()) * rows_per_bin / A(down), A(problem.bins_y()) * kTile);
  return clamp_to_int(terms_down * (A(problem.bins_x()) / A(across) + 1), 1, tiling.crowded_terms);
}

// The tiles along one axis that hold any of `pixels`.
PYOPS_INLINE Range tiles_holding(Range pixels, int size) {
  return {pixels.begin / kTile, ceil_div(std::min(pixels.end, size), kTile)};
}

// A warp locates one box, and its lanes add the box to the workloads of its tiles.
template <class A>
__global__ void __launch_bounds__(kPlaceWarps* cuda::kWarp, 1)
    place_boxes(const __grid_constant__ Tiling<A> tiling) {
  const Problem& problem = tiling.problem;
  const int k = blockIdx.x * kPlaceWarps + cuda::warp_index();
  if (k >= problem.box_count()) return;
  const auto region = locate<A>(problem, k, [](const WrongValue&) {});
  const Footprint footprint{region.y.footprint(problem.bins_y()),
                            region.x.footprint(problem.bins_x()), region.image, region.level};
  if (cuda::lane_index() == 0) {
    tiling.regions[k] = region;
    tiling.footprints[k] = footprint;
  }

  const Range down = tiles_holding(footprint.rows, region.y.size);
  const Range across = tiles_holding(footprint.columns, region.x.size);
  if (down.empty() || across.empty()) return;
  const unsigned long long terms = terms_per_tile(tiling, region.y, down.size(), across.size());
  const int64_t corner =
      tiling.number_of({region.level, region.image, down.begin * kTile, across.begin * kTile});
  const int64_t count = int64_t(down.size()) * across.size();
  const int pitch = tiling.tiles_across(region.level);
  for (int64_t first = cuda::lane_index(); first < count; first += kTilesInFlight * cuda::kWarp) {
    const int tiles = int(std::min<int64_t>(ceil_div(count - first, cuda::kWarp), +kTilesInFlight));
    int64_t number[kTilesInFlight];
    unsigned long long terms_before[kTilesInFlight];
    cuda::unrolled<kTilesInFlight>(tiles, [&](int i) {
      const int64_t index = first + i * cuda::kWarp;
      number[i] = corner + index + index / across.size() * (pitch - across.size());
      TileWork& workload = tiling.workloads[number[i]];
      atomicMax(&workload.end, k + 1);
      atomicMax(&workload.begin_from_end, problem.box_count() - k);
      terms_before[i] = atomicAdd(&workload.terms, terms);
    });
    cuda::unrolled<kTilesInFlight>(tiles, [&](int i) {
      // Exactly one box takes a tile over the limit, and that box lists it.
      if (terms_before[i] < tiling.crowded_terms &&
          terms_before[i] + terms >= tiling.crowded_terms) {
        tiling.crowded[atomicAdd(tiling.crowded_count, 1ull)] = number[i];
      }
    });
  }
}

template <class A>
Tiling<A> make_tiling(const Problem& problem, int crowded_terms, Context& context) {
  Tiling<A> tiling{};
  tiling.problem = problem;
  tiling.crowded_terms = crowded_terms;
  for (int level = problem.levels - 1; level >= 0; --level) {
    tiling.first_tile[level] = tiling.tiles;
    tiling.tiles += problem.images() * tiling.tiles_down(level) * tiling.tiles_across(level);
  }
  tiling.regions = context.scratch<Region<A>>(problem.box_count());
  tiling.footprints = context.scratch<Footprint>(problem.box_count());
  tiling.crowded = context.scratch<int64_t>(tiling.tiles);
  // The count lies after the workloads, so that one memset clears both.
  tiling.workloads = context.scratch<TileWork>(tiling.tiles + 1);
  tiling.crowded_count = &tiling.workloads[tiling.tiles].terms;
  cuda::fill_bytes(context, tiling.workloads, 0, (tiling.tiles + 1) * sizeof(TileWork));
  cuda::launch(context, place_boxes<A>, ceil_div(problem.box_count(), kPlaceWarps), 1,
               kPlaceWarps * cuda::kWarp, 0, tiling);
  return tiling;
}

}  // namespace pyops::roi_align
