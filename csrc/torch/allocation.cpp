#include "torch/allocation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "torch/kernels.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

constexpr size_t kHugePageThreshold = 4 << 20;  // two huge pages, so that at least one fits
constexpr size_t kMostBytesOnOneThread = 64 << 10;

bool is_small_host_block(const Tensor& tensor) {
  return tensor.is_cpu() && !runtime::is_simulating() && tensor.nbytes() > 0 &&
         tensor.nbytes() <= kMostBytesOnOneThread && tensor.is_contiguous();
}

}  // namespace

bool is_on_host(const Tensor& tensor) { return tensor.is_cpu() && are_plain(tensor) && !runtime::is_simulating(); }

Tensor empty(const Tensor& like, at::IntArrayRef shape, std::optional<at::ScalarType> dtype) {
  kernels::require_dense(like);
  const at::ScalarType type = dtype.value_or(like.scalar_type());
  if (!like.is_cpu()) return at::empty(shape, like.options().dtype(type));
  Tensor out = at::detail::empty_cpu(shape, type);
  if (out.nbytes() >= kHugePageThreshold) runtime::advise_huge_pages(out.mutable_data_ptr(), out.nbytes());
  return out;
}

Tensor zeros(const Tensor& like, at::IntArrayRef shape, std::optional<at::ScalarType> dtype) {
  Tensor out = empty(like, shape, dtype);
  if (!is_small_host_block(out)) return out.zero_();
  std::memset(out.mutable_data_ptr(), 0, out.nbytes());
  return out;
}

Tensor full(const Tensor& like, at::IntArrayRef shape, const Scalar& value, std::optional<at::ScalarType> dtype) {
  return empty(like, shape, dtype).fill_(value);
}

Tensor copy_of(const Tensor& tensor) {
  kernels::view_of(tensor);  // stock's copy would read past a storage that has been shrunk
  Tensor out = empty(tensor, tensor.sizes());
  return copy_if_small(out, tensor) ? out : out.copy_(tensor);
}

Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  return are_untracked(tensor) ? empty(tensor, tensor.sizes(), dtype).copy_(tensor) : tensor.to(dtype);
}

Tensor at_least_float32(const Tensor& tensor) {
  return converted(tensor, c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

bool copy_if_small(const Tensor& destination, const Tensor& source) {
  if (kernels::write_observer.load(std::memory_order_relaxed)) return false;  // watch() must see the copy
  if (!is_small_host_block(destination) || !is_small_host_block(source)) return false;
  if (destination.dtype() != source.dtype() || destination.sizes() != source.sizes()) return false;
  std::memcpy(kernels::view_of(destination, true).data, kernels::view_of(source).data, source.nbytes());
  return true;
}

Tensor host_scalar(const Scalar& value, at::ScalarType dtype) {
  // With one element, fill would skip the refusal for some dtypes.
  Tensor out = at::detail::empty_cpu({2}, dtype);
  switch (dtype) {
    case at::kFloat: *out.mutable_data_ptr<float>() = value.toFloat(); return out;
    case at::kLong: *out.mutable_data_ptr<int64_t>() = value.toLong(); return out;
    case at::kBool: *out.mutable_data_ptr<bool>() = value.toBool(); return out;
    case at::kDouble: *out.mutable_data_ptr<double>() = value.toDouble(); return out;
    default: return out.fill_(value);
  }
}

Tensor constant(const Scalar& value, ShapeRef shape, const Tensor& like, std::optional<at::ScalarType> dtype) {
  const at::ScalarType type = dtype.value_or(like.scalar_type());
  if (!are_plain(like)) return like.new_full({2}, value, like.options().dtype(type)).select(0, 0).expand_symint(shape);
  Tensor out = is_on_host(like) ? host_scalar(value, type) : empty(like, 2, type).fill_(value);
  out.unsafeGetTensorImpl()->set_sizes_and_strides(C10_AS_INTARRAYREF_SLOW(shape), at::DimVector(shape.size(), 0));
  return out;
}

Tensor narrowed_for_reading(const Tensor& tensor, int64_t dim, int64_t length) {
  if (!are_plain(tensor)) return tensor.narrow(dim, 0, length);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                         tensor.key_set(), tensor.dtype());
  at::DimVector sizes(tensor.sizes());
  sizes[dim] = length;
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, tensor.strides(), tensor.storage_offset());
  return view;
}

}  // namespace safeops::ops
