// The random ops whose parameters are tensors, and the assertion that programs make for themselves.
#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "torch/guard/checks.h"

namespace safeops::guard::samplers {

// It keeps the strides, since a seed gives its numbers in the order of memory.
Tensor replaced(const Tensor& values, const Tensor& is_bad, int by) { return values.clone().masked_fill_(is_bad, by); }

Tensor valid_weights(GuardedCall& call) {
  return replaced(call.tensor(0).detach(), is_outside_interval(call.tensor(0), std::nullopt), 0);
}

// For several draws with replacement, stock's CUDA kernel divides each row by its sum, in the weights' own dtype.
bool divides_by_sums(GuardedCall& call) {
  const bool is_on_gpu = call.tensor(0).is_cuda() || runtime::is_simulating();
  return is_on_gpu && call["replacement"].toBool() && call["num_samples"].toSymInt() > 1;
}

void scan_weights(GuardedCall& call) {
  const Tensor& input = call.tensor(0);
  if (input.dim() < 1 || input.dim() > 2 || input.numel() == 0 || !input.is_floating_point()) return;
  check_interval(call, "input", input, std::nullopt, "but a probability must be finite and not negative");
  check_mask(call, "input rows", input.any(-1).logical_not_(), json::array("EmptyRows", input.sizes()));
  if (!divides_by_sums(call)) return;
  const Tensor sums = valid_weights(call).sum(-1);
  check_where(call, "input.sum(-1)", sums.isinf(), sums, "so no weight can be divided by it. Scale them down");
}

// An invalid entry is never drawn, a row with nothing left is uniform, and one whose sum overflows is scaled down.
void drop_bad_weights(GuardedCall& call) {
  const Tensor weights = valid_weights(call);
  if (divides_by_sums(call)) {
    weights.copy_(at::where(weights.sum(-1, true).isinf(), weights / (2 * weights.sym_size(-1)), weights));
  }
  call[0] = weights.masked_fill_((weights == 0).all(-1, true), 1);
}

// An invalid parameter counts as 0.
struct Parameter {
  const char* aten_name;
  Text name;
  double highest;
  const char* complaint;
};

template <Parameter (*kOf)(GuardedCall&)>
Rule sampler_rule(Text op, std::vector<std::string> aten_ops, std::vector<std::string> reads) {
  const Step scan = [](GuardedCall& call) {
    const Parameter parameter = kOf(call);
    check_interval(call, parameter.name, call.tensor(parameter.aten_name), parameter.highest, parameter.complaint);
  };
  const Step sanitize = [](GuardedCall& call) {
    const Parameter parameter = kOf(call);
    const Tensor values = call.tensor(parameter.aten_name);
    call[parameter.aten_name] = replaced(values, is_outside_interval(values, parameter.highest), 0);
  };
  return {.op = std::move(op),
          .aten_ops = std::move(aten_ops),
          .scan = scan,
          .sanitize = sanitize,
          .reads = std::move(reads),
          .is_checked_by_stock = true};
}

Parameter probability(GuardedCall& call) {
  return call["p"].isTensor() ? Parameter{"p", "p", 1, "outside [0, 1]"}
                              : Parameter{"self", "input", 1, "outside [0, 1]"};
}
Parameter rate(GuardedCall&) { return {"self", "input", INFINITY, "but a rate must be 0 or more"}; }
Parameter deviation(GuardedCall&) { return {"std", "std", INFINITY, "but a standard deviation must be 0 or more"}; }

void scan_condition(GuardedCall& call) {
  const Tensor& condition = call.tensor(0);
  if (condition.numel() != 1) return;
  const IValue& message = call["assert_msg"];
  check_where(call, "input", condition.logical_not(), condition.to(at::kBool),
              message.isString() ? "so this assertion failed: " + message.toStringRef() : "so the assertion failed");
}

const bool kAdded = add_rules({
    {.op = "multinomial",
     .aten_ops = {"multinomial"},
     .scan = scan_weights,
     .sanitize = drop_bad_weights,
     .reads = {"self"},
     .is_checked_by_stock = true},
    sampler_rule<probability>("bernoulli", {"bernoulli.", "bernoulli.out", "bernoulli.Tensor", "bernoulli_.Tensor"},
                              {"self", "p"}),
    sampler_rule<rate>("poisson", {"poisson"}, {"self"}),
    sampler_rule<deviation>(
        "normal",
        {"normal.float_Tensor", "normal.float_Tensor_out", "normal.Tensor_Tensor", "normal.Tensor_Tensor_out"},
        {"std"}),
    {.op = "_assert_async",
     .aten_ops = {"_assert_async"},
     .scan = scan_condition,
     .sanitize = [](GuardedCall& call) { call.finish({}); },
     .reads = {"self"},
     .is_checked_by_stock = true},
});

}  // namespace safeops::guard::samplers
