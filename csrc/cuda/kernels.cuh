// The launchers. Each takes a problem of at least one unit, not yet vectorized.
#pragma once

#include "core/layout.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

// For each destination, the number of the last row that is assigned to it.
struct LastWriters {
  unsigned* last_rows;
  Divider to_key;

  SAFEOPS_INLINE unsigned* of(int64_t row_offset) const { return last_rows + to_key.divide(row_offset); }
};

void scan(const Problem& problem, const Launch& launch);
void gather(const Problem& problem, const Launch& launch);
// Empty `LastWriters` let any duplicate win.
void assign(const Problem& problem, const LastWriters& last_writers, const Launch& launch);

// These four take a problem from vectorize_widest.
bool suits_unaligned_gather(const Problem& vectorized);
void gather_unaligned(const Problem& vectorized, const Launch& launch);
bool is_narrow_gather(const Problem& vectorized);
void gather_narrow(const Problem& vectorized, const Launch& launch);

// 0 if `LastWriters` would take too much memory.
size_t last_writers_bytes(const Problem& problem);
LastWriters find_last_writers(const Problem& problem, const Launch& launch, char* workspace);

void sanitize(const Job& job, const Launch& launch);

void fill(Problem problem, Bits constant, const Launch& launch);
void spread(const Job& job, const Launch& launch);
void find_args(const Job& job, const Launch& launch);

size_t counts_bytes(const Job& job);
void divide_by_counts(const Job& job, const Launch& launch, char* workspace);
void divide(const Job& job, const Launch& launch);

size_t loss_workspace_bytes(const Loss& loss);
void compute_loss(const Job& job, const Launch& launch, char* workspace);

void run_task(const Job& job, const Launch& launch);

// This one may have no unit at all.
void reduce_bags(const Job& job, const Launch& launch);

bool has_atomic_add(Dtype dtype);
void add_atomically(const Job& job, const Launch& launch);

// Any reduction, in no fixed order.
bool can_swap(const Problem& problem);
void reduce_by_swapping(const Job& job, const Launch& launch);

// kAssign or any reduction, with duplicates in a fixed order.
size_t sorted_workspace_bytes(const Job& job);
void scatter_sorted(const Job& job, const Launch& launch, char* workspace);

// What scatter_sorted does with a sum of few rows. The workspace is 0 for any other job.
size_t ranked_workspace_bytes(const Job& job);
void sum_ranked(const Job& job, const Launch& launch, char* workspace);

// The rows as the kernel that finds their keys sees them: it checks the indices, unless a scan has.
inline Problem indices_of(Problem rows, const Launch& launch) {
  rows.finite = {};
  rows.reports_indices &= !launch.sink.follows_scan;
  return rows;
}

// Groups rows into the widest units, up to 16 bytes, that their alignment allows.
inline Problem vectorize_widest(const Problem& problem) {
  for (int bytes = 16; bytes > problem.element_size; bytes /= 2) {
    if (splits_into(problem, bytes)) return vectorize(problem, bytes / problem.element_size);
  }
  return problem;
}

}  // namespace safeops::cuda
