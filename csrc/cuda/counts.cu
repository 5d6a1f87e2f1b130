// See Note [Counts].
#include "core/counts.h"
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

using Count = Counts::Count;

// A unit is a row. Bad indices are skipped, and are another kernel's to report.
__global__ __launch_bounds__(kThreads, 3) void count_kernel(const __grid_constant__ Iterator rows,
                                                            const Counts counts) {
  const auto claim = [](Count* word, Count key) { return atomicCAS(word, Count{0}, key); };
  for_each_own_batch(rows, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot]) atomicAdd(counts.of_destination(batch.table[slot], claim), Count{1});
    }
  });
}

// A thread owns one element of the row in one slot.
template <class T>
__global__ __launch_bounds__(kThreads, 3) void divide_kernel(char* table, const char* sums, const int64_t stride,
                                                             const Packs columns, const Counts counts, const int self,
                                                             const bool is_signed, const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  for_each_own_pack(columns, counts.slots, [&](int64_t slot, int64_t column) {
    const int64_t count = counts.counts[slot];
    if (count == 0 && sums == table) return;
    const int64_t offset = counts.offset_in(slot) + column * stride;
    store_whole(table + offset, divided(load_whole<T>(sums + offset), count == 0 ? 1 : count + self, is_signed));
  });
}

void start_division(const Job& job, const Problem& rows, const Counts& counts, const Launch& launch) {
  with_number(job.dtype, [&](auto number) {
    start(divide_kernel<typename decltype(number)::type>, launch, counts.slots * rows.unit.elements, 1, rows.table,
          job.dividends(), rows.unit.stride.table, Packs::of(rows, 1), counts,
          int{job.divisor == Divisor::kTermsAndSelf}, job.reduction.is_signed, launch.sink);
  });
}

}  // namespace

size_t counts_bytes(const Job& job) { return Counts::of(as_rows(job.problem)).words() * sizeof(Count); }

void divide_by_counts(const Job& job, const Launch& launch, char* workspace) {
  const Problem rows = as_rows(job.problem);
  const Counts counts = Counts::of(rows).in(reinterpret_cast<Count*>(workspace));
  check(cudaMemsetAsync(workspace, 0, counts.words() * sizeof(Count), launch.stream), "clearing a workspace");
  start_silent_iterator(count_kernel, launch, rows, counts);
  start_division(job, rows, counts, launch);
}

void divide(const Job& job, const Launch& launch) {
  start_division(job, job.problem, Counts::given(job.problem), launch);
}

}  // namespace safeops::cuda
