// NMS on the CPU. Each box, best first, is compared with its rivals, a vector of them at a time,
// until one suppresses it. Its rivals are the kept boxes of its class, or all the better ones where
// suppression is not greedy.
#include <span>
#include <unordered_map>
#include <vector>

#include "common/cpu/box_vectors.h"
#include "common/cpu/parallel.h"
#include "common/cpu/sort.h"
#include "nms/math.h"

namespace pyops::nms {
namespace {

using namespace cpu;

// A batch of boxes meets the rivals before it in parallel, and then its boxes meet each other in
// turn. Small batches leave less to do in turn, but each opens a parallel region, which is slow
// when other processes share the cores. So batches double, up to a share of all boxes.
constexpr int kFirstBatch = 256;
constexpr int kLargeBatches = 6;
// A batch that takes fewer nanoseconds than this gets no parallel region.
constexpr double kMinParallelCost = 40e3;
constexpr double kCostPerVector = 1.5;

// The boxes of one class that can suppress later ones.
template <class Rule>
using Rivals = BoxVectors<Rule::template Box, typename Rule::Scalar>;

// Whether a box in the vectors from `first` on suppresses this one.
template <class Rule, class Box>
PYOPS_FLATTEN bool is_suppressed(const Rule rule, const Box& box, const Rivals<Rule>& rivals,
                                 int first) {
  const auto worse = Rivals<Rule>::in_every_lane(box);
  for (int i = first, end = rivals.size(); i < end; ++i) {
    const auto lanes = rule.may_suppress(rivals[i], worse);
    if (!any(lanes)) continue;
    if constexpr (Rule::kScreens) {
      if (!any(lanes & rule.suppresses(rivals[i], worse))) continue;
    }
    return true;
  }
  return false;
}

// The boxes' indices, best first. Where few boxes are wanted, the best few are ranked first, and
// the rest only if those run out.
class Ranks {
 public:
  explicit Ranks(const Problem& problem) : keys_(problem.scores.size[0]) {
    dispatch_float(problem.scores.dtype, [&]<class T>() {
      for (size_t i = 0; i < keys_.size(); ++i) keys_[i] = descending_key(*problem.scores.at<T>(i));
    });
    constexpr int kSamples = 64;
    const int64_t count = keys_.size(), rank = 1 + kSamples * 3 * int64_t(problem.max_kept) / count;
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

template <class Rule>
int suppress_by(const Rule& rule, const Problem& problem) {
  struct Entry {
    typename Rule::template Box<typename Rule::Scalar> box;
    Rivals<Rule>* rivals;
    int seen;  // The vectors that it need not meet again, or -1 once it is suppressed.
  };
  Ranks ranks(problem);
  std::unordered_map<int64_t, Rivals<Rule>> classes;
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
      Rivals<Rule>& rivals = classes[class_key(problem.classes, index)];
      batch[i] = {rule.read(problem.boxes, index), &rivals, 0};
      vectors += rivals.size();
    }
    const double cost = vectors * kCostPerVector;
    if (const Tasks tasks(size, cost, 16); cost >= kMinParallelCost && tasks.workers() > 1) {
      tasks.run([&](int64_t i, int) {
        auto& [box, rivals, seen] = batch[i];
        seen = is_suppressed(rule, box, *rivals, 0) ? -1 : std::max(rivals->size() - 1, 0);
      });
    }
    for (int i = 0; i < size; ++i) {
      const auto& [box, rivals, seen] = batch[i];
      const bool is_kept = seen >= 0 && !is_suppressed(rule, box, *rivals, seen);
      if (is_kept || !problem.greedy) rivals->add(box);
      if (!is_kept) continue;
      problem.kept[count] = order[i];
      if (++count == problem.max_kept) return count;
    }
  }
  return count;
}

}  // namespace

int suppress(const Problem& problem, Context&, const Ranking&) {
  return dispatch_rule(problem, [&](const auto& rule) { return suppress_by(rule, problem); });
}

}  // namespace pyops::nms
