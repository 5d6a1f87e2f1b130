// Sparse tensors, whose indices torch does not check unless it is asked to, and then by assertions.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "torch/guard/checks.h"

namespace safeops::guard::sparse_tensors {

struct Compressed {
  explicit Compressed(const Tensor& tensor)
      : by_rows(tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseBsr),
        offsets(by_rows ? tensor.crow_indices() : tensor.ccol_indices()),
        indices(by_rows ? tensor.col_indices() : tensor.row_indices()),
        dim(offsets.dim() - 1 + by_rows),
        size(tensor.size(dim)) {
    if (tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc) size /= tensor.values().size(dim + 1);
  }

  bool by_rows;
  Tensor offsets, indices;
  int64_t dim, size;  // of what `indices` selects in
};

Tensor is_step(const Tensor& offsets, int64_t step) { return at::arange(offsets.size(-1), offsets.options()) == step; }

void check_compressed(GuardedCall& call, const Text& offsets_name, const Tensor& offsets, const Text& indices_name,
                      const Tensor& indices, int64_t size, std::optional<int64_t> dim) {
  check_offsets(call, offsets_name, offsets, indices.size(-1));
  check_range(call, {indices_name, indices, size, dim});
}

template <class Visit>
void for_each_sparse(GuardedCall& call, const Visit& visit) {
  const auto& declared = call.overload.op.schema().arguments();
  for (int at = 0; at < std::ssize(declared); ++at) {
    const Tensor tensor = call.tensor(at);
    if (!tensor.defined() || tensor.layout() == at::kStrided || declared[at].is_out()) continue;
    visit(at, tensor, declared[at].name() == "self" ? "input" : declared[at].name());
  }
}

void scan_operands(GuardedCall& call) {
  for_each_sparse(call, [&](int, const Tensor& tensor, const std::string& name) {
    for (int64_t dim = 0; tensor.is_sparse() && dim < tensor.sparse_dim(); ++dim) {
      check_range(call,
                  {Text(c10::str(name, "._indices()[", dim, "]")), tensor._indices()[dim], tensor.size(dim), dim});
    }
    if (tensor.is_sparse()) return;
    const Compressed parts(tensor);
    check_compressed(call, Text(name + (parts.by_rows ? ".crow_indices()" : ".ccol_indices()")), parts.offsets,
                     Text(name + (parts.by_rows ? ".col_indices()" : ".row_indices()")), parts.indices, parts.size,
                     parts.dim);
  });
}

Tensor zeroed(const Tensor& values, Tensor is_bad) {
  while (is_bad.dim() < values.dim()) is_bad = is_bad.unsqueeze(-1);
  return values.masked_fill(is_bad, 0);
}

Tensor sanitized_coordinates(const Tensor& tensor) {
  if (tensor.sparse_dim() == 0) return tensor;
  std::vector<Tensor> bad, clamped;
  for (int64_t dim = 0; dim < tensor.sparse_dim(); ++dim) {
    bad.push_back(is_outside(tensor._indices()[dim], tensor.size(dim)));
    clamped.push_back(tensor._indices()[dim].masked_fill(bad.back(), 0));
  }
  const int64_t kept = tensor.numel() > 0 ? tensor._nnz() : 0;  // or there is no index 0 either
  return at::_sparse_coo_tensor_unsafe(at::stack(clamped).narrow(1, 0, kept),
                                       zeroed(tensor._values(), at::stack(bad).any(0)).narrow(0, 0, kept),
                                       tensor.sizes(), tensor.options());
}

Tensor sanitized_compressed(const Tensor& tensor) {
  const Compressed parts(tensor);
  const Tensor is_bad = is_outside(parts.indices, parts.size);
  const Tensor offsets = parts.offsets.masked_fill(is_step(parts.offsets, 0), 0)
                             .masked_fill_(is_step(parts.offsets, parts.offsets.size(-1) - 1), parts.indices.size(-1));
  return at::_sparse_compressed_tensor_unsafe(sanitized_offsets(offsets, parts.indices.size(-1)),
                                              parts.indices.masked_fill(is_bad, 0), zeroed(tensor.values(), is_bad),
                                              tensor.sizes(), tensor.options());
}

// Sanitizing can put several elements in one place. Other ops add those up, but a conversion to blocks keeps only
// one, so each gets their sum.
Tensor with_sums_at_shared_places(const Tensor& tensor) {
  const Compressed parts(tensor);
  if (parts.offsets.dim() != 1 || tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc) return tensor;
  const Tensor elements = at::arange(parts.indices.size(0), parts.offsets.options());
  const Tensor lines = at::searchsorted(parts.offsets.contiguous(), elements, false, /*right=*/true);
  const Tensor places = lines * parts.size + parts.indices;
  const Tensor groups = at::searchsorted(std::get<0>(places.sort()), places);
  const Tensor sums = at::zeros_like(tensor.values()).index_add_(0, groups, tensor.values());
  return at::_sparse_compressed_tensor_unsafe(parts.offsets, parts.indices, sums.index_select(0, groups),
                                              tensor.sizes(), tensor.options());
}

// An element with a bad index counts as 0.
void drop_bad_elements(GuardedCall& call) {
  for_each_sparse(call, [&](int at, const Tensor& tensor, const std::string&) {
    call[at] = tensor.is_sparse() ? sanitized_coordinates(tensor) : sanitized_compressed(tensor);
    if (!tensor.is_sparse() && !call["blocksize"].isNone()) call[at] = with_sums_at_shared_places(call.tensor(at));
  });
}

void scan_invariants(GuardedCall& call) {
  const bool by_rows = call[0].toBool();
  const Tensor &offsets = call.tensor(1), &indices = call.tensor(2);
  const Text offsets_name = by_rows ? Text("crow_indices") : Text("ccol_indices");
  const Text indices_name = by_rows ? Text("col_indices") : Text("row_indices");
  const int64_t count = indices.size(-1);
  check_compressed(call, offsets_name, offsets, indices_name, indices, call["dim"].toInt(), std::nullopt);
  const Tensor is_loose =
      (is_step(offsets, 0) & (offsets != 0)) | (is_step(offsets, offsets.size(-1) - 1) & (offsets != count));
  check_where(call, offsets_name, is_loose & ~is_outside(offsets, count + 1), offsets,
              c10::str("but they must run from 0 to the ", count, " specified elements"));
  at::DimVector shape(indices.sizes());
  ++shape.back();
  const Tensor starts = offsets.new_zeros(shape, at::kBool).scatter_(-1, offsets.clamp(0, count).to(at::kLong), 1);
  const Tensor follows = ~starts.narrow(-1, 0, count) & ~is_step(indices, 0);
  const Tensor before = indices.roll(1, -1), is_known = ~is_outside(indices, call["dim"].toInt());
  check_where(call, indices_name, follows & is_known & is_known.roll(1, -1) & (indices <= before), indices,
              by_rows ? "but they must rise within a row" : "but they must rise within a column");
}

Rule operand_rule(Text op, std::vector<std::string> aten_ops) {
  return {.op = std::move(op),
          .aten_ops = std::move(aten_ops),
          .scan = scan_operands,
          .sanitize = drop_bad_elements,
          .is_for_sparse = true};
}

const bool kAdded = add_rules({
    operand_rule("to_dense", {"_to_dense"}),
    operand_rule("to_sparse", {"_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr", "_to_sparse_bsc"}),
    operand_rule("softmax", {"_sparse_softmax"}),
    operand_rule("log_softmax", {"_sparse_log_softmax"}),
    operand_rule("sparse_mask", {"sparse_mask"}),
    operand_rule("mm", {"mm", "_sparse_sparse_matmul", "_sparse_mm_reduce_impl"}),
    operand_rule("addmm", {"addmm", "_sparse_addmm"}),
    operand_rule("mv", {"mv"}),
    operand_rule("addmv", {"addmv"}),
    operand_rule("bmm", {"bmm"}),
    operand_rule("sampled_addmm", {"sparse_sampled_addmm"}),
    // Past a fault the tensor is built all the same, and the ops above check it again.
    {.op = "sparse_compressed_tensor",
     .aten_ops = {"_validate_compressed_sparse_indices"},
     .scan = scan_invariants,
     .sanitize = [](GuardedCall& call) { call.finish({}); },
     .is_checked_by_stock = true},
});

}  // namespace safeops::guard::sparse_tensors
