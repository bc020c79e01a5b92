// Tasks that each write some whole rows of one image.
#pragma once

#include <numeric>

#include "common/cpu/parallel.h"

namespace pyops::cpu {

class Strips {
 public:
  // For `count` images, none of them empty. `cost` is as for Tasks.
  Strips(int64_t count, int height, int64_t image_bytes, double cost)
      : height_(height),
        per_image_(std::min<int64_t>(std::max(image_bytes / kBytes, to_share(count)), height)),
        tasks(count * per_image_, cost, ceil_div(kBytes * per_image_, image_bytes)) {}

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
  // About two huge pages, so that threads seldom fault in the same one.
  static constexpr int64_t kBytes = 4 << 20;

  // Enough strips of each image that a few images keep all workers equally busy.
  static int64_t to_share(int64_t count) {
    const int64_t workers = max_workers();
    return count < 4 * workers ? workers / std::gcd(workers, count) : 1;
  }

  int height_;
  int64_t per_image_;

 public:
  const Tasks tasks;
};

}  // namespace pyops::cpu
