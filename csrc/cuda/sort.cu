// Keeps this copy of CUB apart from torch's and from other extensions'.
#define THRUST_CUB_WRAPPED_NAMESPACE safeops_cub
#define CCCL_DISABLE_NVTX
#define NVTX_DISABLE

#include <cub/device/device_radix_sort.cuh>

#include "cuda/launch.cuh"
#include "cuda/sort.cuh"

namespace safeops::cuda {
namespace {

namespace cub = safeops_cub::cub;

// With no scratch, only sets `scratch_bytes`.
Pairs call_cub(Pairs input, Pairs spare, int64_t count, int key_bits, char* scratch, size_t& scratch_bytes,
               cudaStream_t stream) {
  cub::DoubleBuffer<uint64_t> keys(input.keys, spare.keys);
  cub::DoubleBuffer<int64_t> values(input.values, spare.values);
  check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, values, count, 0, key_bits, stream), "sorting");
  return {keys.Current(), values.Current()};
}

}  // namespace

size_t sort_scratch_bytes(int64_t count, int key_bits) {
  size_t bytes = 0;
  call_cub({}, {}, count, key_bits, nullptr, bytes, nullptr);
  return bytes;
}

Pairs sort_pairs(Pairs input, Pairs spare, int64_t count, int key_bits, char* scratch, size_t scratch_bytes,
                 cudaStream_t stream) {
  return call_cub(input, spare, count, key_bits, scratch, scratch_bytes, stream);
}

}  // namespace safeops::cuda
