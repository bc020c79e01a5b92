// Checking the arguments of the ops that paste masks.
#pragma once

#include "common/torch/call.h"
#include "paste_masks/kernels.h"

namespace pyops::paste_masks {

// Fills in a Problem's boxes and convention, for `count` masks.
inline Problem describe(const Call& call, const Tensor& boxes, int64_t count,
                        const std::string& convention) {
  call.require(count <= kMaxItems, "there must be at most ", kMaxItems, " masks, got ", count);
  Problem problem{};
  problem.convention =
      call.choice<Convention>("convention", convention, {"detectron2", "torchvision"});
  problem.boxes = call.view(boxes, "boxes", 2, "[N, 4]");
  call.require(problem.boxes.size[0] == count && problem.boxes.size[1] == 4,
               "boxes must have shape [", count, ", 4], one per mask, got ", ShapeOf{boxes});
  return problem;
}

// Checks forward's arguments, and fills in everything but `images`.
inline Problem describe_forward(const Call& call, const Tensor& masks, const Tensor& boxes,
                                double threshold, const std::string& convention) {
  const View source = call.view(masks, "masks", 3, "[N, h, w] or [N, 1, h, w]");
  Problem problem = describe(call, boxes, source.size[0], convention);
  call.require_plane("masks", source.size[1], source.size[2], 1);
  call.require(is_finite(threshold), "threshold must be finite, got ", threshold);
  problem.masks = source;
  problem.threshold = threshold;
  return problem;
}

}  // namespace pyops::paste_masks
