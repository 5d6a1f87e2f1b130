// The CPU kernels. Each takes a problem of at least one unit.
#pragma once

#include "cpu/walk.h"

namespace safeops::cpu {

// kScan, kGather or kAssign.
Findings move(const Problem& problem, Action action);

// kScan, for a problem without contiguous rows or with no values to test.
Findings scan_lines(const Problem& problem);
// The exact account of the bad indices of a problem folded into rows.
Tally tally_indices(const Problem& rows);

Findings sanitize(const Job& job);

// kSum, kProduct, kMax or kMin, of a problem folded into rows. Each gives the same result, and
// suits other sizes and dtypes.
Findings reduce_in_place(const Job& job, const Problem& rows);  // for a dtype that is its own accumulator
bool suits_float32_copy(const Job& job, const Problem& rows);
Findings reduce_in_float32_copy(const Job& job, const Problem& rows);
Findings reduce_sorted(const Job& job, const Problem& rows);

// This one may have no unit at all.
Findings reduce_bags(const Job& job);

}  // namespace safeops::cpu
