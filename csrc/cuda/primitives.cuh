// Wide accesses, shuffles and atomics. With the conversions in core/, this is all the code that depends on
// __CUDA_ARCH__, and so all that the simulator cannot run as the GPU does.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/numbers.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

template <class T, int kCount>
struct Pack {
  T values[kCount];
};

// Copying a struct lets the compiler split the access by field. These types keep it whole.
template <size_t kBytes>
using Access = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>>;

// The address is aligned to sizeof(T), or to 16 if that is less.
template <class T>
__device__ __forceinline__ T load_whole(const char* address) {
  using Piece = Access<sizeof(T)>;
  Pack<Piece, sizeof(T) / sizeof(Piece)> pieces;
  for (size_t i = 0; i < sizeof(T) / sizeof(Piece); ++i) pieces.values[i] = reinterpret_cast<const Piece*>(address)[i];
  return bit_cast<T>(pieces);
}

template <class T>
__device__ __forceinline__ void store_whole(char* address, const T& value) {
  using Piece = Access<sizeof(T)>;
  const auto pieces = bit_cast<Pack<Piece, sizeof(T) / sizeof(Piece)>>(value);
  for (size_t i = 0; i < sizeof(T) / sizeof(Piece); ++i) reinterpret_cast<Piece*>(address)[i] = pieces.values[i];
}

// Reads a word that other threads' atomics may be changing. Volatile makes it a relaxed atomic load.
template <class T>
__device__ __forceinline__ T peek(const T* address) {
  return *static_cast<const volatile T*>(address);
}

// The `value` of another lane. Every lane of the warp must call this.
template <class T>
__device__ __forceinline__ T from_lane(const T& value, int lane) {
  Pack<unsigned, (sizeof(T) + 3) / 4> words{};
  memcpy(&words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words.values) word = __shfl_sync(kWholeWarp, word, lane);
  return bit_cast<T>(words);
}

// values[i] for an `i` that is not a constant, which as a subscript would move the array out of registers.
template <class T, int kCount>
__device__ __forceinline__ T pick(const T (&values)[kCount], int i) {
  T picked = values[0];
#pragma unroll
  for (int other = 1; other < kCount; ++other) {
    if (other == i) picked = values[other];
  }
  return picked;
}

// Keeps a value in a register, where the compiler would work it out again at each use in a loop.
__device__ __forceinline__ int64_t computed_once(int64_t value) {
#if defined(__CUDA_ARCH__)
  asm volatile("" : "+l"(value));
#endif
  return value;
}

__device__ __forceinline__ int own_lane() { return threadIdx.x % kLanes; }
__device__ __forceinline__ int64_t own_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
inline constexpr bool kIsRealFloat = std::is_floating_point_v<Wide<T>>;
template <class T>
inline constexpr bool kHoldsFloats = !std::is_integral_v<T> && !std::is_same_v<T, Bool>;

template <class T>
struct AtomicType : Type<T> {};
template <>
struct AtomicType<uint64_t> : Type<unsigned long long> {};
template <>
struct AtomicType<Half> : Type<__half> {};
template <>
struct AtomicType<BFloat16> : Type<__nv_bfloat16> {};
template <>
struct AtomicType<Pack<Half, 2>> : Type<__half2> {};
template <>
struct AtomicType<Pack<BFloat16, 2>> : Type<__nv_bfloat162> {};

// Returns what was there. If that goes unused, the compiler emits a reduction that does not wait, except for
// 16-bit floats: a pair still waits, and a lone one is a loop of compare-and-swap.
template <class T>
__device__ __forceinline__ T fetch_add(char* address, T value) {
  using Native = typename AtomicType<T>::type;
  return bit_cast<T>(atomicAdd(reinterpret_cast<Native*>(address), bit_cast<Native>(value)));
}

// Both parts change at once, so that what is returned is a number that was really there.
template <class T>
__device__ __forceinline__ Complex<T> fetch_add(char* address, Complex<T> value) {
  using Whole = std::conditional_t<sizeof(value) == 4, unsigned, unsigned long long>;
  Whole* const word = reinterpret_cast<Whole*>(address);
  for (Whole seen = peek(word);;) {
    const Whole expected = seen;
    const auto before = bit_cast<Complex<T>>(seen);
    seen = atomicCAS(word, expected, bit_cast<Whole>(narrow<Complex<T>>(add(widen(before), widen(value)))));
    if (seen == expected) return before;
  }
}

// Adds a word of 4 or 8 bytes without waiting. Before sm_90 there is no such instruction for bfloat16.
template <class T>
__device__ __forceinline__ void add_word(char* address, const T& value) {
#define SAFEOPS_RED(type)                                                                          \
  asm volatile("red.global.add.noftz." type " [%0], %1;" ::"l"(__cvta_generic_to_global(address)), \
               "r"(bit_cast<unsigned>(value))                                                      \
               : "memory")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<T, Pack<BFloat16, 2>>) {
    SAFEOPS_RED("bf16x2");
  } else
#endif
#if defined(__CUDA_ARCH__)
      if constexpr (std::is_same_v<T, Pack<Half, 2>>) {
    SAFEOPS_RED("f16x2");
  } else
#endif
#undef SAFEOPS_RED
  {
    fetch_add(address, value);
  }
}

// Adds each element atomically: 16 bytes in one instruction from sm_90 on, else 4 or 8 at a time.
// A lone 16-bit float also adds -0 to the other half of its word. That keeps any number, and the sign of a
// zero, but not the payload of a NaN: the caller must know that the other half is a float of its own tensor.
template <class T, int kCount>
__device__ __forceinline__ void add_pack(char* address, const Pack<T, kCount>& pack) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (sizeof(pack) == 16) {
    const uint4 v = bit_cast<uint4>(pack);
#define SAFEOPS_RED(type)                                                                                           \
  asm volatile("red.global.add" type " [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)), "r"(v.x), \
               "r"(v.y), "r"(v.z), "r"(v.w)                                                                         \
               : "memory")
    if constexpr (std::is_same_v<T, float>) atomicAdd(reinterpret_cast<float4*>(address), bit_cast<float4>(v));
    if constexpr (std::is_same_v<T, Half>) SAFEOPS_RED(".noftz.v4.f16x2");
    if constexpr (std::is_same_v<T, BFloat16>) SAFEOPS_RED(".noftz.v4.bf16x2");
#undef SAFEOPS_RED
  } else
#endif
      if constexpr (sizeof(pack) == 2) {
    const unsigned lead = reinterpret_cast<uintptr_t>(address) % 4, bits = pack.values[0].bits;
    add_word(address - lead, bit_cast<Pack<T, 2>>(lead ? bits << 16 | 0x8000u : bits | 0x80000000u));
  } else {
    using Piece = std::conditional_t<sizeof(T) == 2, Pack<T, 2>, T>;
    const auto pieces = bit_cast<Pack<Piece, sizeof(pack) / sizeof(Piece)>>(pack);
    for (size_t i = 0; i < sizeof(pack) / sizeof(Piece); ++i) add_word(address + i * sizeof(Piece), pieces.values[i]);
  }
}

template <class T>
__device__ __forceinline__ void add_pack(char* address, const Pack<Complex<T>, 1>& pack) {
  add_pack(address, bit_cast<Pack<T, 2>>(pack));
}

}  // namespace safeops::cuda
