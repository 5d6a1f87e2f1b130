// Launch shapes and the tuning constants behind them.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/record.h"

namespace safeops::cuda {

inline constexpr int kThreads = 256;
// Loads that a thread issues before it uses the first.
inline constexpr int kInFlight = 4;
// The grid is capped and strides, which also bounds the atomics of a launch where all is bad.
inline constexpr int kBlocksPerMultiprocessor = 32;
// Sorted terms that one thread reduces.
inline constexpr int kChunk = 32;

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

// Starts enough blocks for `items` at `items_per_thread`, up to the cap.
template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), const Launch& launch, int64_t items, int items_per_thread,
           const Arguments&... arguments) {
  const int64_t blocks = std::min<int64_t>(ceil_div(items, kThreads * items_per_thread),
                                           launch.multiprocessors * kBlocksPerMultiprocessor);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = launch.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace safeops::cuda
