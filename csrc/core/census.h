// Counts the NaNs and the infinities of one tensor, for watch(). Of an element-wise op's result it also samples the
// operands, which are gone by the time that anyone knows whether they matter.
#pragma once

#include "core/layout.h"

namespace safeops {

enum NonFinite { kNan, kPlusInfinity, kMinusInfinity, kNonFiniteKinds };

inline constexpr int kMostOperands = 3;
inline constexpr int kMostCensusAxes = 12;

SAFEOPS_INLINE double number_at(const char* address, Dtype dtype) {
  switch (dtype) {
    case Dtype::kBool: return load<uint8_t>(address) != 0;
    case Dtype::kInt32: return load<int32_t>(address);
    case Dtype::kInt64: return static_cast<double>(load<int64_t>(address));
    case Dtype::kHalf: return widen(load<Half>(address));
    case Dtype::kBFloat16: return widen(load<BFloat16>(address));
    case Dtype::kFloat: return load<float>(address);
    case Dtype::kDouble: return load<double>(address);
    case Dtype::kFloat8E5M2: return widen(Half{static_cast<uint16_t>(load<uint8_t>(address) << 8)});
    default: return NAN;  // the only element of any other dtype that is ever read
  }
}

constexpr bool can_be_operand(Dtype dtype) {
  return dtype == Dtype::kBool || (dtype >= Dtype::kInt32 && dtype <= Dtype::kDouble);
}

// The words of a Census only grow from zero, so threads merge in any order: see Note [How a fault travels].
struct Census {
  using Word = unsigned long long;
  static constexpr int kSliceBits = 64 - kPositionBits, kSlices = 3;
  static constexpr Word kSliceMask = (Word{1} << kSliceBits) - 1;
  // Added to the position of a NaN that an operand held already, so that a new NaN is sampled if there is one.
  static constexpr int64_t kHandedDown = kMaxPositions / 2;

  struct Kind {
    Word count;
    Word inverted_first;
    Word operands[kMostOperands][kSlices];

    int64_t first() const { return static_cast<int64_t>(~inverted_first); }
    int64_t sampled() const { return static_cast<int64_t>(~operands[0][0] >> kSliceBits) % kHandedDown; }
    double operand(int number) const {
      Word bits = 0;
      for (int slice = 0; slice < kSlices; ++slice)
        bits |= (operands[number][slice] & kSliceMask) << slice * kSliceBits;
      return bit_cast<double>(bits);
    }
  } kinds[kNonFiniteKinds];

  bool is_clean() const { return kinds[0].count + kinds[1].count + kinds[2].count == 0; }
};

// It steps through the tensor in the order of memory. The operands of a complex tensor are its own two parts.
struct CensusJob {
  // Of each axis: the bytes to the next element, the row-major positions, and the bytes in each operand.
  enum Stride { kOwn, kPosition, kOperand };

  const char* data;
  Dtype dtype;
  int element_size;
  MagnitudeTest finite;
  bool is_dense, is_row_major, is_complex;
  int64_t elements;
  int operand_count;
  struct {
    const char* data;
    Dtype dtype;
  } operands[kMostOperands];
  int rank;  // at least 1
  struct {
    int64_t size;
    Divider divider;
    int64_t strides[kOperand + kMostOperands];
  } axes[kMostCensusAxes];  // innermost first

  SAFEOPS_INLINE int64_t offset(int64_t step, int stride) const {
    int64_t sum = 0;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank - 1; ++axis) {
      const int64_t outer = axes[axis].divider.divide(step);
      sum += (step - outer * axes[axis].size) * axes[axis].strides[stride];
      step = outer;
    }
    return sum + step * axes[rank - 1].strides[stride];
  }
  SAFEOPS_INLINE const char* element(int64_t step) const {
    return data + (is_dense ? step * element_size : offset(step, kOwn));
  }
  SAFEOPS_INLINE double operand(int number, int64_t step) const {
    return number_at(operands[number].data + offset(step, kOperand + number), operands[number].dtype);
  }
  SAFEOPS_INLINE bool has_nan_operand(int64_t step) const {
    bool has = false;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int number = 0; number < operand_count; ++number) {
      const double value = operand(number, step);
      has |= value != value;
    }
    return has;
  }
};

// What one thread has seen of one kind.
struct KindTally {
  int64_t count = 0, first = INT64_MAX;
  int64_t sample_key = INT64_MAX, sample_step = 0;

  SAFEOPS_INLINE void add(int64_t position, int64_t key, int64_t step) {
    ++count;
    if (position < first) first = position;
    if (key < sample_key) sample_key = key, sample_step = step;
  }

  // All but the count. `raise(word, value)` makes a word at least that value.
  template <class Raise>
  SAFEOPS_INLINE void merge_into(Census::Kind& kind, const CensusJob& job, const Raise& raise) const {
    using Word = Census::Word;
    if (count == 0) return;
    raise(kind.inverted_first, ~static_cast<Word>(first));
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int number = 0; number < job.operand_count; ++number) {
      const auto bits = bit_cast<Word>(job.operand(number, sample_step));
      for (int slice = 0; slice < Census::kSlices; ++slice) {
        raise(kind.operands[number][slice], ~static_cast<Word>(sample_key) << Census::kSliceBits |
                                                (bits >> slice * Census::kSliceBits & Census::kSliceMask));
      }
    }
  }
};

struct CensusTally {
  KindTally nan, plus, minus;

  SAFEOPS_INLINE void look(const CensusJob& job, int64_t step) {
    const char* const element = job.element(step);
    if (!job.finite.rejects(load_bits(element, job.element_size))) return;
    const double value = job.is_complex ? (job.has_nan_operand(step) ? NAN : INFINITY) : number_at(element, job.dtype);
    const int64_t position = job.is_row_major ? step : job.offset(step, CensusJob::kPosition);
    if (value > 0) return plus.add(position, position, step);
    if (value < 0) return minus.add(position, position, step);
    const bool is_new = position < nan.sample_key && !job.has_nan_operand(step);
    nan.add(position, is_new ? position : position + Census::kHandedDown, step);
  }
};

struct CensusOperand {
  View view;  // broadcasts to the shape of the values
  Dtype dtype;
};

// False if the tensor has too many elements, or too many dimensions that cannot be merged. It must not be empty.
SAFEOPS_API bool plan_census(const View& values, Dtype dtype, const CensusOperand* operands, int operand_count,
                             CensusJob& job);

}  // namespace safeops
