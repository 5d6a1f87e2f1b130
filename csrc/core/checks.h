// The bounds test and the finiteness test. Every kernel, on either device, uses these two.
#pragma once

#include "core/numbers.h"

namespace safeops {

// `offends` and `selects` take an index that has been through `resolve`.
struct IndexRule {
  int64_t size;                  // of the indexed dimension
  int64_t skipped = -1;          // moves nothing: a padding row, or an ignored label
  bool excuses_skipped = false;  // even if it is out of range
  int64_t wrap = 0;              // added to a negative index: `size`, where those count from the end
  int64_t low = 0;               // the first valid index

  SAFEOPS_INLINE int64_t resolve(int64_t raw) const { return static_cast<uint64_t>(raw + (raw < 0 ? wrap : 0)) - low; }
  SAFEOPS_INLINE bool contains(int64_t index) const {
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
  }
  SAFEOPS_INLINE bool offends(int64_t index) const {
    return !contains(index) & !(excuses_skipped & (index == skipped));
  }
  SAFEOPS_INLINE bool selects(int64_t index) const { return contains(index) && index != skipped; }
};

// Asks whether any float packed in a 64-bit word has a magnitude at or above a threshold.
//
// Floats order like their bit patterns, with infinity above the finite ones and NaN above that.
// Clearing each sign and adding (sign bit - threshold) carries into the sign exactly where the
// threshold is reached, and never beyond it. So one instantiation serves every dtype, and a hot
// loop pays three integer operations a word: `seen |= marks(word)`, then `fails(seen)` at the end.
// All zeros is the test that nothing fails.
struct MagnitudeTest {
  uint64_t magnitudes;
  uint64_t bias;

  template <class Word>  // uint64_t, or a vector of them
  SAFEOPS_INLINE void mark(const Word& word, Word& seen) const {
    seen |= (word & magnitudes) + bias;
  }
  template <class T>
  SAFEOPS_INLINE uint64_t marks(const T& values) const {
    const Bits bits = bits_of(values);
    uint64_t seen = 0;
    mark(bits.low, seen);
    if constexpr (sizeof(T) > 8) mark(bits.high, seen);
    return seen;
  }
  SAFEOPS_INLINE bool fails(uint64_t seen) const { return (seen & ~magnitudes) != 0; }
  template <class T>
  SAFEOPS_INLINE bool rejects(const T& values) const {
    return fails(marks(values));
  }
  SAFEOPS_INLINE bool enabled() const { return magnitudes != 0; }
};

enum class Finite { kOff, kNan, kAll };

struct FloatFormat {
  int bits;  // of one real component; 0 for a dtype that holds no floats
  int mantissa_bits;

  uint64_t sign() const { return uint64_t{1} << (bits - 1); }
  uint64_t infinity() const { return sign() - (uint64_t{1} << mantissa_bits); }

  MagnitudeTest at_least(uint64_t threshold) const {
    const uint64_t in_every_lane = ~uint64_t{0} / (sign() - 1 + sign());
    return {(sign() - 1) * in_every_lane, (sign() - threshold) * in_every_lane};
  }
};

inline FloatFormat float_format(Dtype dtype) {
  switch (dtype) {
    case Dtype::kHalf:
    case Dtype::kComplexHalf: return {16, 10};
    case Dtype::kBFloat16: return {16, 7};
    case Dtype::kFloat:
    case Dtype::kComplexFloat: return {32, 23};
    case Dtype::kDouble:
    case Dtype::kComplexDouble: return {64, 52};
    case Dtype::kFloat8E5M2: return {8, 2};
    case Dtype::kFloat8E4M3: return {8, 3};
    default: return {0, 0};
  }
}

inline MagnitudeTest finite_test(Dtype dtype, Finite finite) {
  const FloatFormat format = float_format(dtype);
  if (finite == Finite::kOff || format.bits == 0) return {};
  if (dtype == Dtype::kFloat8E4M3) return format.at_least(0x7f);  // one NaN and no infinity
  return format.at_least(format.infinity() + (finite == Finite::kNan));
}

// Rejects the addends that could push a finite value to infinity: those of at least half the last
// place of the largest finite value (16 in float16, 2^103 in float32).
inline MagnitudeTest huge_addend_test(Dtype dtype) {
  const FloatFormat format = float_format(dtype);
  if (format.bits == 0) return {};
  return format.at_least(format.infinity() - (uint64_t(format.mantissa_bits + 2) << format.mantissa_bits));
}

}  // namespace safeops
