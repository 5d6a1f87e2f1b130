// The losses, and one_hot: ops that take labels or probabilities.
#include "torch/ops/losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "torch/guard/checks.h"
#include "torch/guard/moves.h"
#include "torch/ops/arguments.h"

namespace safeops::guard::labels {

// Beside a byte, a bound or an ignored label would wrap.
Tensor widened(const Tensor& labels) { return labels.scalar_type() == at::kByte ? labels.to(at::kLong) : labels; }

int64_t ignore_index(GuardedCall& call) { return call["ignore_index"].toSymInt().guard_int(__FILE__, __LINE__); }

void scan_labels(GuardedCall& call) {
  const Tensor &input = call.tensor("self"), &target = call.tensor("target");
  if (!losses::are_labels(input, target)) return;
  const int64_t dim = input.dim() == 1 ? 0 : 1;
  check_range(call, {"target", widened(target), input.size(dim), dim, false, ignore_index(call)});
}

void ignore_bad_labels(GuardedCall& call) {
  const Tensor &input = call.tensor("self"), target = widened(call.tensor("target"));
  if (!losses::are_labels(input, target)) return;
  call["target"] = target.masked_fill(is_outside(target, input.sym_size(input.dim() > 1)), ignore_index(call));
}

// The same in one launch.
void compute_with_labels(GuardedCall& call) {
  const Tensor &input = call.tensor("self"), &target = call.tensor("target");
  if (!losses::are_labels(input, target)) return;
  call["target"] = losses::sanitized_labels(input, target, ignore_index(call), call.check.named("target", {}));
}

void compute_loss(GuardedCall& call) {
  const std::string_view reductions[] = {"none", "mean", "sum"};
  torch::jit::Stack arguments{call[0], call[1], call[2], ignore_index(call),
                              c10::ArrayRef(reductions).at(call[3].toInt())};
  if (call.arguments().size() > 5) arguments.push_back(call[5]);
  call.run_own(std::move(arguments));
}

void scan_classes(GuardedCall& call) {
  if (call[1].toInt() > 0) check_range(call, {"input", call.tensor(0), call[1].toInt(), call.tensor(0).dim()});
}

void scan_probability_pairs(GuardedCall& call) {
  if (call.tensor("self").sizes() != call.tensor("target").sizes()) return;
  check_interval(call, "input", call.tensor("self"), 1, "outside [0, 1]");
  check_interval(call, "target", call.tensor("target"), 1, "outside [0, 1]");
}

Tensor is_bad_pair(const Tensor& input, const Tensor& target) {
  return is_outside_interval(input, 1) | is_outside_interval(target, 1);
}

// The target's gradient is the logit of the input that was saved. In the backward op, the second input is no target.
Tensor bad_pairs_for_target(GuardedCall& call) {
  const Tensor &input = call.tensor("self"), &target = call.tensor("target");
  if (call.tensor("grad_output").defined() || !target.requires_grad()) return {};
  return input.sizes() == target.sizes() && input.device() == target.device() ? is_bad_pair(input, target) : Tensor();
}

// An invalid pair adds no loss and gets no gradient.
void zero_bad_pairs(GuardedCall& call) {
  const Tensor input = call.tensor("self"), target = call.tensor("target");
  const Tensor is_bad = is_bad_pair(input, target);
  const double both = call["grad_output"].isTensor() ? 0.5 : 0;  // at 0, the gradient is 0 / 0 in float16
  call["self"] = input.masked_fill(is_bad, both);
  call["target"] = target.masked_fill(is_bad, both);
}

SymInt class_count(GuardedCall& call) { return size_of(call.tensor("self"), -1); }

void scan_margin_labels(GuardedCall& call) {
  check_range(call,
              {"target", call.tensor("target"), class_count(call).expect_int(), rank_of(call.tensor("self")) - 1});
}

// A sample with a bad label gets class 0, and scores by which that wins with room to spare: no loss, and no gradient.
void satisfy_bad_samples(GuardedCall& call) {
  const Tensor input = call.tensor("self"), target = call.tensor("target");
  const Tensor is_bad = is_outside(target, class_count(call));
  const Tensor is_first = at::arange(class_count(call), target.options()) == 0;
  const Tensor scores = is_first.to(input.scalar_type()) * (2 * std::abs(call["margin"].toScalar().toDouble()) + 1);
  call["self"] = at::where(is_bad.reshape({-1, 1}), scores, input).reshape_symint(input.sym_sizes());
  call["target"] = target.masked_fill(is_bad, 0);
}

// A row of labels ends at its first negative one. The CPU's kernel refuses even what follows, and CUDA's does not.
void scan_label_lists(GuardedCall& call) {
  Tensor target = call.tensor("target");
  if (!target.is_cpu() && target.dim() > 0) target = target.masked_fill((target < 0).cumsum(-1) > 0, -1);
  check_range(call, {.name = "target", .index = target, .size = class_count(call).expect_int() + 1, .low = -1});
}

void end_lists_at_bad_labels(GuardedCall& call) {
  const Tensor target = call.tensor("target");
  call["target"] = target.masked_fill(is_outside(target, class_count(call)), -1);
}

// What lies past the lengths is padding, and may be anything.
void scan_transcripts(GuardedCall& call) {
  const Tensor& targets = call.tensor("targets");
  const IValue& given = call["target_lengths"];
  const Tensor lengths = (given.isTensor() ? given.toTensor() : at::tensor(given.toIntVector())).reshape({-1, 1});
  if (targets.dim() == 0) return;
  const Tensor ends = (targets.dim() == 1 ? lengths.sum() : lengths).to(targets.device(), lengths.scalar_type(), true);
  const Tensor is_padding = at::arange(targets.size(-1), targets.options()) >= ends;
  const Tensor& log_probs = call.tensor("log_probs");
  check_range(call, {"targets", targets.masked_fill(is_padding, 0), log_probs.size(-1), log_probs.dim() - 1});
}

void blank_bad_labels(GuardedCall& call) {
  const Tensor targets = call.tensor("targets");
  call["targets"] =
      targets.masked_fill(is_outside(targets, call.tensor("log_probs").sym_size(-1)), call["blank"].toInt());
}

Rule loss_rule(Text op, const char* aten_op) {
  return {.op = std::move(op),
          .aten_ops = {aten_op},
          .scan = scan_labels,
          .sanitize = ignore_bad_labels,
          .compute = compute_loss,
          .is_transparent = true,
          .is_checked_by_stock = true};
}

const bool kAdded = add_rules({
    loss_rule("cross_entropy", "cross_entropy_loss"),
    loss_rule("nll_loss", "nll_loss_nd"),
    {.op = "nll_loss",
     .aten_ops = {"nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward"},
     .scan = scan_labels,
     .sanitize = ignore_bad_labels,
     .compute = compute_with_labels,
     .is_checked_by_stock = true},
    {.op = "one_hot",
     .aten_ops = {"one_hot"},
     .scan = scan_classes,
     .compute = [](GuardedCall& call) { call.run_own({call[0], call[1]}); },
     .is_exact = always,
     .is_transparent = true,
     .reads = {"self"},
     .is_checked_by_stock = true},
    {.op = "binary_cross_entropy",
     .aten_ops = {"binary_cross_entropy", "binary_cross_entropy_backward"},
     .scan = scan_probability_pairs,
     .sanitize = zero_bad_pairs,
     .bad_terms = bad_pairs_for_target,
     .reads = {"self", "target"},
     .is_checked_by_stock = true},
    {.op = "multi_margin_loss",
     .aten_ops = {"multi_margin_loss", "multi_margin_loss_backward"},
     .scan = scan_margin_labels,
     .sanitize = satisfy_bad_samples,
     .is_checked_by_stock = true},
    {.op = "multilabel_margin_loss",
     .aten_ops = {"multilabel_margin_loss_forward", "multilabel_margin_loss_backward"},
     .scan = scan_label_lists,
     .sanitize = end_lists_at_bad_labels,
     .is_checked_by_stock = true},
    {"ctc_loss", {"_ctc_loss", "_ctc_loss_backward", "_cudnn_ctc_loss"}, scan_transcripts, blank_bad_labels},
});

}  // namespace safeops::guard::labels
