// The check that the ops on rotated boxes share.
#pragma once

#include "common/torch/call.h"
#include "rotated_iou/kernels.h"

namespace pyops::rotated_iou {

inline Overlap overlap_named(const Call& call, const std::string& name) {
  return call.choice<Overlap>("overlap", name, {"exact", "probiou"});
}

}  // namespace pyops::rotated_iou
