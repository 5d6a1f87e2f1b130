#include "torch/ops/groups.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/reductions.h"
#include "torch/tracking.h"

namespace safeops::ops {

Groups::Groups(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& out,
               const std::optional<SymInt>& dim_size, const CheckConfig& check)
    : check_(check) {
  require_tensors(check, {{"src", src}, {"index", index}, {"out", out}});
  TORCH_CHECK_INDEX(src.dim() > 0, From{check}, "src must have at least one dimension");
  indexing_.dim = dim = wrap_dim(dim, src);
  require_index_dtype(check, {"index", index});

  // A vector lies along `dim`. Any other index gains dimensions at its end.
  const int64_t before = index.dim() == 1 ? dim : 0;
  compact_index_ = index;
  for (int64_t added = 0; added < before; ++added) compact_index_ = compact_index_.unsqueeze(0);
  while (compact_index_.dim() < src.dim()) compact_index_ = compact_index_.unsqueeze(-1);
  bool fits = compact_index_.dim() == src.dim();
  for (int64_t axis = 0; fits && axis < src.dim(); ++axis) {
    fits = compact_index_.sym_size(axis) == src.sym_size(axis) || compact_index_.sym_size(axis) == 1;
  }
  TORCH_CHECK(fits, From{check}, "index ", index.sym_sizes(), " does not broadcast to src ", src.sym_sizes(), " along ",
              dim);
  index_ = broadcast(compact_index_, src.sym_sizes());
  indexing_.index_axes.assign(src.dim(), kAddedAxis)
      .replace(before, index.dim(), broadcast_axes(compact_index_, src.sym_sizes()), before, index.dim());

  shape_ = shape_of(src);
  if (out.defined()) {
    if (out.dim() == src.dim()) shape_[dim] = out.sym_size(dim);
    TORCH_CHECK(out.sym_sizes() == ShapeRef(shape_) && out.scalar_type() == src.scalar_type(), From{check},
                "out must match src in dtype, and in shape apart from dimension ", dim, ", but they are ",
                dtype_name(out), " ", out.sym_sizes(), " and ", dtype_name(src), " ", src.sym_sizes());
  } else {
    shape_[dim] = dim_size ? *dim_size : size_for(index);
    TORCH_CHECK(TORCH_GUARD_OR_TRUE(shape_[dim].sym_ge(0)), From{check}, "dim_size gives a negative dimension, ",
                shape_[dim]);
  }
}

Groups Groups::silent() const {
  Groups same = *this;
  same.check_ = check_.silent();
  return same;
}

Tensor Groups::sum(const Tensor& src, const Tensor& out, ScatterAction action) const {
  if (out.defined()) return apply_in_place(out, update(src, action));
  return linear::accumulate(src, index_, shape_, action, indexing_, check_);
}

Tensor Groups::product(const Tensor& src, const Tensor& out) const {
  const Update products = update(src, ScatterAction::kProduct);
  return out.defined() ? apply_in_place(out, products) : apply_update(constant(1, shape_, src), products);
}

Tensor Groups::mean(const Tensor& src, const Tensor& out) const {
  const Tensor means = reductions::mean_of(sum(src, out, reductions::sum_for_mean(src)), counts());
  return out.defined() ? write_back(out, means) : means;
}

Tensor Groups::counts() const { return reductions::term_counts(index_, shape_, indexing_, check_); }

Tensor Groups::limit(const Tensor& src, ScatterAction action, const Tensor& start) const {
  const Tensor base =
      start.defined() ? without_derivative(start) : constant(reductions::identity(action, src), shape_, src);
  return apply_update(base, update(without_derivative(src), action));
}

std::tuple<Tensor, Tensor> Groups::extreme(const Tensor& src, ScatterAction action, const Tensor& out,
                                           bool wants_places) const {
  const Tensor limits = limit(src, action, out);
  // A group that never gets past where it started keeps `out`, or else 0, and has no place.
  const Tensor is_unmoved = out.defined() ? limits == out : limits == reductions::identity(action, src);
  const bool is_tracked = !are_untracked(src);
  Tensor result = limits, places;
  if (wants_places || is_tracked) {
    places = reductions::first_winners(without_derivative(src), index_, limits, indexing_, check_)
                 .masked_fill(is_unmoved, src.sym_size(indexing_.dim));
  }
  if (is_tracked) {
    const Tensor chosen = linear::gather(src, places, {indexing_.dim}, check_.silent());
    result = at::where(limits.isnan(), limits, chosen);  // nothing equals a NaN
  }
  if (!out.defined()) return {result.masked_fill(is_unmoved, 0), places};
  return {overwrite(check_, out, at::where(is_unmoved, out, result), src), places};
}

Tensor Groups::spread(const Tensor& table) const { return linear::gather(table, index_, indexing_, check_); }

Tensor Groups::is_bad() const { return is_outside(compact_index_, shape_[indexing_.dim]); }

}  // namespace safeops::ops
