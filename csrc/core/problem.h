// Note [One problem for every op]
//
// Each op iterates over a space of positions in row-major order. At each position it reads an index, and
// pairs an element of the `dense` tensor with one of the `table`, which the index shifts along one
// dimension. A gather copies table to dense; a scatter writes or reduces dense into table.
//
// Ops differ only in strides. `embedding`, `index_select` and an expanded `gather` all have an
// index stride of 0 on the innermost axis, so they all reach the row kernels, and no index is ever
// materialised. Axes are merged but never reordered: a position means the same to Python.
#pragma once

#include "core/checks.h"

namespace safeops {

// After merging. Stock CUDA kernels have the same limit.
inline constexpr int kMaxAxes = 25;
// A position shares a 64-bit word with a slice of the offender: see Note [How a fault travels].
inline constexpr int kPositionBits = 40;
inline constexpr int64_t kMaxPositions = int64_t{1} << kPositionBits;

// Division by a fixed divisor as a multiplication (Granlund and Montgomery), for 0 <= n < 2^63.
struct Divider {
  uint64_t multiplier;
  int shift;

  static Divider by(int64_t divisor) {
    int shift = 0;
    while ((int64_t{1} << shift) < divisor) ++shift;
    const __uint128_t excess = (uint64_t{1} << shift) - divisor;
    return {static_cast<uint64_t>((excess << 64) / divisor) + 1, shift};
  }

  SAFEOPS_INLINE int64_t divide(int64_t n) const {
#if defined(__CUDA_ARCH__)
    const uint64_t high = __umul64hi(n, multiplier);
#else
    const uint64_t high = static_cast<__uint128_t>(n) * multiplier >> 64;
#endif
    return static_cast<int64_t>((high + n) >> shift);
  }
};

// In bytes, and always 64 bits wide.
struct Offsets {
  int64_t index;
  int64_t table;
  int64_t dense;

  SAFEOPS_INLINE void advance(const Offsets& stride, int64_t steps) {
    index += stride.index * steps;
    table += stride.table * steps;
    dense += stride.dense * steps;
  }
};

struct Axis {
  int64_t size;
  Offsets stride;
  Divider divider;
};

struct IndexArray {
  const char* data;  // null stands for each offset itself: all zeros at stride 0, or a count at stride 1
  bool is_64_bit;

  SAFEOPS_INLINE int64_t at(int64_t offset) const {
    if (data == nullptr) return offset;
    return is_64_bit ? load<int64_t>(data + offset) : load<int32_t>(data + offset);
  }
};

// What a kernel handles at once: consecutive positions that share one index.
struct Unit {
  int64_t elements;
  Offsets stride;
};

// Many terms of a sum may share one row of `dense`, as the ids of a bag share its gradient. A unit is then a row.
struct SharedRows {
  const char* numbers;  // an int64 for each unit, which is negative if its term is zero; or null
  int64_t stride;
  const char* scales;  // one element for each unit, or null

  SAFEOPS_INLINE int64_t number(int64_t unit) const { return load<int64_t>(numbers + 8 * unit); }
};

struct Problem {
  IndexArray index;
  char* table;
  char* dense;
  int64_t indexed_stride;  // of the table, along the dimension that the index selects in
  int element_size;
  bool reads_table;
  // A scan of one tensor has no table. It goes in memory order, and keeps its row-major position
  // in the table's offsets.
  bool is_reordered;
  SharedRows shared;

  IndexRule rule;
  bool reports_indices;  // bad indices are skipped either way
  MagnitudeTest finite;

  Unit unit;
  int64_t units;
  int rank;             // at least 1
  Axis axes[kMaxAxes];  // innermost first, counted in units

  // The table offset is that of index 0.
  SAFEOPS_INLINE Offsets locate(int64_t unit_number) const {
    Offsets offsets{0, 0, 0};
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank - 1; ++axis) {
      const int64_t outer = axes[axis].divider.divide(unit_number);
      offsets.advance(axes[axis].stride, unit_number - outer * axes[axis].size);
      unit_number = outer;
    }
    offsets.advance(axes[rank - 1].stride, unit_number);
    return offsets;
  }

  SAFEOPS_INLINE int64_t position(int64_t unit_number, const Offsets& offsets, int64_t element) const {
    return is_reordered ? offsets.table + element * unit.stride.table : unit_number * unit.elements + element;
  }

  bool checks_anything() const { return reports_indices || finite.enabled(); }
  int64_t unit_bytes() const { return unit.elements * element_size; }
};

}  // namespace safeops
