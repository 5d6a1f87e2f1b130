// What one kernel call looks for, and how its faults are named and delivered.
#pragma once

#include "runtime/launch.h"

namespace safeops::ops {

using runtime::FiniteMode;
using runtime::OnFault;

struct CheckConfig {
  Text op;
  Text index_name{};  // none: skip bad indices in silence, since another call reports them
  Text value_name{};  // none: do not look at the values
  // An option is unset only while torch.export traces: the program follows the settings as it runs.
  runtime::Options options{};
  bool is_backward = false;
  runtime::Location location{};
  bool is_rerun = false;  // the indices were reported by an earlier call, whatever names they are given from here on

  bool finite_is(FiniteMode mode) const { return options.finite == mode; }
  bool checks_values() const { return value_name && !finite_is(FiniteMode::kOff); }

  CheckConfig named(Text index, Text value) const {
    return {op, is_rerun ? Text() : std::move(index), std::move(value), options, is_backward, location, is_rerun};
  }
  // For more work on data that has been checked. Its backward is checked as usual.
  CheckConfig silent() const { return named({}, {}); }
  CheckConfig backward() const {
    return {op, {}, finite_is(FiniteMode::kAll) ? "grad" : Text(), options, true, location};
  }
};

}  // namespace safeops::ops
