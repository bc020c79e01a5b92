// RoIAlign forward on the CPU for boxes that read only a few values each. They are pooled in their
// own order, straight from the maps, to the same bits as by the general kernel.
#pragma once

#include "roi_align/kernels.h"

namespace pyops::roi_align {

bool has_few_samples(const Problem& problem);
void pool_few_samples(const Problem& problem, Context& context);

}  // namespace pyops::roi_align
