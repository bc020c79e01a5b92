// Checking the arguments of the ops that resize whole-image masks.
#pragma once

#include "common/torch/call.h"
#include "resize_masks/kernels.h"

namespace pyops::resize_masks {

using Offset = std::optional<int64_t>;

// One axis of the sizes that every such op takes.
struct Sides {
  int64_t image, padded, input, offset;

  Sides(int64_t image, int64_t padded, int64_t input, Offset offset)
      : image(image), padded(padded), input(input), offset(offset.value_or(0)) {}
};

inline Problem describe(const Call& call, const Tensor& masks, double threshold, Sides down,
                        Sides across, const std::optional<Tensor>& boxes = std::nullopt) {
  const View logits = call.view(masks, "masks", 4, "[N, C, h, w]");
  const double count = double(logits.size[0]) * double(logits.size[1]);
  call.require(count <= kMaxItems, "there must be at most ", kMaxItems, " masks, got ", count);
  call.require_plane("masks", logits.size[2], logits.size[3], 1);
  call.require_plane("image_size", down.image, across.image, 0);
  call.require(is_finite(threshold), "threshold must be finite, got ", threshold);

  const int smallest_side = down.image * across.image > 0 ? 1 : 0;
  call.require_sides("padded_size", down.padded, across.padded, smallest_side);
  call.require_sides("input_size", down.input, across.input, smallest_side);
  call.require(down.input <= down.padded && across.input <= across.padded,
               "input_size must fit in padded_size, ", down.padded, " x ", across.padded, ", got ",
               down.input, " x ", across.input);
  const auto fits = [](Sides axis) {
    return axis.offset >= 0 && axis.offset <= axis.padded - axis.input;
  };
  call.require(fits(down) && fits(across), "input_offset must be from (0, 0) to (",
               down.padded - down.input, ", ", across.padded - across.input,
               "), so that input_size fits in padded_size, got (", down.offset, ", ", across.offset,
               ")");

  View corners{};
  if (boxes) {
    corners = call.view(*boxes, "boxes", 3, "[N, C, 4]");
    const Shape expected{logits.size[0], logits.size[1], 4};
    call.require(shape_of(*boxes) == expected, "boxes must have shape ", ShapeOf{expected},
                 ", one per mask, got ", ShapeOf{*boxes});
  }
  const auto crop = [](Sides axis) {
    return Crop{int(axis.padded), int(axis.offset), int(axis.input)};
  };
  return {logits, corners, int(down.image), int(across.image), crop(down), crop(across), threshold};
}

}  // namespace pyops::resize_masks
