// Raw memory access that the host compiler and nvcc both build.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define SAFEOPS_INLINE __host__ __device__ __forceinline__
#else
#define SAFEOPS_INLINE inline
#endif

namespace safeops {

// Host tensors may be misaligned (they can wrap any buffer); device tensors never are.
template <class T>
SAFEOPS_INLINE T load(const char* address) {
#if defined(__CUDA_ARCH__)
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <class T>
SAFEOPS_INLINE void store(char* address, const T& value) {
#if defined(__CUDA_ARCH__)
  *reinterpret_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof(T));
#endif
}

template <class To, class From>
SAFEOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Up to 16 bytes of any dtype, zero-extended.
struct Bits {
  uint64_t low;
  uint64_t high;
};

template <class T>
SAFEOPS_INLINE Bits bits_of(const T& value) {
  static_assert(sizeof(T) <= sizeof(Bits));
  Bits bits{0, 0};
  memcpy(&bits, &value, sizeof(T));
  return bits;
}

SAFEOPS_INLINE Bits load_bits(const char* address, int size) {
  switch (size) {
    case 1: return {load<uint8_t>(address), 0};
    case 2: return {load<uint16_t>(address), 0};
    case 4: return {load<uint32_t>(address), 0};
    case 8: return {load<uint64_t>(address), 0};
    default: return load<Bits>(address);
  }
}

// Element `i` of those packed in `bits`, each of `size` bytes.
SAFEOPS_INLINE Bits element_of(const Bits& bits, int i, int size) {
  if (size == 16) return bits;
  const uint64_t word = i * size < 8 ? bits.low : bits.high;
  return {word >> (i * size % 8 * 8) & ~uint64_t{0} >> (64 - size * 8), 0};
}

template <class T>
struct Type {
  using type = T;
};

// Calls `body` with a Type of `size` bytes: all that a pure move needs to know of a dtype.
template <class Body>
void with_word(int64_t size, Body&& body) {
  switch (size) {
    case 1: return body(Type<uint8_t>{});
    case 2: return body(Type<uint16_t>{});
    case 4: return body(Type<uint32_t>{});
    case 8: return body(Type<uint64_t>{});
    default: return body(Type<Bits>{});
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace safeops
