// The ops that put the guard into a compiled graph. safeops/_compile/ defines one for an aten op as it meets it.
//
// Each takes the call site and whether the call is in backward, and then the aten op's arguments.
#pragma once

#include "torch/guard/call.h"

namespace safeops::guard {

enum class Compiled {
  kCheck,    // runs the rule's scan, and returns an empty tensor
  kGuarded,  // makes an in-place call as eager code does, and returns nothing
  // The last two are composite, and so leave other ops in the graph. They return what the aten op does.
  kSanitized,
  kOwn,
};

void implement_compiled(const c10::OperatorHandle& op, const Overload& overload, Compiled kind);

}  // namespace safeops::guard
