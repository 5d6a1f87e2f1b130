// See queue_census and read_censuses in core/gpu.h.
#pragma once

#include "core/gpu.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

void queue_census(const CensusJob& job, const Launch& launch, int device, int slot);
// Their launches must have ended.
std::vector<Census> read_censuses(cudaStream_t stream, int device, int count);

}  // namespace safeops::cuda
