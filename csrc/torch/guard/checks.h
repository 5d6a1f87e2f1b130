// The checks that rules are made of. Each reports the first offender and counts the rest, with no wait.
#pragma once

#include "torch/guard/call.h"

namespace safeops::guard {

struct IndexArg {
  const Text& name;
  const Tensor& index;  // stock refuses any dtype but int32 and int64 by itself
  int64_t size;
  std::optional<int64_t> dim{};
  bool wraps = false;
  std::optional<int64_t> ignored{};
  int64_t low = 0;
};
void check_range(GuardedCall& call, const IndexArg& argument);

// Floats from 0 to `highest`, which may be infinity, or the largest finite value if it is not given.
void check_interval(GuardedCall& call, const Text& name, const Tensor& values, std::optional<double> highest,
                    std::string_view complaint);
// Where those are not.
Tensor is_outside_interval(const Tensor& values, std::optional<double> highest);

// Along the last dimension they never fall, and stay within [0, size].
void check_offsets(GuardedCall& call, const Text& name, const Tensor& offsets, int64_t size);
Tensor sanitized_offsets(const Tensor& offsets, const SymInt& size);

// None is negative, and along the last dimension they add up to `size`, which is `size_name`, or to less if allowed.
void check_lengths(GuardedCall& call, const Text& name, const Tensor& lengths, std::optional<int64_t> size,
                   std::string_view size_name, bool may_fall_short = false);
// Their running total stops at `size`, and with `fills` the last of them reaches it.
Tensor sanitized_lengths(const Tensor& lengths, const SymInt& size, bool fills);

// Any other rule. The complaint follows the value, as in "p[3] is 1.5, outside [0, 1]".
void check_where(GuardedCall& call, const Text& name, const Tensor& is_bad, const Tensor& values,
                 std::string_view complaint);

// For a rule with an explainer of its own in safeops/_faults/violations.py, which `operands` names.
void check_mask(GuardedCall& call, const Text& name, const Tensor& is_bad, const std::string& operands);

}  // namespace safeops::guard
