// The CPU kernels. Each takes a problem of at least one unit, not yet folded.
#pragma once

#include "cpu/walk.h"

namespace safeops::cpu {

// kScan, kGather or kAssign.
Findings move(const Problem& problem, Action action);

// kSum or kProduct.
Findings reduce(const Job& job);

}  // namespace safeops::cpu
