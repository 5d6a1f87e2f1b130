// The CPU kernels. Each takes a problem of at least one unit.
#pragma once

#include <optional>

#include "core/counts.h"
#include "cpu/iterator.h"
#include "cpu/scratch.h"

namespace safeops::cpu {

// kScan, kGather or kAssign.
FaultFlags move(const Problem& problem, Action action);

// kScan, for a problem without contiguous rows or with no values to test.
FaultFlags scan_lines(const Problem& problem);
// The exact account of the bad indices of a problem whose units are rows.
FaultRecord tally_indices(const Problem& rows);

FaultFlags sanitize(const Job& job);

// kSum, kProduct, kMax or kMin, of a problem whose units are rows. Each gives the same result, and
// suits other sizes and dtypes.
FaultFlags reduce_in_place(const Job& job, const Problem& rows);  // for a dtype that is its own accumulator
bool suits_float32_copy(const Job& job, const Problem& rows);
FaultFlags reduce_in_float32_copy(const Job& job, const Problem& rows);
FaultFlags reduce_sorted(const Job& job, const Problem& rows);

// kMax or kMin that also notes the positions.
FaultFlags reduce_with_args(const Job& job, const Problem& rows);

// See Note [Counts].
class CountedRows {
 public:
  explicit CountedRows(const Job& division);
  CountedRows(const Job& job, const Problem& rows);

  void reset() const;
  void divide() const;

 private:
  template <class Change>
  void change_named(const Change& change) const;

  const Job& job_;
  const Problem& rows_;
  Scratch<Counts::Count> memory_;
  Counts counts_;
};

void spread(const Job& job);

std::optional<Fault> run_task(const Job& job);

// This one may have no unit at all.
FaultFlags reduce_bags(const Job& job);
bool suits_register_sums(const Job& job, const Problem& rows);
FaultFlags sum_bags_in_registers(const Job& job, const Problem& rows, int64_t first_bag, int64_t last_bag);

}  // namespace safeops::cpu
