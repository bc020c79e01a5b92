#include "common/torch/call.h"
#include "decode_rle/kernels.h"

namespace pyops::decode_rle {
namespace {

// One tensor holds the starts and then the edges, so that one copy takes both to a GPU.
Tensor masks_from_edges(const Tensor& table, int64_t count, int64_t height, int64_t width) {
  Call call("decode_rle", table);
  const View view = call.view(table, "table", 1, "[N + 1 + edges]", Accept::kInteger);
  call.require(view.dtype == DType::Int32 && table.is_contiguous(),
               "table must be contiguous int32, got ", name_of(view.dtype), " with a stride of ",
               view.stride[0]);
  call.require(count >= 0 && count < view.size[0] && view.size[0] <= kMaxItems,
               "table must have more values than the ", count, " masks and at most ", kMaxItems,
               ", got ", view.size[0]);
  call.require_plane("the masks", height, width, 0);
  const auto masks = call.empty({count, height, width}, DType::Bool);
  if (masks.tensor.numel() > 0) {
    draw({view.at<int>(), view.at<int>() + count + 1, int(view.size[0] - count - 1), int(count),
          int(height), int(width), masks.view.at<uint8_t>()},
         call);
  }
  return masks.tensor;
}

const Registration kMasks("masks_from_edges", TORCH_BOX(&masks_from_edges));

}  // namespace
}  // namespace pyops::decode_rle
