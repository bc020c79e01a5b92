// Tasks on torch's thread pool.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "common/context.h"

namespace pyops::cpu {

int max_workers();

// Calls work(0) to work(workers - 1), in parallel where that is possible and pays. `cost` is as
// for Tasks. Every worker has the caller's floating-point mode.
void run_workers(int workers, double cost, const std::function<void(int)>& work);

// Hands out task numbers to workers as they come free. A task's result must not depend on who
// runs it: that is what makes the output the same at any thread count.
class Tasks {
 public:
  // `cost` estimates the whole job in nanoseconds; small jobs are not worth waking a thread for.
  // A worker takes up to `run` consecutive tasks at a time.
  Tasks(int64_t count, double cost, int64_t run = 1)
      : count_(count),
        cost_(cost),
        workers_(int(
            std::clamp<double>(std::min<double>(cost / kCostPerWorker, count), 1, max_workers()))),
        run_(std::clamp<int64_t>(count / (kRunsPerWorker * workers_), 1, run)) {}

  int workers() const { return workers_; }

  // Calls f(task, worker) for every task. A worker starts on its own share of them and then helps
  // with the others'. Workers thus write far apart, and seldom wait to fault in the same huge page.
  template <class F>
  void run(F f) const {
    struct alignas(64) Counter {
      std::atomic<int64_t> taken = 0;
    };
    std::vector<Counter> counters(workers_);
    run_workers(workers_, cost_, [&](int worker) {
      for (int step = 0; step < workers_; ++step) {
        const int share = (worker + step) % workers_;
        const int64_t first = count_ * share / workers_, last = count_ * (share + 1) / workers_;
        std::atomic<int64_t>& taken = counters[share].taken;
        for (int64_t begin;
             (begin = first + taken.fetch_add(run_, std::memory_order_relaxed)) < last;) {
          const int64_t end = std::min(begin + run_, last);
          for (int64_t task = begin; task < end; ++task) f(task, worker);
        }
      }
    });
  }

 private:
  static constexpr double kCostPerWorker = 10e3;
  static constexpr int kRunsPerWorker = 4;

  int64_t count_;
  double cost_;
  int workers_;
  int64_t run_;
};

// An uninitialised array for each worker, on cache lines of its own.
template <class T>
class PerWorker {
 public:
  PerWorker(Context& context, const Tasks& tasks, int64_t count)
      : bytes_(ceil_div(count * int64_t(sizeof(T)), 64) * 64),
        memory_(context.scratch<char>(bytes_ * tasks.workers())) {}

  T* operator[](int worker) const { return reinterpret_cast<T*>(memory_ + worker * bytes_); }

 private:
  int64_t bytes_;
  char* memory_;
};

// Keeps the wrong value with the lowest position, whichever thread finds it.
inline void report(Latch* latch, const WrongValue& wrong) {
  if (!latch) return;
  const std::atomic_ref state(latch->state);
  int before;
  while ((before = state.exchange(Latch::kWriting)) == Latch::kWriting) {
  }
  if (before == Latch::kClear || wrong.position < latch->wrong.position) latch->wrong = wrong;
  state.store(Latch::kSet);
}

}  // namespace pyops::cpu
