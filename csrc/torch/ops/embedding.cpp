#include "torch/ops/embedding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/update.h"
#include "torch/registration.h"
#include "torch/spec.h"

namespace safeops::ops::embedding {
namespace {

// A gather of rows, whose gradient is summed in float32 and in a fixed order.
class Lookup final : public linear::Gather {
 public:
  using Gather::Gather;

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    Indexing indexing = saved.indexing;
    if (const int64_t padding = saved.extras[0].toInt(); padding >= 0) indexing.skipped = padding;
    const bool by_frequency = saved.extras[1].toBool(), sparse = saved.extras[2].toBool();
    return {table_gradient(grad, saved.tensors[0], saved.shape, by_frequency, sparse, indexing, saved.check), Tensor()};
  }
};

const Primitive& kLookup = *new Lookup("embedding", "SafeopsEmbeddingBackward",
                                       "Tensor weight, Tensor ids, int padding_row, bool by_frequency, bool sparse");

Tensor embedding(const CheckConfig& check, const Tensor& ids, const Tensor& weight, std::optional<int64_t> padding_idx,
                 std::optional<double> max_norm, double norm_type, bool by_frequency, bool sparse) {
  require_tensors(check, {{"weight", weight}, {"input", ids}});
  TORCH_CHECK(weight.dim() == 2, From{check}, "'weight' must be 2-D, but has shape ", weight.sym_sizes());
  require_index_dtype(check, {"input", ids});
  const IValue extras[] = {padding_row(padding_idx, weight, interpreter::throw_assertion_error), by_frequency, sparse};
  if (!max_norm) return kLookup({{weight, ids}, extras, kRows, check});
  // Shrinking turns an infinity into NaN, so if infinities are allowed the rows are checked afterwards.
  const bool is_late = check.finite_is(FiniteMode::kNan);
  renorm_(weight, ids, *max_norm, norm_type, is_late ? check.named("input", {}) : check);
  return kLookup({{weight, ids}, extras, kRows, is_late ? check.named({}, "weight") : check.silent()});
}

const bool kDefined = define_public({"embedding",
                                     "Tensor input, Tensor weight, int? padding_idx, float? max_norm, float norm_type, "
                                     "bool scale_grad_by_freq, bool sparse",
                                     {"embedding", "input", "weight"}},
                                    embedding);

}  // namespace

int64_t padding_row(std::optional<int64_t> padding_idx, const Tensor& weight, void (*refuse)(const std::string&)) {
  if (padding_idx.value_or(0) == 0) return padding_idx.value_or(-1);
  const SymInt rows = weight.sym_size(0);
  if (rows <= *padding_idx || -rows > *padding_idx) {
    refuse(c10::str("Padding_idx must be within num_embeddings, but is ", *padding_idx, " for ", rows, " rows"));
  }
  return *padding_idx > 0 ? *padding_idx : *padding_idx + rows.guard_int(__FILE__, __LINE__);
}

void renorm_(const Tensor& weight, const Tensor& ids, double max_norm, double norm_type, const CheckConfig& check) {
  const Tensor table = weight.detach();
  Tensor rows = linear::gather(table, ids, kRows, check);
  if (rows.is_floating_point()) rows = at_least_float32(rows);
  const Tensor norms = at::linalg_vector_norm(rows, norm_type, at::IntArrayRef{-1}, true);
  const Tensor shrunk = (rows * ((norms + 1e-7).reciprocal() * max_norm)).to(table.scalar_type());
  // A repeated id writes the same row again. The rest get an index that writes nothing.
  const Tensor targets = at::where(norms.squeeze(-1) > max_norm, ids, -1);
  apply_in_place(table, {targets, shrunk, ScatterAction::kAssign, kRows, check.silent(), 1, /*is_last=*/false});
}

Tensor table_gradient(const Tensor& grad, const Tensor& ids, ShapeRef shape, bool by_frequency, bool sparse,
                      const Indexing& indexing, const CheckConfig& check) {
  TORCH_CHECK(!(sparse && by_frequency), "embedding_backward: scale_grad_by_freq not supported with sparse gradients");
  if (sparse) return sparse_gradient(grad, ids, shape, indexing, check);
  if (!by_frequency) return linear::accumulate(grad, ids, shape, ScatterAction::kOrderedSum, indexing, check);
  const Tensor counts = means::term_counts(ids, shape, indexing, check);
  const Tensor frequencies = linear::gather(counts, ids, indexing, check.silent());
  // Divided in float16, the terms of a frequent row would underflow.
  const Tensor scaled = means::divided(at_least_float32(grad), frequencies, check);
  return linear::accumulate(scaled, ids, shape, ScatterAction::kOrderedSum, indexing, check).to(grad.scalar_type());
}

}  // namespace safeops::ops::embedding
