// A Reduction whose action is known to the compiler, so that a hot loop does not branch on it.
#pragma once

#include "core/job.h"
#include "cuda/primitives.cuh"

namespace safeops::cuda {

// Adding -0 changes nothing, not even the sign of a zero.
template <class T>
__device__ __forceinline__ T negative_zero(Type<T>) {
  return multiply(static_cast<T>(-1), T{});
}
template <class T>
__device__ __forceinline__ Complex<T> negative_zero(Type<Complex<T>>) {
  return {negative_zero(Type<T>{}), negative_zero(Type<T>{})};
}

// kAny serves every action, more slowly. It is for those that are not worth a kernel each.
enum class Combining { kSum, kExtreme, kAny };

template <class T, Combining kHow>
struct Combiner {
  const Reduction& reduction;

  __device__ __forceinline__ Wide<T> operator()(Wide<T> a, Wide<T> b) const {
    if constexpr (kHow == Combining::kSum) return add(a, b);
    if constexpr (kHow == Combining::kExtreme) return extreme(a, b, reduction.action == Action::kMax, true);
    if constexpr (kHow == Combining::kAny) return reduction.combine(a, b);
  }

  __device__ __forceinline__ Wide<T> identity() const {
    if constexpr (kHow == Combining::kSum) return negative_zero(Type<Wide<T>>{});
    if constexpr (kHow != Combining::kSum) return reduction.identity<Wide<T>>();
  }
};

// Turns elements of `dense` into terms, rounded to the dtype as an atomic needs them.
template <class T, int kCount>
__device__ __forceinline__ void scale(const Reduction& reduction, Pack<T, kCount>& pack) {
  if (!reduction.is_scaled) return;
#pragma unroll
  for (T& value : pack.values) value = narrow<T>(reduction.term(value));
}

}  // namespace safeops::cuda
