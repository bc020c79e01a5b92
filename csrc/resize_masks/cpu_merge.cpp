// Merging masks on the CPU. A task settles a band of rows of one image, a tile at a time, so that
// the best bids so far stay in the cache.
#include "resize_masks/merge.h"

#include "resize_masks/cpu_resizer.h"

namespace pyops::resize_masks {
namespace {

constexpr int kTileRows = 32, kTileColumns = 256;

// The best bid so far for each pixel of a tile, and the bits of its Claim.
template <class A>
class Auction {
  using V = cpu::Vec<A>;
  using Claims = cpu::Integers<A>;
  static constexpr int L = cpu::kLanes<A>;

 public:
  void open(const Window& tile) {
    tile_ = tile, floor_ = -kInfinity<A>;
    for (int row = 0; row < tile.rows.size(); ++row) {
      std::fill_n(best_[row], ceil_div(tile.columns.size(), L),
                  TopBid<V, Claims>::template none<A>());
    }
  }

  // Makes a mask's bids. Returns how many of its pixels are above the threshold.
  template <Activation kActivation>
  int bid(const Resizer<A>& resizer, int mask, A score, A threshold) {
    const Claims outside = Claims{} + Claim::of(mask, false).bits;
    const Claims inside = Claims{} + Claim::of(mask, true).bits;
    const int top = tile_.rows.begin, left = tile_.columns.begin, right = tile_.columns.end;
    int area = 0;
    V lowest = cpu::broadcast(kInfinity<A>);
    resizer.for_each_row([=, this, &area, &lowest](int y, auto logits_at) {
      TopBid<V, Claims>* best = best_[y - top];
      int row_area = 0;
      V low = lowest;
      for (int x = left; x < right; x += L, ++best) {
        const V logits = logits_at(x);
        const unsigned lanes_in_tile = (1u << std::min(L, right - x)) - 1;
        row_area += cpu::count_lanes(cpu::lane_bits(logits > threshold) & lanes_in_tile);
        const Claims claims = logits > threshold ? inside : outside;
        best->offer(score * activate(kActivation, logits, threshold), claims);
        low = best->value < low ? best->value : low;
      }
      area += row_area, lowest = low;
    });
    floor_ = -cpu::lane_max(-lowest);
    return area;
  }

  // No pixel's best bid is lower.
  A floor() const { return floor_; }

  // Writes the winners into an image that is `width` wide, and counts the pixels of each Claim.
  void close(int64_t* indices, bool* inside, int64_t width, int* claimed) const {
    for (int y = tile_.rows.begin; y < tile_.rows.end; ++y) {
      const TopBid<V, Claims>* best = best_[y - tile_.rows.begin];
      for (int x = tile_.columns.begin; x < tile_.columns.end; x += L, ++best) {
        const int64_t pixel = y * width + x;
        const int count = std::min(L, tile_.columns.end - x);
        const Claim first{int(best->claim[0])};
        if (count == L && !cpu::any(best->claim != first.bits)) {
          std::fill_n(indices + pixel, L, first.mask());
          std::fill_n(inside + pixel, L, first.is_inside());
          claimed[first.bits] += L;
          continue;
        }
        for (int lane = 0; lane < count; ++lane) {
          const Claim claim{int(best->claim[lane])};
          indices[pixel + lane] = claim.mask(), inside[pixel + lane] = claim.is_inside();
          ++claimed[claim.bits];
        }
      }
    }
  }

 private:
  Window tile_;
  A floor_;
  TopBid<V, Claims> best_[kTileRows][kTileColumns / L];
};

template <class A>
class Merger {
 public:
  Merger(const Problem& problem, const Merge& merge, Context& context)
      : problem_(problem),
        merge_(merge),
        masks_(int(problem.masks.size[1])),
        bands_(ceil_div(problem.height, kTileRows)),
        plan_(problem, context),
        tasks_(problem.masks.size[0] * bands_,
               problem.count() * (100 + problem.pixels() / 16.0 + plan_.image.cells.area() / 8.0)),
        rows_(Resizer<A>::allocate(problem, plan_, tasks_, context)),
        auctions_(context, tasks_, 1),
        bidders_(context, tasks_, masks_),
        order_(context, tasks_, masks_),
        claimed_(context, tasks_, 2 * int64_t(masks_)) {}

  void run() const {
    tasks_.run([&](int64_t task, int worker) {
      const int64_t image = task / bands_;
      const int top = int(task % bands_) * kTileRows;
      const Window band{{top, std::min(top + kTileRows, problem_.height)}, {0, problem_.width}};
      int* const claimed = claimed_[worker];
      std::fill_n(claimed, 2 * int64_t(masks_), 0);
      for_each_tile(band, kTileRows, kTileColumns,
                    [&](const Window& tile) { settle(image, tile, worker); });
      for (int mask = 0; mask < masks_; ++mask) {
        const int inside = claimed[Claim::of(mask, true).bits];
        add_area(image, Merge::kWon, mask, inside + claimed[Claim::of(mask, false).bits]);
        add_area(image, Merge::kWonInside, mask, inside);
      }
    });
  }

 private:
  void add_area(int64_t image, Merge::Area kind, int mask, int pixels) const {
    if (pixels == 0) return;
    std::atomic_ref(merge_.area(image, kind, mask)).fetch_add(pixels, std::memory_order_relaxed);
  }

  void settle(int64_t image, const Window& tile, int worker) const {
    const A threshold = A(problem_.threshold);
    const Region<A> region = plan_.region(tile);
    const auto resizer = [&](int mask) {
      return Resizer<A>(problem_, plan_, rows_[worker], image * masks_ + mask, region);
    };
    Bidder<A>* const bidders = bidders_[worker];
    Leader<A> leader{-kInfinity<A>, 0};
    for (int mask = 0; mask < masks_; ++mask) {
      bidders[mask] = Bidder<A>::of(resizer(mask).bounds(), merge_.scores.read<A>(image, mask),
                                    merge_.activation, threshold);
      leader.offer(bidders[mask].bids.low, mask);
    }

    int* const order = order_[worker];
    int count = 0;
    for (int mask = 0; mask < masks_; ++mask) {
      if (bidders[mask].matters(mask, leader)) order[count++] = mask;
    }
    std::sort(order, order + count,
              [&](int a, int b) { return bidders[a].precedes(a, bidders[b], b); });

    Auction<A>& auction = *auctions_[worker];
    const auto bid = merge_.activation == Activation::kSigmoid
                         ? &Auction<A>::template bid<Activation::kSigmoid>
                     : merge_.activation == Activation::kIdentity
                         ? &Auction<A>::template bid<Activation::kIdentity>
                         : &Auction<A>::template bid<Activation::kStep>;
    auction.open(tile);
    for (const int mask : std::span(order, count)) {
      if (!bidders[mask].matters_above(auction.floor())) continue;
      const int area = (auction.*bid)(resizer(mask), mask, bidders[mask].score, threshold);
      add_area(image, Merge::kAboveThreshold, mask, area);
    }
    const int64_t first_pixel = image * problem_.pixels();
    auction.close(merge_.indices + first_pixel, merge_.inside + first_pixel, problem_.width,
                  claimed_[worker]);
  }

  const Problem& problem_;
  const Merge& merge_;
  const int masks_, bands_;  // Of each image.
  const Plan<A> plan_;
  const cpu::Tasks tasks_;
  const cpu::PerWorker<A> rows_;
  const cpu::PerWorker<Auction<A>> auctions_;
  const cpu::PerWorker<Bidder<A>> bidders_;
  const cpu::PerWorker<int> order_;    // The masks that matter in a tile, as they bid.
  const cpu::PerWorker<int> claimed_;  // The pixels of a band, by the bits of their Claim.
};

}  // namespace

void merge_masks(const Problem& problem, const Merge& merge, Context& context) {
  dispatch_sum_type(problem, [&]<class A>() { Merger<A>(problem, merge, context).run(); });
}

}  // namespace pyops::resize_masks
