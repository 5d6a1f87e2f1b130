// The CPU kernels. Each takes a problem of at least one unit, not yet folded.
#pragma once

#include "cpu/walk.h"

namespace safeops::cpu {

// kScan, kGather or kAssign.
Findings move(const Problem& problem, Action action);

Findings sanitize(const Job& job);

// kSum, kProduct, kMax or kMin.
Findings reduce(const Job& job);

// This one may have no unit at all.
Findings reduce_bags(const Job& job);

}  // namespace safeops::cpu
