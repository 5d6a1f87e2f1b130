#include "torch/ops/destination.h"

#include <ATen/ops/where.h>

#include <c10/core/InferenceMode.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

// From the first byte to the one after the last, gaps included.
std::pair<int64_t, int64_t> bytes_in_storage(const Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {tensor.storage_offset() * tensor.element_size(),
          (tensor.storage_offset() + last + 1) * tensor.element_size()};
}

}  // namespace

bool is_writable_by_kernel(at::TensorList tensors) {
  return are_plain(tensors) && !have_tangents(tensors) &&
         (!tensors[0].is_inference() || c10::InferenceMode::is_enabled());
}

Tensor where_any_dtype(const Tensor& mask, const Tensor& chosen, const Tensor& other) {
  const at::ScalarType dtype = other.scalar_type();
  if (!c10::isBarebonesUnsignedType(dtype)) return at::where(mask, chosen, other);
  const at::ScalarType as_signed = dtype == at::kUInt16 ? at::kShort : dtype == at::kUInt32 ? at::kInt : at::kLong;
  return at::where(mask, chosen.view(as_signed), other.view(as_signed)).view(dtype);
}

bool refuse_overlap(const CheckConfig& check, const Tensor& destination, at::TensorList inputs) {
  if (!are_plain(destination) || !are_plain(inputs) || destination.numel() == 0) return false;
  for (int64_t dim = 0; dim < destination.dim(); ++dim) {
    TORCH_CHECK(destination.stride(dim) != 0 || destination.size(dim) == 1, From{check},
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation.");
  }
  bool may_overlap = false;
  for (const Tensor& input : inputs) {
    if (!input.is_alias_of(destination) || input.numel() == 0) continue;
    const auto read = bytes_in_storage(input), written = bytes_in_storage(destination);
    if (read.second <= written.first || written.second <= read.first) continue;
    const bool are_dense = input.is_non_overlapping_and_dense() && destination.is_non_overlapping_and_dense();
    TORCH_CHECK(!input.is_same(destination) && !are_dense, From{check},
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
                "memory location. Please clone() the tensor before performing the operation.");
    may_overlap = true;
  }
  return may_overlap;
}

bool prepare_out(const CheckConfig& check, const Tensor& out, ShapeRef shape, const Tensor& like,
                 at::TensorList unshared) {
  require_tensors(check, {{"input", like}, {"out", out}});
  TORCH_CHECK(out.scalar_type() == like.scalar_type(), From{check}, "Expected out tensor to have dtype ",
              dtype_name(like), ", but got ", dtype_name(out), " instead");
  TORCH_CHECK(!need_grad({out, like}) && !need_grad(unshared), From{check},
              "functions with out=... arguments don't support automatic differentiation, but one of the arguments "
              "requires grad.");
  if (out.sym_sizes() != shape) {
    refuse_overlap(check, out, unshared);  // before the resize changes an input
    if (!is_empty(out)) {
      TORCH_WARN("An output with one or more elements was resized since it had shape ", out.sym_sizes(),
                 ", which does not match the required output shape ", shape, ".");
    }
    out.resize__symint(shape);
  }
  return refuse_overlap(check, out, unshared);
}

Tensor write_back(const Tensor& destination, const Tensor& result) {
  runtime::raise_if_faulted();
  const bool is_direct = are_untracked({destination, result}) && is_writable_by_kernel(destination);
  if (!is_direct || !copy_if_small(destination, result)) return destination.copy_(result);
  destination.unsafeGetTensorImpl()->bump_version();
  return destination;
}

Tensor overwrite(const CheckConfig& check, const Tensor& destination, const Tensor& result, at::TensorList unshared) {
  refuse_overlap(check, destination, unshared);
  return write_back(destination, result);
}

Tensor apart_from(const Tensor& destination, const Tensor& tensor) {
  if (!tensor.is_alias_of(destination)) return tensor;
  if (!are_untracked(tensor)) return tensor.clone();  // each element has a derivative of its own
  Tensor stored = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0) stored = stored.slice(dim, 0, 1);
  }
  return stored.clone().expand(tensor.sizes());
}

}  // namespace safeops::ops
