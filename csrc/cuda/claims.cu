// An ordered assignment without a sort: each destination notes the last row that goes to it.
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

// A unit is a row. This skips bad indices, and the kernel that follows reports them.
__global__ __launch_bounds__(kThreads, 3) void claim_kernel(const __grid_constant__ Walk rows, const Claims claims) {
  for_each_own_batch(rows, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot]) atomicMax(claims.of(batch.table[slot]), static_cast<unsigned>(batch.units[slot]));
    }
  });
}

Problem rows_of(const Problem& problem) { return fold(problem, row_width(problem)); }

}  // namespace

size_t claims_bytes(const Problem& problem) {
  const Problem rows = rows_of(problem);
  const int64_t keys = key_space(rows).count;
  return rows.units <= UINT32_MAX && keys <= rows.units * tuning().claimed_keys_per_row ? keys * sizeof(unsigned) : 0;
}

Claims claim_rows(const Problem& problem, const Launch& launch, char* workspace) {
  const Problem rows = rows_of(problem);
  const Claims claims{reinterpret_cast<unsigned*>(workspace), Divider::by(key_space(rows).bytes_per_key)};
  check(cudaMemsetAsync(workspace, 0, claims_bytes(problem), launch.stream), "clearing a workspace");
  const Walk walk = Walk::over(rows, blocks_for(launch, rows.units, kInFlight));
  start_blocks(claim_kernel, launch, walk.blocks, walk, claims);
  return claims;
}

}  // namespace safeops::cuda
