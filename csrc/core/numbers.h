// The dtypes that reductions compute in, and their arithmetic.
#pragma once

#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "core/bytes.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace safeops {

// Signed and unsigned integers share an entry: their sums and products wrap alike, and only the
// comparisons below are told which is which.
enum class Dtype {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kHalf,
  kBFloat16,
  kFloat,
  kDouble,
  kComplexHalf,
  kComplexFloat,
  kComplexDouble,
  kFloat8E5M2,
  kFloat8E4M3,
  kOpaque,  // moved, but neither reduced nor tested for finiteness
};

struct Bool {
  uint8_t bits;
};
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
template <class T>
struct Complex {
  T real;
  T imag;
};

// widen() gives the type that sums are kept in; narrow<T>() rounds back to nearest even.
// The host conversions select with masks, not branches, so that loops over them vectorise.

template <class T>
SAFEOPS_INLINE T widen(T value) {
  return value;
}

SAFEOPS_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

SAFEOPS_INLINE float widen(Half value) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t shifted = (value.bits & 0x7fffu) << 13;
  const uint32_t special = -uint32_t{shifted >= 0x0f800000u};
  const uint32_t subnormal = -uint32_t{shifted < 0x00800000u};
  // A subnormal is built as (2^-14 + x) - 2^-14, which holds under flush-to-zero too.
  const uint32_t rebased = shifted + 0x38000000u + (special & 0x38000000u) + (subnormal & 0x00800000u);
  const float magnitude = bit_cast<float>(rebased) - bit_cast<float>(subnormal & 0x38800000u);
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (value.bits & 0x8000u) << 16);
#endif
}

SAFEOPS_INLINE Complex<float> widen(Complex<Half> value) { return {widen(value.real), widen(value.imag)}; }

template <class T>
using Wide = decltype(widen(T{}));

template <class T>
SAFEOPS_INLINE T narrow(Wide<T> value) {
  return value;
}

template <>
SAFEOPS_INLINE BFloat16 narrow<BFloat16>(float value) {
#if defined(__CUDA_ARCH__)
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded)};
#endif
}

template <>
SAFEOPS_INLINE Half narrow<Half>(float value) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5f is the last place of a subnormal half, so the FPU does the rounding.
  const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t subnormal = -uint32_t{magnitude < 0x38800000u};
  const uint32_t finite = (tiny & subnormal) | (normal & ~subnormal);
  const uint32_t clamped = (finite < 0x7c00u ? finite : 0x7c00u) | (magnitude > 0x7f800000u ? 0x200u : 0);
  return {static_cast<uint16_t>(clamped | (bits >> 16 & 0x8000u))};
#endif
}

template <>
SAFEOPS_INLINE Complex<Half> narrow<Complex<Half>>(Complex<float> value) {
  return {narrow<Half>(value.real), narrow<Half>(value.imag)};
}

template <class T>
SAFEOPS_INLINE T add(T a, T b) {
  return static_cast<T>(a + b);
}
template <class T>
SAFEOPS_INLINE T multiply(T a, T b) {
  // uint16_t would be promoted to int, whose overflow is undefined.
  return static_cast<T>(static_cast<std::common_type_t<T, unsigned>>(a) * b);
}

SAFEOPS_INLINE Bool add(Bool a, Bool b) { return {static_cast<uint8_t>(a.bits || b.bits)}; }
SAFEOPS_INLINE Bool multiply(Bool a, Bool b) { return {static_cast<uint8_t>(a.bits && b.bits)}; }

template <class T>
SAFEOPS_INLINE Complex<T> add(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imag + b.imag};
}
template <class T>
SAFEOPS_INLINE Complex<T> multiply(Complex<T> a, Complex<T> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

template <class T>
SAFEOPS_INLINE T one(Type<T>) {
  return T{1};
}
template <class T>
SAFEOPS_INLINE Complex<T> one(Type<Complex<T>>) {
  return {1, 0};
}

// Flipping this bit makes unsigned comparison order signed values.
template <class T>
SAFEOPS_INLINE T sign_bit(bool is_signed) {
  return static_cast<T>(T{is_signed} << (8 * sizeof(T) - 1));
}

// The larger or the smaller; NaN if either is. Complex numbers have no order, and never get here.
template <class T>
SAFEOPS_INLINE T extreme(T a, T b, [[maybe_unused]] bool is_max, [[maybe_unused]] bool is_signed) {
  if constexpr (std::is_floating_point_v<T>) {
    return (is_max ? b > a : b < a) | (b != b) ? b : a;
  } else if constexpr (std::is_integral_v<T>) {
    return ((b ^ sign_bit<T>(is_signed)) > (a ^ sign_bit<T>(is_signed))) == is_max ? b : a;
  } else if constexpr (std::is_same_v<T, Bool>) {
    return is_max ? add(a, b) : multiply(a, b);
  } else {
    return add(a, b);
  }
}

template <class T>
SAFEOPS_INLINE T limit(Type<T>, [[maybe_unused]] bool is_highest, [[maybe_unused]] bool is_signed) {
  if constexpr (std::is_floating_point_v<T>) {
    return is_highest ? INFINITY : -INFINITY;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(-T{is_highest} ^ sign_bit<T>(is_signed));
  } else if constexpr (std::is_same_v<T, Bool>) {
    return {is_highest};
  } else {
    return {};
  }
}

constexpr bool is_ordered(Dtype dtype) { return dtype <= Dtype::kDouble; }
constexpr bool is_real_float(Dtype dtype) { return dtype >= Dtype::kHalf && dtype <= Dtype::kDouble; }
constexpr bool is_reducible(Dtype dtype) { return dtype <= Dtype::kComplexDouble; }

// The one place where a run-time dtype becomes a type.
template <class Body>
void with_number(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::kBool: return body(Type<Bool>{});
    case Dtype::kInt8: return body(Type<uint8_t>{});
    case Dtype::kInt16: return body(Type<uint16_t>{});
    case Dtype::kInt32: return body(Type<uint32_t>{});
    case Dtype::kInt64: return body(Type<uint64_t>{});
    case Dtype::kHalf: return body(Type<Half>{});
    case Dtype::kBFloat16: return body(Type<BFloat16>{});
    case Dtype::kFloat: return body(Type<float>{});
    case Dtype::kDouble: return body(Type<double>{});
    case Dtype::kComplexHalf: return body(Type<Complex<Half>>{});
    case Dtype::kComplexFloat: return body(Type<Complex<float>>{});
    case Dtype::kComplexDouble: return body(Type<Complex<double>>{});
    default: throw std::runtime_error("safeops: this dtype can be moved, but not summed or multiplied");
  }
}

}  // namespace safeops
