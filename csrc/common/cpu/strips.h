// Tasks that each write some whole rows of one image.
#pragma once

#include <numeric>

#include "common/cpu/parallel.h"

namespace pyops::cpu {

class Strips {
 public:
  // Cuts `count` images, which must not be empty, into strips of rows. `cost` is as for Tasks.
  Strips(int64_t count, int height, int64_t image_bytes, double cost)
      : height_(height),
        per_image_(std::min<int64_t>(std::max(image_bytes / kStripBytes, strips_for_balance(count)),
                                     height)),
        tasks(count * per_image_, cost, ceil_div(kStripBytes * per_image_, image_bytes)) {}

  // Calls f(image, rows, worker) for every strip.
  template <class F>
  void run(F f) const {
    tasks.run([&](int64_t task, int worker) {
      const int64_t strip = task % per_image_;
      const Range rows{int(strip * height_ / per_image_), int((strip + 1) * height_ / per_image_)};
      f(task / per_image_, rows, worker);
    });
  }

 private:
  // About two huge pages, so that two threads seldom wait on the same page fault.
  static constexpr int64_t kStripBytes = 4 << 20;

  // With few images, the strips for each that give all workers an equal share.
  static int64_t strips_for_balance(int64_t count) {
    const int64_t workers = max_workers();
    return count < 4 * workers ? workers / std::gcd(workers, count) : 1;
  }

  int height_;
  int64_t per_image_;

 public:
  const Tasks tasks;
};

}  // namespace pyops::cpu
