// The interface of the kernels that find where masks' runs start and end.
//
// An edge is the position x * H + y, in COCO's column-major order, of a pixel that differs from the
// one above it. Each column starts and ends at zero, so a run that goes on into the next column has
// two equal edges there.
#pragma once

#include "paste_masks/kernels.h"
#include "resize_masks/kernels.h"

namespace pyops::rle {

// Each mask takes its place in `edges` as it is finished. One that finds no room is only counted.
struct Edges {
  int* spans;  // [N, 2]: where each mask's edges start, and how many there are.
  int* edges;
  int capacity;
};

// The most pixels in one mask, with which its edges can still be counted in 32 bits.
constexpr int64_t kMaxMaskPixels = 1 << 29;

// `masks` is [N, H, W] bytes, set where they are not zero.
void of_dense(const View& masks, const Edges& result, Context& context);

// `problem.images` has sizes and no data.
void of_pasted(const paste_masks::Problem& problem, const Edges& result, Context& context);

void of_resized(const resize_masks::Problem& problem, const Edges& result, Context& context);

}  // namespace pyops::rle
