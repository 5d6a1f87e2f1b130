// Sparse gradients. Stock's sparse kernels trust their indices, so none that is bad may get in.
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/meshgrid.h>
#include <ATen/ops/stack.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/linear.h"
#include "torch/tracking.h"

namespace safeops::ops {

Tensor sparse_gradient(const Tensor& grad, const Tensor& index, ShapeRef shape, const Indexing& indexing,
                       const CheckConfig& check) {
  const bool by_element = indexing.is_by_element();
  indexing.require_within(shape.size());
  TORCH_CHECK(by_element || (indexing.dim == 0 && indexing.span == 1 && shape.size() == 2), From{check},
              "a sparse gradient needs a lookup of the rows of one matrix");
  TORCH_CHECK(grad.sym_sizes() == ShapeRef(indexing.dense_shape(shape, index.sym_sizes())), From{check},
              "the index has changed its shape since forward, to ", index.sym_sizes());
  if (check.value_name && are_plain({grad, index})) {
    kernels::scatter(constant(0, shape, grad), grad, index, ScatterAction::kScan, indexing, check);
  }

  Tensor ids = index.reshape(-1).to(at::kLong);
  Tensor values = by_element ? grad.reshape(-1) : grad.reshape_symint({ids.sym_numel(), shape[1]});
  if (shape[indexing.dim] == 0) {  // there is no index 0 either
    ids = ids.slice(0, 0, 0);
    values = values.slice(0, 0, 0);
  } else if (indexing.skipped >= 0) {
    const c10::List<std::optional<Tensor>> kept{std::optional(ids.ne(indexing.skipped))};
    ids = ids.index(kept);
    values = values.index(kept);
  }
  const Tensor is_bad = is_outside(ids, shape[indexing.dim]);
  ids = ids.masked_fill(is_bad, 0);
  values = values.masked_fill(by_element ? is_bad : is_bad.unsqueeze(1), 0);

  std::vector<Tensor> coordinates{ids};
  if (by_element) {
    std::vector<Tensor> axes;
    for (const SymInt& size : index.sym_sizes()) axes.push_back(at::arange(size, ids.options()));
    coordinates = at::meshgrid(axes, "ij");
    for (Tensor& axis : coordinates) axis = axis.reshape(-1).slice_symint(0, 0, ids.sym_numel());
    coordinates.at(indexing.dim) = ids;
  }
  return at::_sparse_coo_tensor_with_dims_and_tensors_symint(coordinates.size(), values.dim() - 1, shape,
                                                             at::stack(coordinates), values,
                                                             values.options().layout(at::kSparse));
}

}  // namespace safeops::ops
