// For test suites, which match the text and the type of what stock raises.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/guard/call.h"

namespace safeops::guard {

// Runs `intercept`. If that raises a fault on the CPU, Python may try stock on the same arguments, to quote its error.
void quoting_stock(const Overload& overload, torch::jit::Stack& stack, c10::DispatchKeySet next,
                   c10::function_ref<void()> intercept);

}  // namespace safeops::guard
