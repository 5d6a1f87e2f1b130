// Gather, scatter without a reduction, and the scan that only looks. A `Value` is one unit.
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

// Writes every unit of the output: zeros where the index selects nothing.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void gather_kernel(const __grid_constant__ Problem problem,
                                                             const __grid_constant__ Sink sink) {
  walk(problem, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    const uint64_t seen = load_batch(problem, batch, problem.table, batch.table, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.exists[slot]) store_whole(problem.dense + batch.dense[slot], values[slot]);
    }
    return seen;
  });
}

// Among duplicate indices any one may win, as in stock.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void assign_kernel(const __grid_constant__ Problem problem,
                                                             const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  walk(problem, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    const uint64_t seen = load_batch(problem, batch, problem.dense, batch.dense, values);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot]) store_whole(problem.table + batch.table[slot], values[slot]);
    }
    return seen;
  });
}

template <class Value>
__global__ __launch_bounds__(kThreads, 3) void scan_values_kernel(const __grid_constant__ Problem problem,
                                                                  const __grid_constant__ Sink sink) {
  walk(problem, sink, [&](const Batch& batch) {
    Value values[kInFlight];
    return load_batch(problem, batch, problem.dense, batch.dense, values);
  });
}

__global__ __launch_bounds__(kThreads, 3) void scan_indices_kernel(const __grid_constant__ Problem problem,
                                                                   const __grid_constant__ Sink sink) {
  walk(problem, sink, [](const Batch&) { return uint64_t{0}; });
}

__global__ __launch_bounds__(kThreads, 3) void sanitize_kernel(const __grid_constant__ Problem problem,
                                                               const __grid_constant__ Sink sink) {
  walk(problem, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t index = batch.is_selected[slot] ? batch.indices[slot] : problem.rule.skipped;
      if (batch.exists[slot]) store_whole(problem.dense + batch.dense[slot], index);
    }
    return uint64_t{0};
  });
}

}  // namespace

void sanitize(const Job& job, const Launch& launch) {
  start(sanitize_kernel, launch, job.problem.units, kInFlight, job.problem, launch.sink);
}

void move(const Problem& problem, Action action, const Launch& launch) {
  if (action == Action::kScan && !problem.finite.enabled()) {
    const Problem rows = fold(problem, row_width(problem));
    return start(scan_indices_kernel, launch, rows.units, kInFlight, rows, launch.sink);
  }
  const Problem folded = fold_widest(problem);
  with_word(folded.unit_bytes(), [&](auto word) {
    using Value = typename decltype(word)::type;
    const auto kernel = action == Action::kGather   ? gather_kernel<Value>
                        : action == Action::kAssign ? assign_kernel<Value>
                                                    : scan_values_kernel<Value>;
    start(kernel, launch, folded.units, kInFlight, folded, launch.sink);
  });
}

}  // namespace safeops::cuda
