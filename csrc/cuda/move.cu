// Gather, scatter without a reduction, and the scan that only looks. A `Value` is one unit.
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

// Writes every unit of the output: zeros where the index selects nothing.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void gather_kernel(const __grid_constant__ Walk walk,
                                                             const __grid_constant__ Sink sink) {
  visit(walk, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    const uint64_t seen = load_batch(walk, batch, walk.table, batch.table, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.exists[slot]) store_whole(walk.dense + batch.dense[slot], values[slot]);
    }
    return seen;
  });
}

// Without claims, any one of several duplicate indices may win, as in stock.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void assign_kernel(const __grid_constant__ Walk walk,
                                                             const __grid_constant__ Claims claims,
                                                             const __grid_constant__ Packs packs,
                                                             const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  visit(walk, sink, [&](const Batch& batch) {
    bool writes[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      writes[slot] = batch.is_selected[slot];
      if (claims.last_rows == nullptr || !writes[slot]) continue;
      const int64_t row = packs.by_per_row.divide(batch.units[slot]), pack = batch.units[slot] - row * packs.per_row;
      writes[slot] = *claims.of(batch.table[slot] - pack * walk.axes[0].stride.table) == row;
    }
    Value values[kInFlight];
    const uint64_t seen = load_batch(walk, batch, walk.dense, batch.dense, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (writes[slot]) store_whole(walk.table + batch.table[slot], values[slot]);
    }
    return seen;
  });
}

template <class Value>
__global__ __launch_bounds__(kThreads, 3) void scan_values_kernel(const __grid_constant__ Walk walk,
                                                                  const __grid_constant__ Sink sink) {
  visit(walk, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    return load_batch(walk, batch, walk.dense, batch.dense, values);
  });
}

__global__ __launch_bounds__(kThreads, 3) void scan_indices_kernel(const __grid_constant__ Walk walk,
                                                                   const __grid_constant__ Sink sink) {
  visit(walk, sink, [](const Batch&) { return uint64_t{0}; });
}

__global__ __launch_bounds__(kThreads, 3) void sanitize_kernel(const __grid_constant__ Walk walk,
                                                               const __grid_constant__ Sink sink) {
  visit(walk, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t index = batch.is_selected[slot] ? batch.indices[slot] : walk.rule.skipped;
      if (batch.exists[slot]) store_whole(walk.dense + batch.dense[slot], index);
    }
    return uint64_t{0};
  });
}

}  // namespace

void sanitize(const Job& job, const Launch& launch) { start_walk(sanitize_kernel, launch, job.problem); }

void scan(const Problem& problem, const Launch& launch) {
  if (!problem.finite.enabled()) return start_walk(scan_indices_kernel, launch, fold(problem, row_width(problem)));
  const Problem folded = fold_widest(problem);
  with_word(folded.unit_bytes(),
            [&](auto word) { start_walk(scan_values_kernel<typename decltype(word)::type>, launch, folded); });
}

void gather(const Problem& problem, const Launch& launch) {
  const Problem folded = fold_widest(problem);
  if (is_worth_stitching(folded)) return gather_stitched(folded, launch);
  if (is_narrow_gather(folded)) return gather_narrow(folded, launch);
  with_word(folded.unit_bytes(),
            [&](auto word) { start_walk(gather_kernel<typename decltype(word)::type>, launch, folded); });
}

void assign(const Problem& problem, const Claims& claims, const Launch& launch) {
  const Problem folded = fold_widest(problem);
  const Packs packs = Packs::of(fold(problem, row_width(problem)), folded.unit.elements);
  with_word(folded.unit_bytes(), [&](auto word) {
    start_walk(assign_kernel<typename decltype(word)::type>, launch, folded, claims, packs);
  });
}

}  // namespace safeops::cuda
