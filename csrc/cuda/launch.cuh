// Launch shapes.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/record.h"
#include "cuda/tuning.h"

namespace safeops::cuda {

inline constexpr int kMaxDevices = 128;
inline constexpr int kLanes = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffu;

struct Launch {
  cudaStream_t stream;
  int multiprocessors;
  bool has_vector_atomics;
  Sink sink;
};

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next, unrelated call would report it again
  throw std::runtime_error(std::string("safeops: CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

// Enough blocks for `items` at `items_per_thread`, up to the cap.
inline int64_t blocks_for(const Launch& launch, int64_t items, int items_per_thread,
                          int64_t blocks_per_multiprocessor = tuning().blocks_per_multiprocessor) {
  return std::min(ceil_div(items, kThreads * items_per_thread), launch.multiprocessors * blocks_per_multiprocessor);
}

template <class... Parameters, class... Arguments>
void start_blocks(void (*kernel)(Parameters...), const Launch& launch, int64_t blocks, const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = launch.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), const Launch& launch, int64_t items, int items_per_thread,
           const Arguments&... arguments) {
  start_blocks(kernel, launch, blocks_for(launch, items, items_per_thread), arguments...);
}

}  // namespace safeops::cuda
