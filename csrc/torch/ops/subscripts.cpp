#include "torch/ops/subscripts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>

#include "torch/allocation.h"
#include "torch/flat_table.h"
#include "torch/kernels.h"
#include "torch/ops/destination.h"
#include "torch/ops/scan.h"
#include "torch/tracking.h"

namespace safeops::ops::subscripts {
namespace {

// What a bad index becomes after the first dimension: no valid indices before it can outweigh that.
constexpr int64_t kFarBelowZero = -(int64_t{1} << 61);

// One for each dimension. The coordinates of a mask have no name, and need no check.
using Parts = c10::SmallVector<kernels::Subscript, 4>;

int64_t dims_taken_by(const Tensor& index) { return index.defined() && is_mask(index) ? index.dim() : 1; }

Shape broadcast_shape(c10::ArrayRef<kernels::Subscript> parts, const CheckConfig& check) {
  Shape common;  // last dimension first
  bool fit = true;
  for (const auto& [index, dim, name] : parts) {
    for (int64_t back = 0; index.defined() && back < index.dim(); ++back) {
      const SymInt size = index.sym_size(-1 - back);
      if (back == std::ssize(common)) common.push_back(size);
      if (TORCH_GUARD_OR_FALSE(common[back].sym_eq(1))) common[back] = size;
      fit &= TORCH_GUARD_OR_TRUE(size.sym_eq(common[back])) || size == 1;
    }
  }
  if (fit) return {common.rbegin(), common.rend()};
  std::string shapes;
  for (const auto& [index, dim, name] : parts) {
    if (index.defined()) shapes += c10::str(shapes.empty() ? "" : ", ", index.sym_sizes());
  }
  C10_THROW_ERROR(IndexError, c10::str(From{check}, "shape mismatch: indexing tensors could not be broadcast together ",
                                       "with shapes ", shapes));
}

// What kernels::flatten_subscripts does, in ops that a tracer can follow. Any negative result stands for a bad index.
Tensor flattened_in_steps(const Tensor& input, c10::ArrayRef<kernels::Subscript> parts, const CheckConfig& check) {
  Tensor flat;
  int64_t gaps = 0;  // each slice adds a dimension after those of the indices
  for (const auto& [index, dim, name] : parts) {
    const SymInt size = input.sym_size(dim);
    Tensor part = index.defined() ? index : at::arange(size, input.options().dtype(at::kLong));
    if (name)
      part = scan::sanitized(part, size, {.dim = dim, .skipped = flat.defined() ? kFarBelowZero : -1, .wraps = true},
                             check.named(name, {}));
    for (int64_t gap = 0; index.defined() && gap < gaps; ++gap) part = part.unsqueeze(-1);
    if (!index.defined()) {
      ++gaps;
      if (flat.defined()) flat = flat.unsqueeze(-1);
    }
    // Without the clamp, the product could overflow.
    flat = flat.defined() ? part.add(dim > parts[0].dim + 1 ? flat.clamp_min(-1) : flat, size) : part;
  }
  return flat;
}

// `values` in the shape that they are written in, if the launch that checks the indices should scan them.
Tensor values_to_scan(const Tensor& input, c10::ArrayRef<kernels::Subscript> parts, at::IntArrayRef broadcast,
                      const Tensor& values, Indexing& indexing, const CheckConfig& check) {
  // The host has a faster scan, and no launch to save.
  if (!values.defined() || !are_plain(values) || !check.checks_values() || is_on_host(input)) return {};
  at::DimVector index_shape(broadcast);
  for (const kernels::Subscript& part : parts) {
    if (!part.index.defined()) index_shape.push_back(input.size(part.dim));
  }
  const at::DimVector shape = indexing.dense_shape<int64_t>(input.sizes(), index_shape);
  if (!at::is_expandable_to(values.sizes(), shape) || c10::multiply_integers(shape) == 0) return {};
  indexing.dense_axes = broadcast_axes(values, c10::fromIntArrayRefSlow(shape));
  return values.detach().expand(shape);
}

}  // namespace

Text name_of_index(int64_t dim) {
  static const Text kFirstFew[] = {"indices[0]", "indices[1]", "indices[2]", "indices[3]"};
  return dim < std::ssize(kFirstFew) ? kFirstFew[dim] : Text(c10::str("indices[", dim, "]"));
}

Tensor beside(const CheckConfig& check, const Tensor& input, const Named& other, bool may_move) {
  const bool moves = may_move && other.tensor.is_cpu() && !input.is_cpu();
  const Tensor tensor = moves ? other.tensor.to(input.device()) : other.tensor;
  require_tensors(check, {{"input", input}, {other.name, tensor}});
  return tensor;
}

Indices validated(const CheckConfig& check, const Tensor& input, Indices indices, uint64_t slices) {
  for (size_t at = 0; at < indices.size() && slices != 0; ++at, slices >>= 1) {
    if (slices & 1) indices.insert(indices.begin() + at, Tensor());
  }
  require_tensors(check, {{"input", input}});
  int64_t end = 0;
  for (Tensor& index : indices) {
    const int64_t dim = std::exchange(end, end + dims_taken_by(index));
    if (!index.defined()) continue;
    index = beside(check, input, {"indices", index});
    TORCH_CHECK_INDEX(is_mask(index) || has_index_dtype(index), From{check},
                      "tensors used as indices must be long, int, byte or bool, not ", dtype_name(index));
    TORCH_CHECK_INDEX(end <= input.dim(), From{check}, "too many indices for tensor of dimension ", input.dim());
    TORCH_CHECK_INDEX(!is_mask(index) || index.sym_sizes() == input.sym_sizes().slice(dim, end - dim), From{check},
                      "The shape of the mask ", index.sym_sizes(), " does not match the shape of the indexed tensor ",
                      input.sym_sizes(), " from dimension ", dim);
  }
  return indices;
}

Indexing flat_indexing(const CheckConfig& check, const Tensor& input, const Tensor& index) {
  require_tensors(check, {{"input", input}, {"index", index}});
  TORCH_CHECK(index.scalar_type() == at::kLong, From{check}, "Expected a long tensor for index, but got ",
              dtype_name(index));
  return {.batch_dims = 0, .table_axes = axes_at_least_1d(input), .wraps = true, .span = rank_of(input)};
}

OneIndex as_one_index(const Tensor& input, const Indices& indices, const CheckConfig& check, const Tensor& values) {
  const auto is_given = [](const Tensor& index) { return index.defined(); };
  const auto is_flag = [](const Tensor& index) { return dims_taken_by(index) == 0; };
  const int64_t given = std::count_if(indices.begin(), indices.end(), is_given);
  TORCH_CHECK_INDEX(given > 0 && std::none_of(indices.begin(), indices.end(), is_flag), From{check},
                    "needs an index, and a mask with no dimensions must stand alone");
  int64_t first = std::find_if(indices.begin(), indices.end(), is_given) - indices.begin();
  if (given == 1 && !is_mask(indices[first])) {
    return {indices[first],
            {.dim = first, .batch_dims = 0, .wraps = true},
            check.named(name_of_index(first), check.value_name)};
  }

  Parts all;
  for (const Tensor& index : indices) {
    if (index.defined() && is_mask(index)) {
      for (Tensor& coordinates : index.nonzero().unbind(1))
        all.push_back({std::move(coordinates), std::ssize(all), {}});
    } else {
      all.push_back({index, std::ssize(all), index.defined() ? name_of_index(std::ssize(all)) : Text()});
    }
  }
  while (!all.back().index.defined()) all.pop_back();
  // Indices that a slice separates put their dimensions first, and the slices' after them.
  if (!std::all_of(all.begin() + first, all.end(), [](const kernels::Subscript& part) { return part.index.defined(); }))
    first = 0;
  const auto parts = c10::ArrayRef<kernels::Subscript>(all).slice(first);
  const Shape shape = broadcast_shape(parts, check);
  OneIndex one{{}, {.dim = first, .batch_dims = 0, .span = std::ssize(parts)}, check.named({}, check.value_name)};
  if (parts.size() == 1 || !are_plain(input) || !are_plain(indices) ||
      !kernels::suits_one_launch(parts, C10_AS_INTARRAYREF_SLOW(shape))) {
    one.index = flattened_in_steps(input, parts, check);
    return one;
  }
  const at::IntArrayRef broadcast = C10_AS_INTARRAYREF_SLOW(shape);
  const Tensor scanned = values_to_scan(input, parts, broadcast, values, one.indexing, check);
  // A derivative would use the index again, on a tensor with other strides.
  one.indexing.counts_steps = values.defined() && are_untracked({input, values}) && is_writable_by_kernel(input) &&
                              kernels::needs_steps(input, one.indexing);
  one.index = kernels::flatten_subscripts(input, parts, broadcast, scanned, one.indexing, check);
  one.has_scanned_values = scanned.defined();
  return one;
}

}  // namespace safeops::ops::subscripts
