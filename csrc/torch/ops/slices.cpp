// index_add, index_copy and index_fill, each out of place and in place.
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/scan.h"
#include "torch/ops/update.h"
#include "torch/registration.h"
#include "torch/tracking.h"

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

// With no source yet.
Update filling(const Tensor& input, int64_t dim, const Tensor& index, const CheckConfig& check) {
  Indexing indexing{checked_fill_dim(input, dim, index, check), 0, -1, axes_at_least_1d(index),
                    axes_at_least_1d(input)};
  indexing.wraps = true;
  return {at_least_1d(index), {}, ScatterAction::kAssign, std::move(indexing), check};
}

Update filling_with_number(const Tensor& input, int64_t dim, const Tensor& index, const std::optional<Scalar>& value,
                           const CheckConfig& check) {
  TORCH_CHECK_TYPE(value, From{check}, "argument 'value' must be Number, not NoneType");
  Update update = filling(input, dim, index, check);
  update.value = value;
  return update;
}

// In the gradient of the value, a repeated index must not count twice.
class FillWithTensor final : public Primitive {
 public:
  FillWithTensor() : Primitive("SafeopsIndexFillBackward") {}

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    const Tensor& index = saved.tensors[0];
    Tensors grads(3);
    if (needed[0]) grads[0] = linear::cleared(grad, index, saved.indexing, saved.check);
    if (!needed[2]) return grads;
    const Indexing& indexing = saved.indexing;
    const CheckConfig silent = saved.check.silent();
    // The assignment takes fewer launches, but its own derivative would credit every repeat.
    const Tensor named = are_untracked(grad)
                             ? linear::accumulate(linear::gather(grad, index, indexing, silent), index, saved.shape,
                                                  ScatterAction::kAssign, indexing, silent)
                             : at::where(means::is_reached(index, saved.shape, indexing, silent), grad, 0);
    grads[2] = named.sum();
    scan::require_finite(grads[2], saved.check);
    return grads;
  }
};

const Primitive& kFillWithTensor = *new FillWithTensor;

template <bool kIsInPlace>
Tensor fill_with_tensor(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& tensor,
                        const CheckConfig& check) {
  Update update = filling(input, dim, index, check.named("index", "value"));
  TORCH_CHECK(tensor.dim() == 0, From{check}, "only supports a 0-dimensional value tensor, but got shape ",
              tensor.sym_sizes());
  TORCH_CHECK(!tensor.is_complex() || input.is_complex(), From{check},
              "Converting complex Scalar to non-complex type is not supported");
  const Tensor value = tensor.to(input.device(), input.scalar_type());
  const Indexing& indexing = update.indexing;
  const Tensor tensors[] = {input, update.index, value};
  if (input.dim() == 0 || !(kIsInPlace ? is_writable_by_kernel(tensors) : can_be_fused(tensors))) {
    Shape mask_shape(rank_of(input), 1);
    mask_shape[indexing.dim] = size_of(input, indexing.dim);
    const Tensor blank = constant(false, mask_shape, input, at::kBool);
    const Tensor is_filled = apply_update(blank, filling_with_number(blank, dim, index, true, check));
    if (!is_empty(index) && !is_empty(input)) scan::require_finite(value, check.named({}, "value"));
    const Tensor result = where_any_dtype(input.dim() > 0 ? is_filled : is_filled.squeeze(0),
                                          scan::with_checked_gradient(value, check), input);
    return kIsInPlace ? overwrite(check, input, result, index) : result;
  }
  const auto run = [&] {
    const at::NoGradGuard no_grad;
    // The value may be an element of the destination.
    update.source = (kIsInPlace ? apart_from(input, value) : value)
                        .expand(indexing.dense_shape(input.sizes(), update.index.sizes()));
    update.indexing.dense_axes.assign(input.dim(), kFilledAxis);
    return kIsInPlace ? apply_in_place(input, update) : apply_update(input, update);
  };
  if (!need_grad(tensors)) return run();
  if (!kIsInPlace) return kFillWithTensor.differentiate({tensors, {}, indexing, check}, run);
  kFillWithTensor.differentiate_in_place({tensors, {}, indexing, check}, [&] { run(); });
  return input;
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
  if (tensor.defined()) return fill_with_tensor<false>(input, dim, index, tensor, check);
  return apply_update(input, filling_with_number(input, dim, index, value, check));
}

Tensor index_fill_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                   const Tensor& tensor, const std::optional<Scalar>& value) {
  if (tensor.defined()) return fill_with_tensor<true>(input, dim, index, tensor, check);
  return apply_in_place(input, filling_with_number(input, dim, index, value, check));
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
