#include "torch/ops/subscripts.h"

#include <ATen/ops/arange.h>

#include "torch/allocation.h"
#include "torch/ops/scan.h"

namespace safeops::ops::subscripts {
namespace {

// What a bad index becomes after the first dimension: no valid indices before it can outweigh that.
constexpr int64_t kFarBelowZero = -(int64_t{1} << 61);

// One index for each dimension, undefined for a slice.
using Parts = c10::SmallVector<Tensor, 4>;

int64_t dims_taken_by(const Tensor& index) { return index.defined() && is_mask(index) ? index.dim() : 1; }

void require_broadcastable(const Parts& parts, const CheckConfig& check) {
  Shape common;  // last dimension first
  bool fit = true;
  for (const Tensor& part : parts) {
    for (int64_t back = 0; part.defined() && back < part.dim(); ++back) {
      const SymInt size = part.sym_size(-1 - back);
      if (back == std::ssize(common)) common.push_back(size);
      if (TORCH_GUARD_OR_FALSE(common[back].sym_eq(1))) common[back] = size;
      fit &= TORCH_GUARD_OR_TRUE(size.sym_eq(common[back])) || size == 1;
    }
  }
  if (fit) return;
  std::string shapes;
  for (const Tensor& part : parts) {
    if (part.defined()) shapes += c10::str(shapes.empty() ? "" : ", ", part.sym_sizes());
  }
  C10_THROW_ERROR(IndexError, c10::str(From{check}, "shape mismatch: indexing tensors could not be broadcast together ",
                                       "with shapes ", shapes));
}

// Indices that a slice separates put their dimensions first, and the slices' after them.
void fill_gaps(const Tensor& input, Parts& parts) {
  for (size_t gap = 0; gap < parts.size(); ++gap) {
    if (parts[gap].defined()) continue;
    for (Tensor& part : parts) {
      if (part.defined()) part = part.unsqueeze(-1);
    }
    parts[gap] = at::arange(input.sym_size(gap), input.options().dtype(at::kLong));
  }
}

// `part + size * flat`.
Tensor extended(const Tensor& flat, const SymInt& size, const Tensor& part) {
  constexpr int64_t kMostForOneThread = 4096;  // up to here, stock takes longer to set up than to add
  const auto is_simple = [](const Tensor& index) { return is_on_host(index) && index.is_contiguous(); };
  if (!is_simple(flat) || !is_simple(part) || flat.sizes() != part.sizes() || part.numel() > kMostForOneThread) {
    return part.add(flat, size);
  }
  Tensor sum = empty(part, part.sizes());
  const int64_t *const outer = flat.const_data_ptr<int64_t>(), weight = size.expect_int();
  std::transform(outer, outer + flat.numel(), part.const_data_ptr<int64_t>(), sum.mutable_data_ptr<int64_t>(),
                 [weight](int64_t before, int64_t own) { return before * weight + own; });
  return sum;
}

// One index through dimensions `first` and after: negative where any part is bad.
Tensor flattened(const Tensor& input, const Parts& parts, size_t first) {
  Tensor flat = parts[first];
  for (size_t dim = first + 1; dim < parts.size(); ++dim) {
    if (dim > 1) flat = flat.clamp_min(-1);  // or the product could overflow
    flat = extended(flat, input.sym_size(dim), parts[dim]);
  }
  return flat;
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

OneIndex as_one_index(const Tensor& input, const Indices& indices, const CheckConfig& check) {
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

  Parts parts;
  for (const Tensor& index : indices) {
    const int64_t dim = std::ssize(parts);
    if (!index.defined()) {
      parts.emplace_back();
    } else if (is_mask(index)) {
      for (Tensor& coordinates : index.nonzero().unbind(1)) parts.push_back(std::move(coordinates));
    } else {
      const Indexing indexing{.dim = dim, .skipped = dim == 0 ? -1 : kFarBelowZero, .wraps = true};
      parts.push_back(scan::sanitized(index, input.sym_size(dim), indexing, check.named(name_of_index(dim), {})));
    }
  }
  while (!parts.back().defined()) parts.pop_back();
  require_broadcastable(parts, check);
  if (!std::all_of(parts.begin() + first, parts.end(), is_given)) {
    fill_gaps(input, parts);
    first = 0;
  }
  return {flattened(input, parts, first),
          {.dim = first, .batch_dims = 0, .span = std::ssize(parts) - first},
          check.named({}, check.value_name)};
}

}  // namespace safeops::ops::subscripts
