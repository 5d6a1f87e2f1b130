// index_add, index_copy and index_fill, each out of place and in place.
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/scan.h"
#include "torch/ops/update.h"
#include "torch/registration.h"

namespace safeops::ops::slices {
namespace {

Update by_slice(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source, ScatterAction action,
                const CheckConfig& check, const Scalar& alpha = 1) {
  return {at_least_1d(index),
          at_least_1d(source),
          action,
          {dim, 0, -1, axes_at_least_1d(index), axes_at_least_1d(input), axes_at_least_1d(source)},
          check,
          alpha};
}

int64_t checked_dim(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                    const CheckConfig& check) {
  require_tensors(check, {{"input", input}, {"index", index}, {"source", source}});
  dim = wrap_dim(dim, input);
  require_vector_index(check, index);
  TORCH_CHECK(source.scalar_type() == input.scalar_type(), From{check}, "self (", dtype_name(input), ") and source (",
              dtype_name(source), ") must have the same scalar type");
  return dim;
}

Shape slice_shape(const Tensor& tensor, int64_t dim) {
  Shape shape = shape_of(tensor);
  if (dim < tensor.dim()) shape.erase(shape.begin() + dim);
  return shape;
}

std::string count_mismatch(const Tensor& index, const Tensor& source, int64_t dim, const CheckConfig& check) {
  return c10::str(From{check}, "Number of indices (", index.sym_numel(),
                  ") should be equal to source.size(dim), but source has shape ", source.sym_sizes(), " and dim is ",
                  dim);
}

Update addition(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source, const Scalar& alpha,
                const CheckConfig& check) {
  dim = checked_dim(input, dim, index, source, check);
  TORCH_CHECK_INDEX(source.dim() > 0 || index.sym_numel() == 1, From{check},
                    "a source with no dimensions takes one index, but got ", index.sym_numel());
  TORCH_CHECK(input.dim() == source.dim() && slice_shape(input, dim) == slice_shape(source, dim), From{check},
              "source tensor shape must match self tensor shape, excluding the specified dimension. Got self.shape = ",
              input.sym_sizes(), " source.shape = ", source.sym_sizes());
  TORCH_CHECK(size_of(source, dim) == index.sym_numel(), count_mismatch(index, source, dim, check));
  return by_slice(input, dim, index, source, ScatterAction::kSum, check, alpha);
}

Update copying(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source, const CheckConfig& check) {
  dim = checked_dim(input, dim, index, source, check);
  TORCH_CHECK(index.scalar_type() == at::kLong, From{check}, "Expected a long tensor for index, but got ",
              dtype_name(index));
  const auto shapes = [&] {
    return c10::str("self has shape ", input.sym_sizes(), " and source ", source.sym_sizes());
  };
  TORCH_CHECK_INDEX(input.dim() == 0 || source.dim() == 0 || input.dim() == source.dim(), From{check},
                    "When source and destination are not scalars, their dimensionality must match; ", shapes());
  TORCH_CHECK(slice_shape(input, dim) == slice_shape(source, dim), From{check},
              "Source/destination tensor must have same slice shapes; ", shapes());
  TORCH_CHECK_INDEX(size_of(source, dim) == index.sym_numel(), count_mismatch(index, source, dim, check));
  return by_slice(input, dim, index, source, ScatterAction::kAssign, check);
}

int64_t checked_fill_dim(const Tensor& input, int64_t dim, const Tensor& index, const CheckConfig& check) {
  require_tensors(check, {{"input", input}, {"index", index}});
  TORCH_CHECK_INDEX(index.scalar_type() == at::kLong, From{check}, "Expected dtype int64 for index, but got ",
                    dtype_name(index));
  TORCH_CHECK(index.dim() <= 1, From{check}, "Index has to be a vector/scalar, but has shape ", index.sym_sizes());
  return wrap_dim(dim, input);
}

Update filling(const Tensor& input, int64_t dim, const Tensor& index, const std::optional<Scalar>& value,
               const CheckConfig& check) {
  TORCH_CHECK_TYPE(value, From{check}, "argument 'value' must be Number, not NoneType");
  dim = checked_fill_dim(input, dim, index, check);
  Shape shape = input.dim() > 0 ? shape_of(input) : Shape{1};
  shape[dim] = index.sym_numel();
  Update update = by_slice(input, dim, index, constant(*value, shape, input), ScatterAction::kAssign, check);
  update.indexing.wraps = true;
  return update;
}

// Through a mask, so that a repeated index does not count twice in the gradient of `value`.
Tensor filled_with_tensor(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& value,
                          const CheckConfig& check) {
  dim = checked_fill_dim(input, dim, index, check);
  TORCH_CHECK(value.dim() == 0, From{check}, "only supports a 0-dimensional value tensor, but got shape ",
              value.sym_sizes());
  TORCH_CHECK(!value.is_complex() || input.is_complex(), From{check},
              "Converting complex Scalar to non-complex type is not supported");
  Shape mask_shape(rank_of(input), 1);
  mask_shape[dim] = size_of(input, dim);
  const Tensor blank = constant(false, mask_shape, input, at::kBool);
  const Tensor is_filled = apply_update(blank, filling(blank, dim, index, true, check));
  const Tensor converted = value.to(input.device(), input.scalar_type());
  if (!is_empty(index)) scan::require_finite(converted, check.named({}, "value"));
  return at::where(input.dim() > 0 ? is_filled : is_filled.squeeze(0), scan::with_checked_gradient(converted, check),
                   input);
}

Tensor index_add(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                 const Scalar& alpha, const Tensor& out) {
  return apply_update(input, addition(input, dim, index, source, alpha, check), out);
}

Tensor index_add_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                  const Scalar& alpha) {
  return apply_in_place(input, addition(input, dim, index, source, alpha, check));
}

Tensor index_copy(const CheckConfig& check, Tensor input, int64_t dim, const Tensor& index, Tensor source,
                  const Tensor& out) {
  if (!out.defined()) promote_under_autocast(at::kCPU, input, source);
  return apply_update(input, copying(input, dim, index, source, check), out);
}

Tensor index_copy_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                   const Tensor& source) {
  return apply_in_place(input, copying(input, dim, index, source, check));
}

Tensor index_fill(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, const Tensor& tensor,
                  const std::optional<Scalar>& value) {
  if (tensor.defined()) return filled_with_tensor(input, dim, index, tensor, check);
  return apply_update(input, filling(input, dim, index, value, check));
}

Tensor index_fill_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                   const Tensor& tensor, const std::optional<Scalar>& value) {
  if (tensor.defined()) return overwrite(check, input, filled_with_tensor(input, dim, index, tensor, check), index);
  return apply_in_place(input, filling(input, dim, index, value, check));
}

const CheckConfig kAdd{"index_add", "index", "source"}, kCopy{"index_copy", "index", "source"},
    kFill{"index_fill", "index"};

const bool kDefined[] = {
    define_public(
        {"index_add", "Tensor input, int dim, Tensor index, Tensor source, Scalar alpha", kAdd, "Tensor", "Tensor(a!)"},
        index_add),
    define_public(
        {"index_add_", "Tensor(a!) input, int dim, Tensor index, Tensor source, Scalar alpha", kAdd, "Tensor(a!)"},
        index_add_),
    define_public({"index_copy", "Tensor input, int dim, Tensor index, Tensor source", kCopy, "Tensor", "Tensor(a!)"},
                  index_copy),
    define_public({"index_copy_", "Tensor(a!) input, int dim, Tensor index, Tensor source", kCopy, "Tensor(a!)"},
                  index_copy_),
    define_public({"index_fill", "Tensor input, int dim, Tensor index, Tensor? tensor, Scalar? value", kFill},
                  index_fill),
    define_public(
        {"index_fill_", "Tensor(a!) input, int dim, Tensor index, Tensor? tensor, Scalar? value", kFill, "Tensor(a!)"},
        index_fill_),
};

}  // namespace
}  // namespace safeops::ops::slices
