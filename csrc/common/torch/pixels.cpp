#include "common/torch/pixels.h"

namespace pyops {

PixelGrid::PixelGrid(Call& call, const char* name, Shape shape)
    : call_(call), name_(name), shape_(std::move(shape)) {
  call.require(!shape_.empty(), name, " must have shape [N, *spatial], got []");
  double pixels = 1;
  for (const int64_t size : shape_) pixels *= size;
  call.require(pixels <= kMaxBatchPixels, name, " must have at most ", kMaxBatchPixels,
               " pixels, got ", ShapeOf{shape_});
}

Logits PixelGrid::logits(const Tensor& tensor, const char* name, std::optional<bool> align_corners,
                         int min_classes) {
  const DType dtype = call_.dtype(tensor, name);
  Shape pixel_shape = shape_of(tensor);
  call_.require(pixel_shape.size() >= 2, name, " must have shape [N, C, *spatial], got ",
                ShapeOf{tensor});
  call_.require(pixel_shape[1] >= min_classes && pixel_shape[1] <= kMaxClasses, name,
                " must have from ", min_classes, " to ", kMaxClasses,
                " classes in dimension 1, got ", ShapeOf{tensor},
                pixel_shape[1] == 1 ? ". For one channel, use a sigmoid: binary_cross_entropy, or "
                                      "dice_loss with activation=\"sigmoid\""
                                    : "");
  pixel_shape.erase(pixel_shape.begin() + 1);
  resized_ = pixel_shape != shape_;
  if (resized_) {
    const bool resizable = align_corners && pixel_shape.size() == 3;
    call_.require(resizable, name_, " must have shape ", ShapeOf{pixel_shape}, " for ", name,
                  " of shape ", ShapeOf{tensor}, ", got ", ShapeOf{shape_});
    call_.require(shape_.size() == 3 && shape_[0] == pixel_shape[0], name_, " must have shape [",
                  pixel_shape[0], ", H, W] for ", name, " of shape ", ShapeOf{tensor}, ", got ",
                  ShapeOf{shape_});
    call_.require_sides(name, pixel_shape[1], pixel_shape[2], 1);
    call_.require_sides(name_, shape_[1], shape_[2], 0);
  }
  const View values = flatten(tensor, dtype, 2);
  if (resized_) return {values, shape_[1], shape_[2], true, *align_corners, false};
  constexpr int64_t kFewPixels = 8;
  return {values, 1,     values.size[3],
          false,  false, values.size[0] * values.size[3] <= kFewPixels * pixel_shape[0]};
}

View PixelGrid::map(const Tensor& tensor, const char* name, Accept accept) {
  const DType dtype = call_.dtype(tensor, name, accept);
  call_.require(tensor.sizes().equals(shape_), name, " must have shape ", ShapeOf{shape_}, " like ",
                name_, ", got ", ShapeOf{tensor});
  return flatten(tensor, dtype, 1);
}

Labels PixelGrid::labels(const Tensor& tensor, WrongValue::Kind kind, int64_t classes,
                         std::optional<int64_t> ignore_index) {
  const char* name = kind == WrongValue::kTarget ? "target" : "prediction";
  return {map(tensor, name, Accept::kLabel), int(classes), ignore_index.has_value(),
          ignore_index.value_or(0), kind};
}

// `leading` is the number of dimensions before the spatial ones.
View PixelGrid::flatten(const Tensor& tensor, DType dtype, size_t leading) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  View view{data_of(tensor), {sizes[0], 1, 1, 1}, {strides[0], 0, 0, 1}, dtype};
  if (leading == 2) view.size[1] = sizes[1], view.stride[1] = strides[1];
  if (resized_) {
    std::copy_n(sizes.begin() + leading, 2, view.size + 2);
    std::copy_n(strides.begin() + leading, 2, view.stride + 2);
    return view;
  }
  for (size_t dim = sizes.size(); dim-- > leading;) {
    if (sizes[dim] == 1) continue;
    if (view.size[3] == 1) {
      view.stride[3] = strides[dim];
    } else if (strides[dim] != view.size[3] * view.stride[3] && tensor.numel() > 0) {
      return flatten(call_.copy(tensor, dtype), dtype, leading);
    }
    view.size[3] *= sizes[dim];
  }
  if (view.size[3] == 1) {  // A batch of single pixels is one image.
    std::swap(view.size[0], view.size[3]);
    std::swap(view.stride[0], view.stride[3]);
  }
  return view;
}

}  // namespace pyops
