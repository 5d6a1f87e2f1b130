// An ordered assignment without a sort: each destination notes the last row that goes to it.
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// A unit is a row. This skips bad indices, and the kernel that follows reports them.
__global__ __launch_bounds__(kThreads, 3) void last_writer_kernel(const __grid_constant__ Iterator rows,
                                                                  const LastWriters last_writers) {
  for_each_own_batch(rows, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot])
        atomicMax(last_writers.of(batch.table[slot]), static_cast<unsigned>(batch.units[slot]));
    }
  });
}

}  // namespace

size_t last_writers_bytes(const Problem& problem) {
  const Problem rows = as_rows(problem);
  const int64_t keys = key_space(rows).count;
  return rows.units <= UINT32_MAX && keys <= rows.units * tuning().last_writer_keys_per_row ? keys * sizeof(unsigned)
                                                                                            : 0;
}

LastWriters find_last_writers(const Problem& problem, const Launch& launch, char* workspace) {
  const Problem rows = as_rows(problem);
  const LastWriters last_writers{reinterpret_cast<unsigned*>(workspace), Divider::by(key_space(rows).bytes_per_key)};
  check(cudaMemsetAsync(workspace, 0, last_writers_bytes(problem), launch.stream), "clearing a workspace");
  start_silent_iterator(last_writer_kernel, launch, rows, last_writers);
  return last_writers;
}

}  // namespace safeops::cuda
