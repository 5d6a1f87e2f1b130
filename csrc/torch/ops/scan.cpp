#include "torch/ops/scan.h"

#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/kernels.h"
#include "torch/ops/arguments.h"
#include "torch/primitive.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::scan {
namespace {

const Indexing kWhole;

// The check is the point.
Tensor no_result(const Tensor& beside) { return beside.new_empty({0}, beside.options().dtype(at::kBool)); }

bool needs_no_result(const Tensor& tensor, const CheckConfig& check) {
  return are_plain(tensor) && check.options.on_fault && check.options.finite;
}

void scan_range(const Tensor& index, int64_t low, int64_t size, const CheckConfig& check) {
  kernels::scan_indices(index, {}, {.size = size, .low = low}, std::nullopt, check);
}

class ScanFinite final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    kernels::scan_values(arguments.tensors[0], arguments.check);
    return no_result(arguments.tensors[0]);
  }
};

class ScanRange final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto bound = [&](int at) { return arguments.extras[at].toSymInt().expect_int(); };
    scan_range(arguments.tensors[0], bound(0), bound(1), arguments.check);
    return no_result(arguments.tensors[0]);
  }
};

class Sanitize final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    const int64_t size = extras[0].toInt();
    Tensor copy = empty(tensors[0], tensors[0].sizes(), at::kLong);
    const IndexRule rule{size, indexing.skipped, extras[1].toBool(), indexing.wraps ? size : 0};
    kernels::scan_indices(tensors[0], copy, rule, indexing.dim, check);
    return copy;
  }
};

class CheckGradient final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override { return arguments.tensors[0].clone(); }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    require_finite(grad, saved.check);
    return {grad};
  }

  Tensor tangent(at::TensorList tangents, const Saved&) const override { return tangents[0].clone(); }
};

const Primitive& kScanFinite = *new ScanFinite("scan_finite", nullptr, "Tensor values");
const Primitive& kScanRange = *new ScanRange("scan_range", nullptr, "Tensor index, SymInt low, SymInt size");
const Primitive& kSanitize = *new Sanitize("sanitize", nullptr, "Tensor index, SymInt size, bool ignores");
const Primitive& kCheckGradient = *new CheckGradient("check_gradient", "SafeopsCheckGradientBackward", "Tensor result");

Text name_or_input(std::string_view name) {
  return name.empty() || name == "input" ? "input" : Text(std::string(name));
}

void check_finite(const CheckConfig& check, const Tensor& tensor, std::string_view given_name) {
  const Text name = name_or_input(given_name);
  if (tensor.layout() == at::kStrided) return require_finite(tensor, check.named({}, name));
  const Text expression(c10::str(name.view(), tensor.is_sparse() ? ".coalesce()" : "", ".values()"));
  require_finite((tensor.is_sparse() ? tensor.coalesce() : tensor).values(), check.named({}, expression));
}

void check_range(const CheckConfig& unnamed, const Tensor& tensor, SymInt low, SymInt high, std::string_view name) {
  const CheckConfig check = unnamed.named(name_or_input(name), {});
  require_tensors(check, {{"t", tensor}});
  TORCH_CHECK_TYPE(c10::isIntegralType(tensor.scalar_type(), true) && tensor.scalar_type() != at::kUInt64, From{check},
                   "expected integers that fit int64, but got ", dtype_name(tensor));
  int64_t size = 0;
  const auto known_low = low.maybe_as_int(), known_high = high.maybe_as_int();
  const bool is_known = known_low && known_high;
  TORCH_CHECK_VALUE(low <= high && !(is_known && __builtin_sub_overflow(*known_high, *known_low, &size)), From{check},
                    "expected low <= high, less than 2**63 apart, but got ", low, " and ", high);
  const Tensor index = has_index_dtype(tensor) ? tensor : tensor.to(tensor.element_size() < 4 ? at::kInt : at::kLong);
  if (is_known && needs_no_result(index, check)) return scan_range(index, *known_low, size, check);
  kScanRange({index, {low, is_known ? size : high - low}, kWhole, check});
}

const bool kDefined[] = {
    define_public({"check_finite", "Tensor t, str name", {"check_finite"}, "()"}, check_finite),
    define_public({"check_range", "Tensor t, SymInt low, SymInt high, str name", {"check_range"}, "()"}, check_range),
};

}  // namespace

void require_finite(const Tensor& values, const CheckConfig& check) {
  if (!check.checks_values()) return;
  if (needs_no_result(values, check)) return kernels::scan_values(values, check);
  kScanFinite({values.detach(), {}, kWhole, check});
}

void require_finite_if_used(const Tensor& value, const Tensor& users, int64_t unused, const CheckConfig& check) {
  if (!check.checks_values()) return;
  if (needs_no_result(value, check) && are_plain(users)) return kernels::scan_if_used(value, users, unused, check);
  require_finite(at::where(users.ne(unused).any(), value.detach(), 0), check);
}

void require_finite_results(const Tensor& results, const Tensor& given, const CheckConfig& check) {
  if (!check.checks_values()) return;
  if (needs_no_result(results, check) && are_plain(given)) return kernels::scan_fresh_faults(results, given, check);
  require_finite(results.detach().masked_fill(given.isfinite().logical_not(), 0), check);
}

Tensor sanitized(const Tensor& index, const SymInt& size, const Indexing& indexing, const CheckConfig& check,
                 bool ignores) {
  return kSanitize({index, {size, ignores}, indexing, check});
}

Tensor with_checked_gradient(const Tensor& result, const CheckConfig& check) {
  const bool is_checked = check.finite_is(FiniteMode::kAll) && result.requires_grad();
  if (!is_checked) return result;
  if (!can_be_fused(result)) return kCheckGradient({result, {}, kWhole, check});
  return kCheckGradient.differentiate({result, {}, kWhole, check}, [&] { return result.tensor_data(); });
}

}  // namespace safeops::ops::scan
