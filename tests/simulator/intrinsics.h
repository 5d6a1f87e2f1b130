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
// Blocks run one at a time, so one copy serves. The scheduler spoils this section before each.
#define __shared__ static __attribute__((section("sim_shared")))

#define cudaLaunchKernelEx sim::launch
#define cudaGetSymbolAddress(address, symbol) sim::symbol_address(address, &symbol, sizeof(symbol))
#define __any_sync(mask, predicate) static_cast<bool>(sim::ballot(mask, predicate, __LINE__))
#define __ballot_sync(mask, predicate) sim::ballot(mask, predicate, __LINE__)
#define __shfl_sync(mask, value, lane) sim::shuffle(mask, value, lane, __LINE__)
#define __syncthreads() static_cast<void>(sim::barrier(false, __LINE__))
#define __syncthreads_or(predicate) sim::barrier(predicate, __LINE__)

namespace sim {

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  note_launch(reinterpret_cast<const void*>(kernel), config->gridDim.x);
  return enqueue_kernel(*config, sizeof(copies), [kernel, copies] { std::apply(kernel, copies); });
}

__attribute__((no_sanitize("thread"))) inline unsigned ballot(unsigned mask, bool predicate, int line) {
  const uint64_t* votes = exchange(mask, predicate, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

__attribute__((no_sanitize("thread"))) inline unsigned shuffle(unsigned mask, unsigned value, int lane, int line) {
  if (lane < 0 || lane >= 32) fail("shuffle from a lane that does not exist");
  return exchange(mask, value, line)[lane];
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
SIM_ATOMIC(atomicMax, unsigned, old < value ? value : old)
SIM_ATOMIC(atomicMax, unsigned long long, old < value ? value : old)
SIM_ATOMIC(atomicMin, unsigned long long, old < value ? old : value)
SIM_ATOMIC(atomicExch, unsigned long long, value)
#undef SIM_ATOMIC

#define SIM_COMPARE_AND_SWAP(T)                                                            \
  inline T atomicCAS(T* address, T expected, T value) {                                    \
    return sim::atomically(address, [&](T old) { return old == expected ? value : old; }); \
  }
SIM_COMPARE_AND_SWAP(unsigned)
SIM_COMPARE_AND_SWAP(unsigned long long)
#undef SIM_COMPARE_AND_SWAP

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
