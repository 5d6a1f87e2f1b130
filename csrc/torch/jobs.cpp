#include "torch/jobs.h"

#include "torch/spec.h"

namespace safeops::ops {
namespace kernels {

std::atomic<WriteObserver> write_observer = nullptr;

Dtype dtype_of(const Tensor& tensor) {
  using at::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Bool: return Dtype::kBool;
    case ScalarType::Byte:
    case ScalarType::Char: return Dtype::kInt8;
    case ScalarType::UInt16:
    case ScalarType::Short: return Dtype::kInt16;
    case ScalarType::UInt32:
    case ScalarType::Int: return Dtype::kInt32;
    case ScalarType::UInt64:
    case ScalarType::Long: return Dtype::kInt64;
    case ScalarType::Half: return Dtype::kHalf;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Float: return Dtype::kFloat;
    case ScalarType::Double: return Dtype::kDouble;
    case ScalarType::ComplexHalf: return Dtype::kComplexHalf;
    case ScalarType::ComplexFloat: return Dtype::kComplexFloat;
    case ScalarType::ComplexDouble: return Dtype::kComplexDouble;
    case ScalarType::Float8_e5m2: return Dtype::kFloat8E5M2;
    case ScalarType::Float8_e4m3fn: return Dtype::kFloat8E4M3;
    default: return Dtype::kOpaque;
  }
}

void require_dense(const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided && !tensor.is_quantized(),
      "safeops: takes dense tensors on the CPU or on CUDA, but got a ", tensor.toString());
}

View view_of(const Tensor& tensor, bool is_written) {
  require_dense(tensor);
  // A mutable pointer would make a copy-on-write tensor copy.
  void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const View view{static_cast<char*>(data), static_cast<int>(tensor.dim()), tensor.sizes().data(),
                  tensor.strides().data(), static_cast<int>(tensor.element_size())};
  // A storage can be shrunk under its tensors, as FSDP does between uses of a parameter.
  const int64_t span = view.span_bytes(), stored = tensor.storage().nbytes();
  require(span == 0 || (data != nullptr && tensor.storage_offset() * view.element_size + span <= stored),
          "a tensor is larger than its storage");
  // A misaligned access would end the context. Torch never allocates such a tensor, but can wrap one.
  require((reinterpret_cast<uintptr_t>(data) & (view.element_size - 1)) == 0 ||
              runtime::device_to_run_on(device_number(tensor)) == runtime::kHostMemory,
          "a CUDA tensor is not aligned to the size of its elements");
  return view;
}

View index_view_of(const Tensor& index) {
  require(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, "an index must be int32 or int64");
  return view_of(index);
}

Finite finite_of(const CheckConfig& check) {
  return !check.checks_values() ? Finite::kOff : check.finite_is(FiniteMode::kNan) ? Finite::kNan : Finite::kAll;
}

void require_one_device(const Tensor& first, const Tensor& second) {
  require(!second.defined() || first.device() == second.device(), "all tensors must be on one device");
}

bool has_sign(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type != at::kByte && type != at::kUInt16 && type != at::kUInt32 && type != at::kUInt64;
}

void announce(const CheckConfig& check, const Tensor& written, std::initializer_list<const Tensor*> read) {
  const WriteObserver observer = write_observer.load(std::memory_order_relaxed);
  if (!observer) return;
  c10::SmallVector<Tensor, 2> tensors;
  for (const Tensor* tensor : read) tensors.push_back(*tensor);
  observer(check.op, written, tensors);
}

std::string move_operands(at::IntArrayRef table_shape, at::ScalarType dtype, const std::string& index_layout,
                          const Indexing& indexing, const CheckConfig& check, bool reads_table, at::IntArrayRef steps) {
  return json::array("Move", json::Encoded{encode(indexing)}, reads_table, json::Encoded{index_layout},
                     check.value_name, name_of(dtype), table_shape, steps);
}

std::string index_layout(const Text& name, at::IntArrayRef shape, at::IntArrayRef strides) {
  return json::array("IndexLayout", name, shape, strides);
}

std::string index_scan_operands(const Text& name, const Tensor& index, const IndexRule& rule,
                                std::optional<int64_t> dim) {
  return json::array("IndexScan", json::Encoded{index_layout(name, index)}, rule.low, rule.size, rule.wrap, dim,
                     rule.excuses_skipped ? std::optional(rule.skipped) : std::nullopt);
}

std::string value_scan_operands(const Text& name, const Tensor& values) {
  return json::array("ValueScan", name, name_of(values.scalar_type()), values.sizes());
}

}  // namespace kernels

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace safeops::ops
