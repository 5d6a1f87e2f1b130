// A stable radix sort. It stands alone because CUB does not compile in the simulator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace safeops::cuda {

struct Pairs {
  uint64_t* keys;
  int64_t* values;
};

size_t sort_scratch_bytes(int64_t count, int key_bits);

// Sorts by the low `key_bits` bits. Overwrites both buffers, and returns the one with the result.
Pairs sort_pairs(Pairs input, Pairs spare, int64_t count, int key_bits, char* scratch, size_t scratch_bytes,
                 cudaStream_t stream);

}  // namespace safeops::cuda
