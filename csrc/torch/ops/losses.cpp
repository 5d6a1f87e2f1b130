// nll_loss and cross_entropy: stock's kernels, behind a scan of the labels, unless one kernel of ours saves launches.
#include "torch/ops/losses.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/nll_loss_nd.h>
#include <c10/util/ScopeExit.h>

#include "torch/allocation.h"
#include "torch/kernels.h"
#include "torch/ops/arguments.h"
#include "torch/ops/fused_loss.h"
#include "torch/ops/scan.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::losses {
namespace {

int64_t parse_reduction(std::string_view name) {
  if (name == "elementwise_mean")
    TORCH_WARN("reduction='elementwise_mean' is deprecated. Please use reduction='mean'.");
  if (name == "mean" || name == "elementwise_mean") return at::Reduction::Mean;
  TORCH_CHECK_VALUE(name == "sum" || name == "none", name, " is not a valid value for reduction");
  return name == "sum" ? at::Reduction::Sum : at::Reduction::None;
}

// The logits are not read again: -inf there is often a mask, and what matters shows in the loss.
void require_finite_loss(const Tensor& loss, const Tensor& labels, int64_t ignore_index, const CheckConfig& check) {
  if (!labels.defined() || loss.dim() > 0) return scan::require_finite(loss, check);
  scan::require_finite_if_used(loss, labels, ignore_index, check);  // the mean of no labels is NaN, and no fault
}

int64_t class_dim(const Tensor& input) { return input.dim() == 1 ? 0 : 1; }

// Backward always gets a copy, since the caller's labels may have changed by then.
bool need_no_copy(const Tensor& input, const Tensor& labels, int64_t ignore_index) {
  return are_untracked(input) && labels.scalar_type() == at::kLong &&
         kernels::is_known_to_be_valid(labels, {input.size(class_dim(input)), ignore_index, true});
}

// Stock's CPU kernel for a matrix throws at a bad label, so there the scan can wait until it has.
bool does_stock_check(const Tensor& input, const Tensor& labels) {
  return input.dim() == 2 && is_on_host(input) && is_on_host(labels) && are_untracked(input) && !is_empty(input) &&
         labels.scalar_type() == at::kLong;
}

// `is_cheap` says that little is lost if stock has to run twice.
template <class Stock>
Tensor checked_loss(const Tensor& input, const Tensor& target, int64_t ignore_index, const CheckConfig& check,
                    bool is_cheap, const Stock& stock) {
  require_tensors(check, {{"input", input}, {"target", target}});
  const auto unguarded = [&](const Tensor& labels) {
    bool& is_intercepted = runtime::interception().is_on;  // or a guard would check it all again
    const auto restore = c10::make_scope_exit([&, was = std::exchange(is_intercepted, true)] { is_intercepted = was; });
    return stock(labels);
  };
  Tensor labels = are_labels(input, target) ? target : Tensor(), loss;
  if (is_cheap && labels.defined() && does_stock_check(input, labels)) {
    try {
      loss = unguarded(labels);
    } catch (const c10::IndexError&) {
    }
  }
  if (!loss.defined()) {
    if (labels.defined() && !need_no_copy(input, target, ignore_index)) {
      labels = sanitized_labels(input, target, ignore_index, check);
    }
    loss = unguarded(labels.defined() ? labels : target);
  }
  if (!check.finite_is(FiniteMode::kOff) && !is_empty(target)) {
    require_finite_loss(loss, labels, ignore_index, check.named({}, "output"));
  }
  return scan::with_checked_gradient(loss, check);
}

Tensor nll_loss(const CheckConfig& check, const Tensor& input, const Tensor& target, std::optional<Tensor> weight,
                int64_t ignore_index, std::string_view reduction) {
  if (suits_fused_loss(input, target, weight.value_or(Tensor()))) {
    return fused_loss(input, target, weight.value_or(Tensor()), ignore_index, parse_reduction(reduction), check);
  }
  return checked_loss(input, target, ignore_index, check, /*is_cheap=*/true, [&](const Tensor& labels) {
    return at::nll_loss_nd(input, labels, weight, parse_reduction(reduction), ignore_index);
  });
}

Tensor cross_entropy(const CheckConfig& check, const Tensor& input, const Tensor& target, std::optional<Tensor> weight,
                     int64_t ignore_index, std::string_view reduction, double label_smoothing) {
  if (label_smoothing == 0 && suits_fused_loss(input, target, weight.value_or(Tensor()))) {
    const int64_t kind = parse_reduction(reduction);
    return fused_loss(input.log_softmax(1, input.scalar_type()), target, weight.value_or(Tensor()), ignore_index, kind,
                      check);
  }
  return checked_loss(input, target, ignore_index, check, /*is_cheap=*/false, [&](const Tensor& labels) {
    return at::cross_entropy_loss(input, labels, weight, parse_reduction(reduction), ignore_index, label_smoothing);
  });
}

const bool kDefined[] = {
    define_public({"nll_loss",
                   "Tensor input, Tensor target, Tensor? weight, int ignore_index, str reduction",
                   {"nll_loss", "target"}},
                  nll_loss),
    define_public(
        {"cross_entropy",
         "Tensor input, Tensor target, Tensor? weight, int ignore_index, str reduction, float label_smoothing",
         {"cross_entropy", "target"}},
        cross_entropy),
};

}  // namespace

bool are_labels(const Tensor& input, const Tensor& target) {
  if ((target.scalar_type() != at::kLong && target.scalar_type() != at::kByte) || input.dim() == 0) return false;
  if (input.dim() == 1) return target.dim() == 0 || (target.dim() == 1 && target.sym_size(0) == 1);
  Shape shape = shape_of(input);
  shape.erase(shape.begin() + 1);
  return target.sym_sizes() == ShapeRef(shape);
}

Tensor sanitized_labels(const Tensor& input, const Tensor& target, int64_t ignore_index, const CheckConfig& check) {
  const Indexing indexing{.dim = class_dim(input), .skipped = ignore_index};
  const Tensor wide = target.scalar_type() == at::kLong ? target : target.to(at::kLong);
  return scan::sanitized(wide, input.sym_size(indexing.dim), indexing, check, /*ignores=*/true);
}

}  // namespace safeops::ops::losses
