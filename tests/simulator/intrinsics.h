// Forced into every .cu file. What is not modelled here does not compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <tuple>
#include <type_traits>

#include "simulator.h"

#undef __global__
#undef __device__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef __shared__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

#define cudaLaunchKernelEx sim::launch
#define cudaGetSymbolAddress(address, symbol) sim::symbol_address(address, &symbol, sizeof(symbol))
#define __any_sync(mask, predicate) sim::any(mask, predicate, __LINE__)
#define __shfl_xor_sync(mask, value, distance) sim::shuffle_xor(mask, value, distance, __LINE__)
#define __syncthreads() sim::barrier(__LINE__)

namespace sim {

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  return enqueue_kernel(*config, sizeof(copies), [kernel, copies] { std::apply(kernel, copies); });
}

__attribute__((no_sanitize("thread"))) inline bool any(unsigned mask, bool predicate, int line) {
  const uint64_t* votes = exchange(mask, predicate, line);
  uint64_t any_vote = 0;
  for (int lane = 0; lane < 32; ++lane) any_vote |= votes[lane];
  return any_vote != 0;
}

__attribute__((no_sanitize("thread"))) inline long long shuffle_xor(unsigned mask, long long value, int distance,
                                                                    int line) {
  const uint64_t* values = exchange(mask, value, line);
  return values[threadIdx.x % 32 ^ distance];
}

template <class T, class Update>
__attribute__((no_sanitize("thread"))) T atomically(T* address, const Update& update) {
  before_atomic(address, sizeof(T));
  const Actor* actor = observed;
  observed = nullptr;
  const T before = *address;
  *address = update(before);
  observed = actor;
  return before;
}

}  // namespace sim

#define SIM_ATOMIC(name, T, result)                                                       \
  inline T name(T* address, T value) {                                                    \
    return sim::atomically(address, [&]([[maybe_unused]] T old) -> T { return result; }); \
  }
SIM_ATOMIC(atomicAdd, unsigned, old + value)
SIM_ATOMIC(atomicAdd, unsigned long long, old + value)
SIM_ATOMIC(atomicAdd, float, old + value)
SIM_ATOMIC(atomicAdd, double, old + value)
SIM_ATOMIC(atomicAdd, __half, __float2half(__half2float(old) + __half2float(value)))
SIM_ATOMIC(atomicAdd, __nv_bfloat16, __float2bfloat16(__bfloat162float(old) + __bfloat162float(value)))
SIM_ATOMIC(atomicAdd, __half2,
           __floats2half2_rn(__low2float(old) + __low2float(value), __high2float(old) + __high2float(value)))
SIM_ATOMIC(atomicAdd, __nv_bfloat162,
           __floats2bfloat162_rn(__low2float(old) + __low2float(value), __high2float(old) + __high2float(value)))
SIM_ATOMIC(atomicMax, unsigned long long, old < value ? value : old)
SIM_ATOMIC(atomicExch, unsigned long long, value)
#undef SIM_ATOMIC

inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                    unsigned long long value) {
  return sim::atomically(address, [&](unsigned long long old) { return old == expected ? value : old; });
}
