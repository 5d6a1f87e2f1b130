// index_put and put. They run on our scatter kernels: stock's have no index that writes nothing.
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/destination.h"
#include "torch/ops/scan.h"
#include "torch/ops/subscripts.h"
#include "torch/ops/update.h"
#include "torch/tracking.h"

namespace safeops::ops::index_puts {
namespace {

Tensor masked_fill(const Tensor& input, Tensor mask, Tensor value, bool is_in_place, const CheckConfig& check) {
  scan::require_finite_if_used(value, mask, 0, check.named({}, check.value_name));
  while (mask.dim() < input.dim()) mask = mask.unsqueeze(-1);
  value = scan::with_checked_gradient(value, check);
  if (value.dim() > 0) value = value.squeeze(0);
  if (!is_in_place) return where_any_dtype(mask, value, input);
  const bool is_apart = are_plain({input, mask, value}) && !input.is_alias_of(mask) && !input.is_alias_of(value);
  // On a GPU, masked_fill_ waits to read the value, and it lacks some dtypes.
  const at::ScalarType dtype = input.scalar_type();
  const bool can_fill = is_on_host(input) && !c10::isFloat8Type(dtype);
  if (!is_apart || c10::isBarebonesUnsignedType(dtype) || !(can_fill || are_untracked({input, value})))
    return overwrite(check, input, where_any_dtype(mask, value, input), {});
  refuse_overlap(check, input, {});
  runtime::raise_if_faulted();
  Tensor written = input;
  return can_fill ? written.masked_fill_(mask, value) : at::where_out(written, mask, value, input);
}

Update by_subscripts(const Tensor& input, const Indices& indices, const Tensor& values, bool accumulate,
                     bool is_in_place, const CheckConfig& check) {
  auto [index, indexing, rest, is_scanned] =
      subscripts::as_one_index(input, indices, check, is_in_place ? values : Tensor());
  const Shape shape = indexing.dense_shape(input.sym_sizes(), index.sym_sizes());
  bool fits = values.dim() <= std::ssize(shape);
  for (int64_t back = -1; fits && back >= -values.dim(); --back) {
    fits = TORCH_GUARD_OR_FALSE(values.sym_size(back).sym_eq(1)) || values.sym_size(back) == shape.end()[back];
  }
  TORCH_CHECK(fits, From{check}, "shape mismatch: value tensor of shape ", values.sym_sizes(),
              " cannot be broadcast to indexing result of shape ", ShapeRef(shape));
  indexing.dense_axes = broadcast_axes(values, shape);
  Update update{index, broadcast(values, shape), accumulate ? ScatterAction::kOrderedSum : ScatterAction::kAssign,
                indexing, rest};
  update.is_scanned = is_scanned;
  return update;
}

template <bool kIsInPlace>
Tensor index_put(const CheckConfig& check, Tensor input, Indices indices, int64_t slices, Tensor values,
                 bool accumulate) {
  indices = subscripts::validated(check, input, std::move(indices), slices);
  values = subscripts::beside(check, input, {"values", values}, /*may_move=*/values.dim() == 0);
  if (!kIsInPlace) promote_under_autocast(at::kCUDA, input, values);
  const bool has_one_mask = indices.size() == 1 && indices[0].defined() && subscripts::is_mask(indices[0]);
  if (has_one_mask && !accumulate && values.dim() <= 1 && values.sym_numel() == 1) {
    // As in stock, this needs no wait, takes any dtype, and lets a tensor be its own mask.
    return masked_fill(input, indices[0].to(at::kBool), values.to(input.scalar_type()), kIsInPlace, check);
  }
  TORCH_CHECK(values.scalar_type() == input.scalar_type(), From{check},
              "requires the source and destination dtypes match, got ", dtype_name(input), " for the destination and ",
              dtype_name(values), " for the source");
  if (!kIsInPlace) return apply_update(input, by_subscripts(input, indices, values, accumulate, kIsInPlace, check));
  for (const Tensor& index : indices) {
    if (index.defined()) refuse_overlap(check, input, index);
  }
  refuse_overlap(check, input, values);
  return apply_in_place(input, by_subscripts(input, indices, values, accumulate, kIsInPlace, check));
}

template <bool kIsInPlace>
Tensor put(const CheckConfig& check, const Tensor& input, const Tensor& index, const Tensor& source, bool accumulate) {
  const Indexing indexing = subscripts::flat_indexing(check, input, index);
  TORCH_CHECK(source.scalar_type() == input.scalar_type(), From{check},
              "expected self and source to have the same dtype");
  Update update{index, {}, accumulate ? ScatterAction::kSum : ScatterAction::kAssign, indexing, check};
  if (source.sym_sizes() != index.sym_sizes() && check.checks_values()) {
    // The report must use the shape that each was passed in.
    scan::sanitized(index, input.sym_numel(), {.wraps = true}, check.named("index", {}));
    update.index = index.reshape_symint(source.sym_sizes());
    update.check = check.named({}, "source");
  }
  update.source = source.reshape_symint(update.index.sym_sizes());
  return kIsInPlace ? apply_in_place(input, update) : apply_update(input, update);
}

const CheckConfig kIndexPut{"index_put", {}, "values"}, kPut{"put", "index", "source"};

const bool kDefined[] = {
    define_public(
        {"index_put", "Tensor input, Tensor[] indices, int slices, Tensor values, bool accumulate", kIndexPut},
        index_put<false>),
    define_public({"index_put_", "Tensor(a!) input, Tensor[] indices, int slices, Tensor values, bool accumulate",
                   kIndexPut, "Tensor(a!)"},
                  index_put<true>),
    define_public({"put", "Tensor input, Tensor index, Tensor source, bool accumulate", kPut}, put<false>),
    define_public({"put_", "Tensor(a!) input, Tensor index, Tensor source, bool accumulate", kPut, "Tensor(a!)"},
                  put<true>),
};

}  // namespace
}  // namespace safeops::ops::index_puts
