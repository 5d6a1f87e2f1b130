// The ops that take the pivots of an LU factorization, which count from 1.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "torch/guard/checks.h"

namespace safeops::guard::pivots {

bool are_read(GuardedCall& call) {
  const bool is_solved_for_nothing = call["B"].isTensor() && is_empty(call.tensor("B"));
  return !is_empty(call.tensor(0)) && !is_empty(call.tensor(1)) && !is_solved_for_nothing &&
         call["unpack_pivots"].toOptional<bool>().value_or(true);
}

void scan_pivots(GuardedCall& call) {
  if (!are_read(call)) return;
  check_range(call, {.name = "pivots", .index = call.tensor(1), .size = call.tensor(0).size(-2), .low = 1});
}

// A bad pivot swaps no rows.
void swap_nothing(GuardedCall& call) {
  if (!are_read(call)) return;
  const Tensor given = call.tensor(1);
  call[1] = at::where(is_outside(given - 1, call.tensor(0).sym_size(-2)),
                      at::arange(1, given.sym_size(-1) + 1, given.options()), given);
}

const bool kAdded = add_rules({
    {.op = "lu_solve",
     .aten_ops = {"linalg_lu_solve"},
     .scan = scan_pivots,
     .sanitize = swap_nothing,
     .is_checked_by_stock = true},
    {.op = "lu_unpack",
     .aten_ops = {"lu_unpack"},
     .scan = scan_pivots,
     .sanitize = swap_nothing,
     .is_checked_by_stock = true},
});

}  // namespace safeops::guard::pivots
