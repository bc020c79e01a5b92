#include "loss_from_sums/math.h"

namespace pyops::loss_from_sums {

void compute(const Problem& problem, Context&) {
  const auto alone = [](const Totals& totals) { return totals; };
  for (int64_t batch = 0; batch < problem.batches; ++batch) {
    problem.dtype == DType::Float64 ? compute_batch<double>(problem, batch, 0, 1, alone)
                                    : compute_batch<float>(problem, batch, 0, 1, alone);
  }
}

}  // namespace pyops::loss_from_sums
