// Gather, scatter without a reduction, and the scan that only looks. A `Value` is one unit.
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// Writes every unit of the output: zeros where the index selects nothing.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void gather_kernel(const __grid_constant__ Iterator iter,
                                                             const __grid_constant__ Sink sink) {
  visit(iter, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    const uint64_t seen = load_batch(iter, batch, iter.table, batch.table, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.exists[slot]) store_whole(iter.dense + batch.dense[slot], values[slot]);
    }
    return seen;
  });
}

// Without `LastWriters`, any one of several duplicate indices may win, as in stock.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void assign_kernel(const __grid_constant__ Iterator iter,
                                                             const __grid_constant__ LastWriters last_writers,
                                                             const __grid_constant__ Packs packs,
                                                             const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  visit(iter, sink, [&](const Batch& batch) {
    bool writes[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      writes[slot] = batch.is_selected[slot];
      if (last_writers.last_rows == nullptr || !writes[slot]) continue;
      const int64_t row = packs.by_per_row.divide(batch.units[slot]), pack = batch.units[slot] - row * packs.per_row;
      writes[slot] = *last_writers.of(batch.table[slot] - pack * iter.axes[0].stride.table) == row;
    }
    Value values[kInFlight];
    const uint64_t seen = load_batch(iter, batch, iter.dense, batch.dense, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (writes[slot]) store_whole(iter.table + batch.table[slot], values[slot]);
    }
    return seen;
  });
}

template <class Value>
__global__ __launch_bounds__(kThreads, 3) void scan_values_kernel(const __grid_constant__ Iterator iter,
                                                                  const __grid_constant__ Sink sink) {
  visit(iter, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    return load_batch(iter, batch, iter.dense, batch.dense, values);
  });
}

__global__ __launch_bounds__(kThreads, 3) void scan_indices_kernel(const __grid_constant__ Iterator iter,
                                                                   const __grid_constant__ Sink sink) {
  visit(iter, sink, [](const Batch&) { return uint64_t{0}; });
}

__global__ __launch_bounds__(kThreads, 3) void sanitize_kernel(const __grid_constant__ Iterator iter,
                                                               const __grid_constant__ Sink sink) {
  visit(iter, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t index = batch.is_selected[slot] ? batch.indices[slot] : iter.rule.skipped;
      if (batch.exists[slot]) store_whole(iter.dense + batch.dense[slot], index);
    }
    return uint64_t{0};
  });
}

}  // namespace

void sanitize(const Job& job, const Launch& launch) { start_iterator(sanitize_kernel, launch, job.problem); }

void scan(const Problem& problem, const Launch& launch) {
  if (!problem.finite.enabled()) return start_iterator(scan_indices_kernel, launch, as_rows(problem));
  const Problem vectorized = vectorize_widest(problem);
  with_word(vectorized.unit_bytes(),
            [&](auto word) { start_iterator(scan_values_kernel<typename decltype(word)::type>, launch, vectorized); });
}

void gather(const Problem& problem, const Launch& launch) {
  const Problem vectorized = vectorize_widest(problem);
  if (suits_unaligned_gather(vectorized)) return gather_unaligned(vectorized, launch);
  if (is_narrow_gather(vectorized)) return gather_narrow(vectorized, launch);
  with_word(vectorized.unit_bytes(),
            [&](auto word) { start_iterator(gather_kernel<typename decltype(word)::type>, launch, vectorized); });
}

void assign(const Problem& problem, const LastWriters& last_writers, const Launch& launch) {
  const Problem vectorized = vectorize_widest(problem);
  const Packs packs = Packs::of(as_rows(problem), vectorized.unit.elements);
  with_word(vectorized.unit_bytes(), [&](auto word) {
    start_iterator(assign_kernel<typename decltype(word)::type>, launch, vectorized, last_writers, packs);
  });
}

}  // namespace safeops::cuda
