// The host twin of csrc/cuda/sort.cu. Like CUB it sees only the bits that it is told of, uses its
// scratch, and may leave the result in either buffer.
#include "cuda/sort.cuh"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/launch.cuh"
#include "simulator.h"

namespace safeops::cuda {

size_t sort_scratch_bytes(int64_t count, int key_bits) { return 100 + count / 8 * key_bits; }

Pairs sort_pairs(Pairs input, Pairs spare, int64_t count, int key_bits, char* scratch, size_t scratch_bytes,
                 cudaStream_t stream) {
  if (scratch_bytes < sort_scratch_bytes(count, key_bits)) throw std::runtime_error("the sort's scratch is too small");
  const Pairs result = key_bits % 2 ? spare : input, other = key_bits % 2 ? input : spare;
  const auto sort = [=] {
    if (threadIdx.x != 0) return;
    const sim::Actor* actor = std::exchange(sim::observed, nullptr);
    std::vector<std::pair<uint64_t, int64_t>> pairs(count);
    for (int64_t i = 0; i < count; ++i) pairs[i] = {input.keys[i], input.values[i]};
    std::stable_sort(pairs.begin(), pairs.end(),
                     [&](auto& a, auto& b) { return a.first << (64 - key_bits) < b.first << (64 - key_bits); });
    for (int64_t i = 0; i < count; ++i) std::tie(result.keys[i], result.values[i]) = pairs[i];
    std::memset(scratch, 0xab, scratch_bytes);
    std::memset(other.keys, 0xab, count * 8);
    std::memset(other.values, 0xab, count * 8);
    sim::observed = actor;
  };
  check(sim::enqueue_kernel({dim3(1), dim3(32), 0, stream, nullptr, 0}, 0, sort), "sorting");
  return result;
}

}  // namespace safeops::cuda
