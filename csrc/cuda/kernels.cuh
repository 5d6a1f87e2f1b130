// The launchers. Each takes a problem of at least one unit, not yet folded.
#pragma once

#include "core/layout.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

// kScan, kGather or kAssign.
void move(const Problem& problem, Action action, const Launch& launch);

void sanitize(const Job& job, const Launch& launch);

// This one may have no unit at all.
void reduce_bags(const Job& job, const Launch& launch);

bool has_atomic_add(Dtype dtype);
void add_atomically(const Job& job, const Launch& launch);

// kAssign or any reduction, with duplicates in a fixed order.
size_t sorted_workspace_bytes(const Job& job);
void scatter_sorted(const Job& job, const Launch& launch, char* workspace);

// Folds rows into the widest units, up to 16 bytes, that their alignment allows.
inline Problem fold_widest(const Problem& problem) {
  for (int bytes = 16; bytes > problem.element_size; bytes /= 2) {
    if (splits_into(problem, bytes)) return fold(problem, bytes / problem.element_size);
  }
  return problem;
}

}  // namespace safeops::cuda
