// All of these are the index scan, whose record holds the offender as a 64-bit integer.
#include "torch/guard/checks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include <bit>

#include "torch/kernels.h"
#include "torch/ops/arguments.h"
#include "torch/ops/scan.h"
#include "torch/tracking.h"

namespace safeops::guard {
namespace {

// Stands for a value that is in order. As a double it is a NaN that no arithmetic makes.
constexpr int64_t kNoFault = 0x7FF5'AFE0'95AF'E095;

// Whether there is anything to launch: a rerun only needs to know that it must sanitize.
bool must_report(GuardedCall& call, const Tensor& codes, const IndexRule& rule) {
  if (kernels::is_known_to_be_valid(codes, rule)) return false;
  call.may_be_bad = true;
  return !call.check.is_rerun;
}

template <class Operands>
void scan_codes(GuardedCall& call, const Text& name, const Tensor& codes, const IndexRule& rule,
                const Operands& operands) {
  if (must_report(call, codes, rule)) {
    kernels::scan_indices(codes, {}, rule, std::nullopt, call.check.named(name, {}), operands());
  }
}

void scan_offenders(GuardedCall& call, const Text& name, const Tensor& is_bad, const Tensor& values,
                    const std::string& operands) {
  const Tensor codes = values.is_floating_point() ? values.to(at::kDouble).view(at::kLong) : values.to(at::kLong);
  scan_codes(call, name, at::where(is_bad, codes, kNoFault), {0, kNoFault, true}, [&] { return operands; });
}

std::string bad_values(const Text& name, const Tensor& values, int bits, std::string_view complaint) {
  return json::array("BadValues", name, name_of(values.scalar_type()), bits, values.sizes(), complaint);
}

// Each one's predecessor along the last dimension, and 0 for the first.
Tensor shifted(const Tensor& values) {
  return at::constant_pad_nd(values, {1, 0}).slice_symint(-1, 0, values.sym_size(-1));
}

}  // namespace

void check_range(GuardedCall& call, const IndexArg& argument) {
  const auto& [name, index, size, dim, wraps, ignored, low] = argument;
  if (!has_index_dtype(index)) return;
  if (index.is_neg()) return check_range(call, {name, index.resolve_neg(), size, dim, wraps, ignored, low});
  const CheckConfig check = call.check.named(name, {});
  if (!are_plain(index)) {  // inside a transform
    scan::sanitized(index, size, {.dim = dim.value_or(0), .wraps = wraps}, check);
    return;
  }
  const IndexRule rule{size, ignored.value_or(-1), ignored.has_value(), wraps ? size : 0, low};
  if (must_report(call, index, rule)) kernels::scan_indices(index, {}, rule, dim, check);
}

// Floats that are not negative order as their bits do, so this reads them where they lie. It excuses -0.0.
void check_interval(GuardedCall& call, const Text& name, const Tensor& values, std::optional<double> highest,
                    std::string_view complaint) {
  if (!values.is_floating_point()) return;
  const bool is_double = values.scalar_type() == at::kDouble;
  const double limit = highest.value_or(INFINITY);
  const int64_t end = is_double ? std::bit_cast<int64_t>(limit) : std::bit_cast<int32_t>(static_cast<float>(limit));
  const Tensor floats = is_double || values.scalar_type() == at::kFloat ? values : values.to(at::kFloat);
  scan_codes(call, name, floats.view(is_double ? at::kLong : at::kInt),
             {end + highest.has_value(), is_double ? INT64_MIN : INT32_MIN, true},
             [&] { return bad_values(name, values, is_double ? 64 : 32, complaint); });
}

Tensor is_outside_interval(const Tensor& values, std::optional<double> highest) {
  return ~((values >= 0) & (highest ? values <= *highest : values < INFINITY));
}

void check_offsets(GuardedCall& call, const Text& name, const Tensor& offsets, int64_t size) {
  if (!has_index_dtype(offsets) || offsets.dim() == 0) return;
  const Tensor is_beyond = is_outside(offsets, size + 1);
  scan_offenders(call, name, is_beyond | (offsets < shifted(offsets.masked_fill(is_beyond, 0))), offsets,
                 json::array("BadOffsets", name, offsets.sizes(), size));
}

Tensor sanitized_offsets(const Tensor& offsets, const SymInt& size) {
  return std::get<0>(offsets.clamp(0, size).cummax(-1));
}

void check_lengths(GuardedCall& call, const Text& name, const Tensor& lengths, std::optional<int64_t> size,
                   std::string_view size_name, bool may_fall_short) {
  if (!has_index_dtype(lengths) || lengths.dim() == 0 || lengths.numel() == 0) return;
  const int64_t most = INT64_MAX / lengths.size(-1);  // or their sum could wrap
  const Tensor is_bad = is_outside(lengths, std::min(most, INT64_MAX - 1) + 1);
  check_where(call, name, is_bad, lengths, "which no count can be");
  if (!size) return;
  const Tensor sums = lengths.sum(-1);
  scan_offenders(call, name, (may_fall_short ? sums > *size : sums != *size) & ~is_bad.any(), sums,
                 json::array("BadSum", name, sums.sizes(), size_name, *size));
}

Tensor sanitized_lengths(const Tensor& lengths, const SymInt& size, bool fills) {
  const Tensor ends = lengths.clamp(0, size).cumsum(-1).clamp_max(size);
  if (fills) ends.select(-1, -1).fill_(size);
  return (ends - shifted(ends)).to(lengths.scalar_type());
}

void check_where(GuardedCall& call, const Text& name, const Tensor& is_bad, const Tensor& values,
                 std::string_view complaint) {
  scan_offenders(call, name, is_bad, values, bad_values(name, values, 64, complaint));
}

void check_mask(GuardedCall& call, const Text& name, const Tensor& is_bad, const std::string& operands) {
  scan_codes(call, name, is_bad.to(at::kInt), {1}, [&] { return operands; });
}

}  // namespace safeops::guard
