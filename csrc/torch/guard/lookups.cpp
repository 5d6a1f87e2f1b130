// embedding and embedding_bag, and the ops that their options and their gradients call.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "torch/allocation.h"
#include "torch/bag_kernels.h"
#include "torch/guard/checks.h"
#include "torch/guard/moves.h"
#include "torch/kernels.h"
#include "torch/ops/embedding.h"
#include "torch/ops/embedding_bag.h"
#include "torch/ops/scan.h"
#include "torch/spec.h"
#include "torch/tracking.h"

namespace safeops::guard::lookups {

void scan_rows(GuardedCall& call) {
  if (call.tensor(0).dim() == 2) scan_along(call, "input", call.tensor(1), call.tensor(0), 0);
}

void compute_embedding(GuardedCall& call) {
  const int64_t padding = call[2].toSymInt().guard_int(__FILE__, __LINE__);
  const bool is_padded = padding >= 0 && size_of(call.tensor(0), 0) > padding;
  call.run_own({call[1], call[0], is_padded ? padding : IValue(), IValue(), 2.0, call[3], call[4]});
}

// Stock joins a batch of tables into one, where an id past the end is a row of the next.
void look_up_in_stacked_tables(GuardedCall& call) {
  const Tensor& weight = call.tensor(0);
  if (!weight.key_set().has(c10::DispatchKey::FuncTorchBatched) || weight.dim() != 2 || weight.size(0) == 0) return;
  const Tensor ids = scan::sanitized(call.tensor(1), weight.size(0), {}, call.check.named("input", {}));
  runtime::raise_if_faulted();
  call[1] = ids.clamp_min(0);
  call.run_stock();
  call.finish({call.result().masked_fill((ids < 0).unsqueeze(-1), 0)});
}

void scan_renormed(GuardedCall& call) {
  const auto [lookup, ids] = interpreter::running_lookup(call.tensor(1));
  if (lookup) call.check.op = lookup;
  scan_along(call, "input", ids, call.tensor(0), 0, /*wraps=*/!lookup);
}

void compute_renorm(GuardedCall& call) {
  const Tensor &weight = call.tensor(0), &ids = call.tensor(1);
  const bool is_reported_later = static_cast<bool>(interpreter::running_lookup(ids).first);  // by the lookup itself
  const Tensor rows = is_reported_later
                          ? ids
                          : scan::sanitized(ids, weight.sym_size(0), {.wraps = true}, call.check.named("input", {}));
  embedding::renorm_(weight, rows, call[2].toDouble(), call[3].toDouble(), call.check.silent());
  call.finish({weight});
}

void scan_gradient_rows(GuardedCall& call) {
  check_range(call, {"input", call.tensor(1), call["num_weights"].toInt(), 0});
}

void compute_gradient(GuardedCall& call) {
  scan_gradient_rows(call);
  const Tensor &grad = call.tensor(0), &ids = call.tensor(1);
  Shape dense = shape_of(ids);
  dense.push_back(grad.sym_size(-1));
  const bool sparse = call.overload.is_composite;
  call.finish({embedding::table_gradient(grad.reshape_symint(dense), ids, {call[2].toSymInt(), dense.back()},
                                         call[4].toBool(), sparse, {0, 0, std::max<int64_t>(call[3].toInt(), -1)},
                                         call.check.named({}, "grad"))});
}

// The arguments that embedding_bag and the two ops inside it have in common.
struct Bags {
  explicit Bags(GuardedCall& call)
      : weight(call.tensor(0)),
        ids(call.tensor(1)),
        offsets(call.tensor(2)),
        scales(call.tensor(6)),
        options{std::nullopt,
                2,
                call[3].toBool(),
                c10::ArrayRef(kBagModeNames).at(call[4].toInt()),
                call[5].toBool(),
                call[7].toBool(),
                call["padding_idx"].toOptional<int64_t>()},
        check(call.check) {
    if (!call.overload.is_composite && options.padding_idx < 0) options.padding_idx.reset();
  }

  Tensor reduce(const Tensor& table, const Tensor& its_scales) const {
    bags::Options chosen = options;
    const Shape shape = shape_of(may_be_flattened() ? interpreter::running_lookup(ids).second : ids);
    chosen.reported_shape = shape;
    return bags::reduce(ids, table, offsets, its_scales, chosen, check);
  }

  // Only a report needs to know, and only Python's frames can tell.
  bool may_be_flattened() const {
    if (options.include_last_offset || is_empty(offsets) || weight.dim() != 2) return false;
    return !has_index_dtype(ids) || !are_plain(ids) || !kernels::is_known_to_be_valid(ids, {weight.size(0)});
  }

  void check_values() const {
    reduce(without_derivative(weight), scales.defined() ? without_derivative(scales) : scales);
  }

  Tensor weight, ids, offsets, scales;
  bags::Options options;
  CheckConfig check;
};

void scan_bags(GuardedCall& call) {
  const Bags bags(call);
  // A sum shows any value that is not finite, and the host can look at it with no wait. A maximum may hide one.
  const bool reads_rows = bags.check.checks_values() && (bags.options.mode == "max" || !is_on_host(bags.weight));
  if (reads_rows || bags.weight.dim() != 2) return bags.check_values();
  bags.reduce(constant(0, {bags.weight.size(0), 1}, bags.weight), {});
  if (!bags.check.checks_values()) return;
  call.scan_result = [bags](const Tensor& sums) {
    if (!kernels::is_known_to_be_finite(sums)) bags.check_values();
  };
}

// The three results after the first serve only stock's backward, which will not run.
void compute_bags(GuardedCall& call) {
  const Bags bags(call);
  const Tensor nothing = bags.ids.new_empty({0});
  call.finish({bags.reduce(bags.weight, bags.scales), nothing, nothing, nothing});
}

// Bad ids become the padding row, which stock leaves out. If there is none, it is one past the table.
int64_t sanitize_bags(GuardedCall& call, int64_t rows) {
  const Tensor ids = call.tensor("indices"), offsets = call.tensor("offsets").clone();
  const int64_t given = call["padding_idx"].toInt(), padding_row = given < 0 ? rows : given;
  offsets.slice(0, 0, 1).zero_();
  call["indices"] = ids.masked_fill(is_outside(ids, rows), padding_row);
  call["offsets"] = sanitized_offsets(offsets, ids.sym_numel());
  call["padding_idx"] = padding_row;
  return padding_row;
}

// The padding row's number is a constant, so a compiled graph is tied to this size.
int64_t rows_of_table(GuardedCall& call) { return call.tensor("weight").sym_size(0).guard_int(__FILE__, __LINE__); }

void sanitize_bags_of_table(GuardedCall& call) {
  const int64_t rows = rows_of_table(call);
  if (sanitize_bags(call, rows) == rows) call["weight"] = at::constant_pad_nd(call.tensor("weight"), {0, 0, 0, 1});
}

// Stock's autograd may be above this call, and then needs all four results from stock's own kernel.
void compute_inner_bags(GuardedCall& call) {
  Bags(call).check_values();
  runtime::raise_if_faulted();
  sanitize_bags_of_table(call);
}

// The offsets may be bad where the ids are not.
void compute_bag_gradient(GuardedCall& call) {
  scan_gradient_rows(call);
  const int64_t rows = call["num_weights"].toInt();
  call["num_weights"] = std::max(rows, sanitize_bags(call, rows) + 1);
  call.run_stock();
  const Tensor& gradient = call.result();
  call.finish({gradient.is_sparse() ? gradient.narrow_copy(0, 0, rows) : gradient.narrow(0, 0, rows)});
}

void scan_scaled_rows(GuardedCall& call) {
  const Tensor& ids = call.tensor("indices");
  if (is_read(ids, call.tensor("weight"), 0)) check_range(call, {"input", ids, rows_of_table(call), 0});
}

void compute_gradient_of_scales(GuardedCall& call) {
  scan_scaled_rows(call);
  sanitize_bags_of_table(call);
}

const bool kAdded = add_rules({
    {.op = "embedding",
     .aten_ops = {"embedding"},
     .scan = scan_rows,
     .compute = compute_embedding,
     .is_exact = always,
     .scan_hidden = [](GuardedCall& call) { scan_sharded(call, "input", call.tensor(1), call.tensor(0), 0); },
     .before_vmap = look_up_in_stacked_tables,
     .is_lookup = true,
     .is_checked_by_stock = true},
    {.op = "embedding_renorm",
     .aten_ops = {"embedding_renorm_"},
     .scan = scan_renormed,
     .compute = compute_renorm,
     .is_checked_by_stock = true},
    {"embedding",
     {"embedding_dense_backward", "embedding_sparse_backward"},
     scan_gradient_rows,
     nullptr,
     compute_gradient},
    {.op = "embedding_bag",
     .aten_ops = {"embedding_bag"},
     .scan = scan_bags,
     .compute = compute_bags,
     .is_lookup = true,
     .is_checked_by_stock = true},
    {.op = "embedding_bag",
     .aten_ops = {"_embedding_bag", "_embedding_bag_forward_only"},
     .scan = scan_bags,
     .compute = compute_inner_bags,
     .is_lookup = true,
     .is_checked_by_stock = true},
    {"embedding_bag", {"_embedding_bag_backward"}, scan_gradient_rows, nullptr, compute_bag_gradient},
    {.op = "embedding_bag",
     .aten_ops = {"_embedding_bag_per_sample_weights_backward"},
     .scan = scan_scaled_rows,
     .compute = compute_gradient_of_scales},
});

}  // namespace safeops::guard::lookups
