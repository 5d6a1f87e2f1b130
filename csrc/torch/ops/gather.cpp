// gather, index_select, take_along_dim, take, and `x[i, :, j]`.
#include "torch/ops/gather.h"

#include <ATen/ops/_unsafe_view.h>

#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/subscripts.h"
#include "torch/registration.h"

namespace safeops::ops::gathers {
namespace {

Tensor read(const Tensor& table, const Tensor& index, const Indexing& indexing, ShapeRef shape, bool sparse_grad,
            const Tensor& out, bool may_overlap, const CheckConfig& check) {
  if (out.defined() && !may_overlap && is_writable_by_kernel({out, table, index})) {
    const at::DimVector dense_shape = indexing.dense_shape(table.sizes(), index.sizes());
    out.unsafeGetTensorImpl()->bump_version();
    kernels::gather(out.sizes() == dense_shape ? out : out.view(dense_shape), table, index, indexing, check);
    return out;
  }
  Tensor result = linear::gather(table, index, indexing, check, sparse_grad);
  // A view that autograd does not treat as one, as stock ops make of their own results.
  if (result.sym_sizes() != shape) result = at::_unsafe_view_symint(result, shape);
  return out.defined() ? write_back(out, result) : result;
}

Tensor gather(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, bool sparse_grad,
              const Tensor& out) {
  require_tensors(check, {{"input", input}, {"index", index}});
  dim = wrap_dim(dim, input);
  const bool fits = index_fits(check, index, {"input", input}, dim);
  return select(input, fits ? index : no_indices(index, input), {dim}, shape_of(index), sparse_grad, out, check);
}

Tensor index_select(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                    const Tensor& out) {
  require_tensors(check, {{"input", input}, {"index", index}});
  dim = wrap_dim(dim, input);
  require_vector_index(check, index);
  Shape shape = shape_of(input);
  TORCH_CHECK(!shape.empty() || index.sym_numel() == 1, From{check}, "Index to scalar can have only 1 value, got ",
              index.sym_numel(), " value(s)");
  if (!shape.empty()) shape[dim] = index.sym_numel();
  return select(input, index, {dim, 0}, shape, false, out, check);
}

Shape shape_beside(const Tensor& tensor, const Tensor& other, int64_t free_dim) {
  Shape shape = shape_of(tensor);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (dim != free_dim && shape[dim] == 1) shape[dim] = other.sym_size(dim);
  }
  return shape;
}

Tensor take_along_dim(const CheckConfig& check, const Tensor& input, const Tensor& indices,
                      std::optional<int64_t> given_dim, const Tensor& out) {
  require_tensors(check, {{"input", input}, {"indices", indices}});
  TORCH_CHECK(indices.scalar_type() == at::kLong, From{check}, "dtype of indices should be Long but got ",
              dtype_name(indices));
  if (!given_dim) {
    return select(input, indices, {.batch_dims = 0, .span = rank_of(input)}, indices.sym_numel(), false, out, check);
  }
  TORCH_CHECK(input.dim() == indices.dim(), From{check},
              "input and indices should have the same number of dimensions, but their shapes are ", input.sym_sizes(),
              " and ", indices.sym_sizes());
  TORCH_CHECK_INDEX(input.dim() > 0, From{check}, "Dimension specified as ", *given_dim,
                    " but tensor has no dimensions");
  const int64_t dim = wrap_dim(*given_dim, input);
  const Shape table_shape = shape_beside(input, indices, dim), index_shape = shape_beside(indices, input, dim);
  for (int64_t axis = 0; axis < input.dim(); ++axis) {
    TORCH_CHECK(axis == dim || table_shape[axis] == index_shape[axis], From{check}, "input ", input.sym_sizes(),
                " and indices ", indices.sym_sizes(), " do not broadcast apart from dimension ", dim);
  }
  const Indexing indexing{.dim = dim,
                          .index_axes = broadcast_axes(indices, index_shape),
                          .table_axes = broadcast_axes(input, table_shape),
                          .wraps = true};
  return select(broadcast(input, table_shape), broadcast(indices, index_shape), indexing, index_shape, false, out,
                check);
}

Tensor take(const CheckConfig& check, const Tensor& input, const Tensor& index) {
  return linear::gather(at_least_1d(input), index, subscripts::flat_indexing(check, input, index), check);
}

Tensor index(const CheckConfig& check, const Tensor& input, const Indices& indices, int64_t slices) {
  const auto flat = subscripts::as_one_index(input, subscripts::validated(check, input, indices, slices), check);
  return linear::gather(input, flat.index, flat.indexing, flat.check);
}

const bool kDefined[] = {
    define_public({"gather",
                   "Tensor input, int dim, Tensor index, bool sparse_grad",
                   {"gather", "index", "input"},
                   "Tensor",
                   "Tensor(a!)"},
                  gather),
    define_public({"index_select",
                   "Tensor input, int dim, Tensor index",
                   {"index_select", "index", "input"},
                   "Tensor",
                   "Tensor(a!)"},
                  index_select),
    define_public({"take_along_dim",
                   "Tensor input, Tensor indices, int? dim",
                   {"take_along_dim", "indices", "input"},
                   "Tensor",
                   "Tensor(a!)"},
                  take_along_dim),
    define_public({"take", "Tensor input, Tensor index", {"take", "index", "input"}}, take),
    define_public({"index", "Tensor input, Tensor[] indices, int slices", {"index", {}, "input"}}, index),
};

}  // namespace

Tensor select(const Tensor& table, const Tensor& index, Indexing indexing, ShapeRef shape, bool sparse_grad,
              const Tensor& out, const CheckConfig& check) {
  const bool may_overlap = out.defined() && prepare_out(check, out, shape, table, {table, index});
  if (table.dim() > 0 && index.dim() > 0) {
    return read(table, index, indexing, shape, sparse_grad, out, may_overlap, check);
  }
  indexing.index_axes = axes_at_least_1d(index);
  indexing.table_axes = axes_at_least_1d(table);
  indexing.dense_axes = std::string(shape.empty(), kAddedAxis);
  sparse_grad &= table.dim() > 0;  // it could not flow through the view, and would gain nothing
  return read(at_least_1d(table), at_least_1d(index), indexing, shape, sparse_grad, out, may_overlap, check);
}

}  // namespace safeops::ops::gathers
