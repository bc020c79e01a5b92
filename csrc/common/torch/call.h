// The glue between torch's stable ABI and the kernels: everything that an op.cpp needs.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "common/context.h"

namespace pyops {

using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

// The longest side of a map, image or output. Float32 coordinates resolve half a pixel up to here.
constexpr int64_t kMaxSide = 1 << 22;
// The largest plane, in pixels. Offsets within a plane are 32-bit.
constexpr int64_t kMaxPixels = 1 << 30;
// The largest number of boxes or masks in a call.
constexpr int64_t kMaxItems = 1 << 30;

// The dtypes that an argument may have.
enum class Accept { kFloat, kFloatOrMask, kInteger, kLabel, kAny, kMask };

// Streams as a shape, such as [2, 3], in an error message.
struct ShapeOf {
  ShapeOf(const Tensor& tensor) : sizes(tensor.sizes()) {}
  ShapeOf(const Shape& shape) : sizes(shape) {}

  torch::headeronly::IntHeaderOnlyArrayRef sizes;
};
std::ostream& operator<<(std::ostream& out, ShapeOf shape);

inline Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

// Asking for a mutable pointer would make torch copy a copy-on-write tensor.
inline void* data_of(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

const char* name_of(DType dtype);

[[noreturn]] void raise_invalid(const char* op, const std::string& message);

// One call of an op. It checks arguments, allocates, and is the kernel's Context.
class Call final : public Context {
 public:
  // `op` is a string literal. The call runs on the device of `first`.
  Call(const char* op, const Tensor& first);

  // Unless `ok`, raises a ValueError that says "<op>: <message>".
  template <class... Parts>
  void require(bool ok, const Parts&... message) const {
    if (ok) [[likely]] {
      return;
    }
    std::ostringstream text;
    (text << ... << message);
    raise_invalid(op_, text.str());
  }

  // Checks a tensor's device, dtype and storage.
  DType dtype(const Tensor& tensor, const char* name, Accept accept = Accept::kFloat) const;

  // Checks a tensor's device, dtype and number of dimensions. `axes` spells its shape for messages.
  View view(const Tensor& tensor, const char* name, int dims, const char* axes,
            Accept accept = Accept::kFloat) const;

  // [K, columns], floating.
  View boxes(const Tensor& tensor, const char* name, int columns) const;

  void require_positive(const char* name, double value) const;
  void require_sides(const char* name, int64_t height, int64_t width, int64_t min_side) const;
  // The same, for a plane of at most kMaxPixels.
  void require_plane(const char* name, int64_t height, int64_t width, int64_t min_side) const;

  // The enumerator that `value` names. `names` are in the enumeration's order.
  template <class Enum>
  Enum choice(const char* name, const std::string& value,
              std::initializer_list<const char*> names) const {
    return Enum(index_of(name, value, names));
  }

  // The data of a tensor that forward made for backward. Its shape, dtype and layout are checked
  // here. Kernels must not trust its values.
  void* saved(const Tensor& tensor, const char* name, const Shape& shape, DType dtype) const;

  struct Output {
    Tensor tensor;
    View view;  // Of the first four dimensions.
  };
  // An uninitialised tensor. With `channels_last`, dimension 1 is the innermost.
  Output empty(const Shape& shape, DType dtype, bool channels_last = false) const;

  // A contiguous copy that lasts as long as the call.
  Tensor copy(const Tensor& tensor, DType dtype);

  // Runs a forward kernel and raises the wrong values that are due: this call's on the CPU, an
  // earlier call's on CUDA.
  template <class Problem>
  void run_checked(void (*kernel)(const Problem&, Context&), const Problem& problem) {
    open_latch();
    kernel(problem, *this);
    close_latch();
  }

 private:
  void* allocate(int64_t bytes) override;
  int index_of(const char* name, const std::string& value,
               std::initializer_list<const char*> names) const;
  void open_latch();
  void close_latch();

  const char* op_;
  int32_t device_type_, device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> scratch_;
};

// Registers TORCH_BOX(&function) as this library's kernel for a schema defined in Python.
struct Registration {
  Registration(const char* op, void (*boxed)(StableIValue*, uint64_t, uint64_t));
};

}  // namespace pyops
