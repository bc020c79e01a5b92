#include "common/torch/call.h"

#include <torch/csrc/stable/ops.h>

#include <iomanip>

#include "common/torch/backend.h"
#include "common/torch/fork.h"

namespace pyops {
namespace {

struct DTypeInfo {
  const char* name;
  int32_t (*torch_code)();
  int bytes;
};

// In the order of DType.
constexpr DTypeInfo kDTypes[] = {
    {"float32", aoti_torch_dtype_float32, 4}, {"float64", aoti_torch_dtype_float64, 8},
    {"float16", aoti_torch_dtype_float16, 2}, {"bfloat16", aoti_torch_dtype_bfloat16, 2},
    {"bool", aoti_torch_dtype_bool, 1},       {"uint8", aoti_torch_dtype_uint8, 1},
    {"int8", aoti_torch_dtype_int8, 1},       {"int16", aoti_torch_dtype_int16, 2},
    {"int32", aoti_torch_dtype_int32, 4},     {"int64", aoti_torch_dtype_int64, 8},
    {"uint16", aoti_torch_dtype_uint16, 2},   {"uint32", aoti_torch_dtype_uint32, 4},
    {"uint64", aoti_torch_dtype_uint64, 8},
};

struct Accepted {
  DType first, last;
  const char* names;
};

// In the order of Accept.
constexpr Accepted kAccepted[] = {
    {DType::Float32, DType::BFloat16, "float32, float64, float16 or bfloat16"},
    {DType::Float32, DType::UInt8, "float32, float64, float16, bfloat16, uint8 or bool"},
    {DType::UInt8, DType::UInt64, "of an integer type"},
    {DType::Bool, DType::UInt64, "of an integer type or bool"},
    {DType::Float32, DType::UInt64, "of a floating or integer type, or bool"},
    {DType::Bool, DType::UInt8, "bool or uint8"},
};

std::optional<DType> dtype_of(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (kDTypes[i].torch_code() == code) return DType(i);
  }
  return std::nullopt;
}

int32_t device_type_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

struct DeviceName {
  int32_t type, index;
};

std::ostream& operator<<(std::ostream& out, DeviceName device) {
  if (device.type == aoti_torch_device_type_cpu()) return out << "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return out << "cuda:" << device.index;
  return out << "another kind of device";
}

View view_of(const Tensor& tensor, DType dtype) {
  View view{data_of(tensor), {1, 1, 1, 1}, {}, dtype};
  const int64_t dims = std::min<int64_t>(tensor.dim(), 4);
  std::copy_n(tensor.sizes().begin(), dims, view.size);
  std::copy_n(tensor.strides().begin(), dims, view.stride);
  return view;
}

// Sharded training frees the storage under tensors that live on.
bool has_storage(const Tensor& tensor, int element_bytes) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last, bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &last));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return true;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return last < bytes / element_bytes;
}

// pyops/ops/_operator.py turns an error with these words into torch.OutOfMemoryError, which the
// stable ABI cannot throw.
[[noreturn]] void out_of_memory(const char* op, DeviceName device, double bytes) {
  std::ostringstream text;
  text << op << ": " << (device.type == aoti_torch_device_type_cuda() ? "CUDA" : "CPU")
       << " out of memory. Tried to allocate " << bytes / (1 << 20) << " MiB on " << device;
  throw std::runtime_error(text.str());
}

void check(const Tensor& anchor) {
  const Call call("check", anchor);
  backend::raise_latched(anchor.get_device_index(), call.stream);
}

const Registration kCheck("check", TORCH_BOX(&check));

}  // namespace

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i ? ", " : "") << shape.sizes[i];
  return out << ']';
}

const char* name_of(DType dtype) { return kDTypes[int(dtype)].name; }

std::string describe(const WrongValue& wrong) {
  // In the order of WrongValue::Kind: the words before the position, and round the limit.
  constexpr const char* kWords[][3] = {
      {"the batch index in boxes row", "be an integer in [0, ", ")"},
      {"levels at row", "be an integer in [0, ", ")"},
      {"target at flat index", "be ignore_index or in [0, ", ")"},
      {"prediction at flat index", "be in [0, ", ")"},
      {"each side of rois row", "be in [0, ", "]"},
      {"each side of spatial_shapes row", "be in [0, ", "]"},
      {"level_start_index at row", "be ", ", the number of cells in the levels before it"},
      {"spatial_shapes", "have as many cells in all as value has, which is ", ""},
  };
  const auto& [subject, before_limit, after_limit] = kWords[wrong.kind];
  std::ostringstream text;
  text << std::setprecision(15) << subject;
  if (wrong.kind != WrongValue::kLevelCells) text << ' ' << wrong.position;
  if (wrong.kind == WrongValue::kTarget && wrong.limit == 0) {  // No classes: it is a probability.
    text << " must be ignore_index or from 0 to 1";
  } else {
    text << " must " << before_limit << wrong.limit << after_limit;
  }
  text << ", got " << wrong.value;
  return text.str();
}

// From torch 2.16, Python gets any standard exception as a RuntimeError. pyops/ops/_operator.py
// knows this one by its first words, which it removes.
void raise_invalid(const char* op, const std::string& message) {
  throw std::invalid_argument(std::string("Invalid call of ") + op + ": " + message);
}

void raise_wrong_value(const char* op, const WrongValue& wrong) {
  const char* when = backend::kAsynchronous ? " (in an earlier call on this device)" : "";
  raise_invalid(op, describe(wrong) + when);
}

Call::Call(const char* op, const Tensor& first)
    : op_(op), device_type_(device_type_of(first)), device_(first.get_device_index()) {
  if (first.is_cuda()) {
    guard_.emplace(device_);
    stream = backend::current_stream(device_);
  }
}

DType Call::dtype(const Tensor& tensor, const char* name, Accept accept) const {
  const DeviceName device{device_type_of(tensor), tensor.get_device_index()};
  require(device.type == device_type_ && device.index == device_, name, " must be on ",
          DeviceName{device_type_, device_}, " like the first argument, got ", device);
  const std::optional<DType> dtype = dtype_of(tensor);
  const Accepted& accepted = kAccepted[int(accept)];
  require(dtype && accepted.first <= *dtype && *dtype <= accepted.last, name, " must be ",
          accepted.names, ", got ",
          dtype ? name_of(*dtype) : torch::headeronly::toString(tensor.scalar_type()));
  require(
      has_storage(tensor, kDTypes[int(*dtype)].bytes), name,
      " must have storage for its elements, got a tensor whose storage has been freed or shrunk");
  return *dtype;
}

View Call::view(const Tensor& tensor, const char* name, int dims, const char* axes,
                Accept accept) const {
  require(tensor.dim() == dims, name, " must have shape ", axes, ", got ", ShapeOf{tensor});
  return view_of(tensor, dtype(tensor, name, accept));
}

View Call::boxes(const Tensor& tensor, const char* name, int columns) const {
  require(tensor.dim() == 2 && tensor.size(1) == columns, name, " must have shape [K, ", columns,
          "], got ", ShapeOf{tensor});
  require(tensor.size(0) <= kMaxItems, name, " must have at most ", kMaxItems, " rows, got ",
          tensor.size(0));
  return view_of(tensor, dtype(tensor, name));
}

void Call::require_positive(const char* name, double value) const {
  require(value > 0 && is_finite(value), name, " must be positive and finite, got ", value);
}

int Call::index_of(const char* name, const std::string& value,
                   std::initializer_list<const char*> names) const {
  const auto found = std::find(names.begin(), names.end(), value);
  if (found != names.end()) return int(found - names.begin());
  std::string listed;
  for (const char* const& known : names) {
    listed += listed.empty() ? "'" : &known + 1 == names.end() ? " or '" : ", '";
    listed += std::string(known) + "'";
  }
  require(false, name, " must be ", listed, ", got '", value, "'");
  return 0;
}

void* Call::saved(const Tensor& tensor, const char* name, const Shape& shape, DType type) const {
  require(dtype(tensor, name, Accept::kAny) == type && tensor.sizes().equals(shape) &&
              tensor.is_contiguous(),
          name, " must be as the forward pass returned it, got shape ", ShapeOf{tensor});
  return data_of(tensor);
}

void Call::require_sides(const char* name, int64_t height, int64_t width, int64_t least) const {
  require(std::min(height, width) >= least && std::max(height, width) <= kMaxSide, name,
          " must have a height and width from ", least, " to ", kMaxSide, ", got ", height, " x ",
          width);
}

void Call::require_plane(const char* name, int64_t height, int64_t width, int64_t least) const {
  require_sides(name, height, width, least);
  require(height * width <= kMaxPixels, name, " must have at most ", kMaxPixels, " pixels, got ",
          height, " x ", width);
}

Call::Output Call::empty(const Shape& shape, DType dtype, bool channels_last) const {
  const DTypeInfo& info = kDTypes[int(dtype)];
  double bound = info.bytes;
  for (const int64_t size : shape) bound *= std::max<int64_t>(size, 1);
  if (bound > 0x1p62) out_of_memory(op_, {device_type_, device_}, bound);

  Shape strides(shape.size());
  int64_t next = 1;
  const auto place = [&](size_t dim) {
    strides[dim] = next;
    next *= std::max<int64_t>(shape[dim], 1);
  };
  if (channels_last) place(1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (!channels_last || dim != 1) place(dim);
  }

  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), info.torch_code(),
                               device_type_, device_, &handle) != TORCH_SUCCESS) {
    // Torch's C interface does not say why, and programs catch a lack of memory and try again.
    backend::raise_device_error(stream);
    out_of_memory(op_, {device_type_, device_}, bound);
  }
  const Tensor tensor(handle);
  const View view = view_of(tensor, dtype);
  backend::prepare(view.data, tensor.numel() * info.bytes);
  return {tensor, view};
}

Tensor Call::copy(const Tensor& tensor, DType dtype) {
  Tensor target = scratch_.emplace_back(empty(shape_of(tensor), dtype).tensor);
  const WithoutInheritedThreads guard;
  return torch::stable::copy_(target, tensor);
}

void* Call::allocate(int64_t bytes) {
  // Torch's allocator reuses the memory in stream order, so it may be freed while kernels run.
  const Output memory = empty({bytes}, DType::UInt8);
  scratch_.push_back(memory.tensor);
  return memory.view.data;
}

void Call::open_latch() { latch = backend::open_latch(op_, device_, stream); }

void Call::close_latch() {
  if (!backend::kAsynchronous && latch->state == Latch::kSet) raise_wrong_value(op_, latch->wrong);
}

Registration::Registration(const char* op, void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  static const TorchLibraryHandle library = [] {
    TorchLibraryHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_impl(backend::kNamespace, backend::kDispatchKey,
                                                        __FILE__, __LINE__, &handle));
    return handle;
  }();
  TORCH_ERROR_CODE_CHECK(torch_library_impl(library, op, boxed, TORCH_ABI_VERSION));
}

}  // namespace pyops
