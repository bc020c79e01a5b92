// Where the CPU kernels' workers run. That is torch's thread pool, unless it would hang or be slow.
#include <time.h>
#include <torch/csrc/stable/ops.h>

#include <cfenv>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "common/cpu/parallel.h"
#include "common/torch/fork.h"

namespace pyops::cpu {
namespace {

using Work = std::function<void(int)>;

constexpr int64_t kMillisecond = 1'000'000;

int64_t nanoseconds(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
}

// A parallel region ends only when every thread of the pool has passed through it. When another
// process shares the cores, that can take a whole time slice of the scheduler, which is longer than
// most kernels. So this keeps an account of the time that regions have saved. When they lose more
// than that, short jobs stay on the calling thread for many times as long as was lost.
class RegionAccount {
 public:
  bool should_open(double cost) const {
    return cost > kLongJob || nanoseconds(CLOCK_MONOTONIC) >= closed_until_;
  }

  // `busy` is the workers' processor time together: about what one thread would have taken.
  void record(int64_t start, int64_t busy) {
    const int64_t end = nanoseconds(CLOCK_MONOTONIC), lost = end - start - busy;
    saved_ = std::min(saved_ - lost, kMaxSaved);
    if (saved_ >= 0) return;
    closed_until_ = end + std::min(kPauseFactor * -saved_, kMaxPause);
    saved_ = 0;
  }

 private:
  static constexpr int64_t kLongJob = 20 * kMillisecond;  // Several time slices.
  static constexpr int64_t kMaxSaved = 4 * kMillisecond;  // Enough to forgive a chance delay.
  static constexpr int64_t kPauseFactor = 20;
  static constexpr int64_t kMaxPause = 500 * kMillisecond;

  int64_t saved_ = 0;
  int64_t closed_until_ = 0;
};

void run_in_turn(int workers, const Work& work) {
  for (int worker = 0; worker < workers; ++worker) work(worker);
}

void run_on_torchs_pool(int workers, double cost, const Work& work) {
  thread_local RegionAccount account;  // OpenMP has a pool for each calling thread.
  if (!account.should_open(cost)) return run_in_turn(workers, work);

  // The pool's threads keep the mode that they started with, such as whether denormals are flushed.
  // Results would then depend on which thread took a task.
  std::fenv_t callers_mode;
  std::fegetenv(&callers_mode);
  std::atomic<int64_t> busy = 0;
  const int64_t start = nanoseconds(CLOCK_MONOTONIC);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    std::fenv_t threads_mode;
    std::fegetenv(&threads_mode);
    std::fesetenv(&callers_mode);
    const int64_t before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
    busy += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before;
    std::fesetenv(&threads_mode);
  });
  account.record(start, busy);
}

// A new thread inherits its creator's floating-point mode.
void run_on_new_threads(int workers, double cost, const Work& work) {
  constexpr double kCostPerThread = 200e3;  // Several times what starting one takes.
  const int wanted = int(std::min<double>(workers, cost / kCostPerThread));
  std::vector<std::jthread> threads;
  try {
    while (std::ssize(threads) + 1 < wanted) threads.emplace_back(std::cref(work), threads.size());
  } catch (const std::system_error&) {
    // The process may start no more threads. The caller does the rest.
  }
  for (int worker = threads.size(); worker < workers; ++worker) work(worker);
}

}  // namespace

int max_workers() { return torch::stable::get_num_threads(); }

void run_workers(int workers, double cost, const Work& work) {
  if (workers <= 1) return work(0);
  // An exception cannot leave a thread, and loses its type where it crosses torch's C interface.
  std::exception_ptr failure;
  std::mutex mutex;
  const auto work_or_record_failure = [&](int worker) {
    try {
      work(worker);
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  if (may_have_inherited_threads()) {
    run_on_new_threads(workers, cost, std::cref(work_or_record_failure));
  } else {
    run_on_torchs_pool(workers, cost, std::cref(work_or_record_failure));
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pyops::cpu
