// NMS on the CPU. Each box, best first, is compared with the kept boxes of its class, a vector of
// them at a time, until one suppresses it.
#include <span>
#include <unordered_map>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/sort.h"
#include "common/cpu/vector_math.h"
#include "nms/math.h"

namespace pyops::nms {
namespace {

using namespace cpu;

// A batch of boxes meets those kept before it in parallel, and then its boxes meet each other in
// turn. Small batches leave less to do in turn, but each opens a parallel region, which is slow
// when other processes share the cores. So batches double, up to a share of all boxes.
constexpr int kFirstBatch = 256;
constexpr int kLargeBatches = 6;
// A batch that takes fewer nanoseconds than this gets no parallel region.
constexpr double kMinParallelCost = 40e3;
constexpr double kCostPerVector = 1.5;

template <class A>
class Kept {
 public:
  int vectors() const { return int(vectors_.size()); }

  void add(const Candidate<A>& box) {
    const int lane = count_++ % kLanes<A>;
    if (lane == 0) vectors_.emplace_back().area = broadcast(kNaN<A>);
    Candidate<Vec<A>>& last = vectors_.back();
    last.x1[lane] = box.x1, last.y1[lane] = box.y1, last.x2[lane] = box.x2, last.y2[lane] = box.y2;
    last.area[lane] = box.area;
  }

  // Whether a box in the vectors from `first` on suppresses this one.
  PYOPS_FLATTEN bool suppresses(const Candidate<A>& box, int first, A threshold) const {
    const Candidate<Vec<A>> own{broadcast(box.x1), broadcast(box.y1), broadcast(box.x2),
                                broadcast(box.y2), broadcast(box.area)};
    for (int i = first; i < vectors(); ++i) {
      if (any(vectors_[i].overlaps(own, threshold))) return true;
    }
    return false;
  }

 private:
  std::vector<Candidate<Vec<A>>> vectors_;
  int count_ = 0;
};

// The boxes' indices, best first. Where few boxes are wanted, the best few are ranked first, and
// the rest only if those run out.
class Ranks {
 public:
  explicit Ranks(const Problem& problem) : keys_(problem.scores.size[0]) {
    dispatch_float(problem.scores.dtype, [&]<class T>() {
      for (size_t i = 0; i < keys_.size(); ++i) keys_[i] = descending_key(*problem.scores.at<T>(i));
    });
    constexpr int kSamples = 64;
    const int64_t count = keys_.size(), rank = 1 + kSamples * 3 * int64_t(problem.most) / count;
    if (count < 8 * kSamples || rank >= kSamples / 2) return;
    uint64_t samples[kSamples];
    for (int i = 0; i < kSamples; ++i) samples[i] = keys_[i * count / kSamples];
    std::nth_element(samples, samples + rank, samples + kSamples);
    last_of_best_ = samples[rank];
  }

  // Up to `batch_size` more, or none at the end.
  std::span<const int> next(int batch_size) {
    for (; taken_ == order_.size() && parts_ < 2; ++parts_) {
      std::vector<int> part(keys_.size());
      int count = 0;
      for (size_t i = 0; i < keys_.size(); ++i) {
        part[count] = i;
        count += (keys_[i] > last_of_best_) == parts_;
      }
      order_ = order_by(count, [&](int i) { return keys_[part[i]]; });
      for (int& index : order_) index = part[index];
      taken_ = 0;
    }
    const size_t size = std::min<size_t>(batch_size, order_.size() - taken_);
    return std::span(order_).subspan(std::exchange(taken_, taken_ + size), size);
  }

 private:
  std::vector<uint64_t> keys_;
  uint64_t last_of_best_ = std::numeric_limits<uint64_t>::max();
  int parts_ = 0;
  std::vector<int> order_;
  size_t taken_ = 0;
};

template <class A>
int suppress_as(const Problem& problem) {
  struct Entry {
    Candidate<A> box;
    Kept<A>* kept;
    int seen;  // The vectors that it need not meet again, or -1 once it is suppressed.
  };
  const A threshold = threshold_as<A>(problem);
  Ranks ranks(problem);
  std::unordered_map<int64_t, Kept<A>> classes;
  int count = 0;
  const int max_batch = std::max<int64_t>(kFirstBatch, problem.scores.size[0] / kLargeBatches);
  std::vector<Entry> batch;
  for (int ranked = 0;;) {
    const std::span<const int> order = ranks.next(std::clamp(ranked, kFirstBatch, max_batch));
    if (order.empty()) break;
    const int size = int(order.size());
    ranked += size;
    batch.resize(size);
    double vectors = 0;
    for (int i = 0; i < size; ++i) {
      const int64_t index = order[i];
      Kept<A>& kept = classes[class_key(problem.classes, index)];
      batch[i] = {Candidate<A>::read(problem, index), &kept, 0};
      vectors += kept.vectors();
    }
    const double cost = vectors * kCostPerVector;
    if (const Tasks tasks(size, cost, 16); cost >= kMinParallelCost && tasks.workers() > 1) {
      tasks.run([&](int64_t i, int) {
        const Kept<A>& kept = *batch[i].kept;
        batch[i].seen =
            kept.suppresses(batch[i].box, 0, threshold) ? -1 : std::max(kept.vectors() - 1, 0);
      });
    }
    for (int i = 0; i < size; ++i) {
      const auto& [box, kept, seen] = batch[i];
      if (seen < 0 || kept->suppresses(box, seen, threshold)) continue;
      kept->add(box);
      problem.kept[count] = order[i];
      if (++count == problem.most) return count;
    }
  }
  return count;
}

}  // namespace

int suppress(const Problem& problem, Context&, const Ranking&) {
  return problem.boxes.dtype == DType::Float64 ? suppress_as<double>(problem)
                                               : suppress_as<float>(problem);
}

}  // namespace pyops::nms
