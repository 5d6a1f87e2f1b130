// What the bindings ask of a device.
#pragma once

#include "core/problem.h"

namespace safeops {

enum class Action { kScan, kAssign, kSum, kProduct, kGather };

// Turns a byte offset in the table back into a row-major position, to report an overflow.
struct TableOrder {
  int rank;
  struct {
    int64_t stride;  // descending
    int64_t weight;
    Divider by_stride;
  } axes[kMaxAxes];

  SAFEOPS_INLINE int64_t position_of(int64_t offset) const {
    int64_t position = 0;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t steps = axes[axis].by_stride.divide(offset);
      position += steps * axes[axis].weight;
      offset -= steps * axes[axis].stride;
    }
    return position;
  }
};

struct Reduction {
  bool is_product;
  bool is_scaled;
  Bits alpha;  // in the tensors' dtype
  TableOrder order;

  // What one element of `dense` contributes.
  template <class T>
  SAFEOPS_INLINE Wide<T> term(T value) const {
    return is_scaled ? multiply(widen(bit_cast<T>(alpha)), widen(value)) : widen(value);
  }
  template <class W>
  SAFEOPS_INLINE W combine(W a, W b) const {
    return is_product ? multiply(a, b) : add(a, b);
  }
  template <class W>
  SAFEOPS_INLINE W identity() const {
    return is_product ? one(Type<W>{}) : W{};
  }
};

// What the destination held before is no fault; making it non-finite is.
template <class T>
SAFEOPS_INLINE bool overflowed(const MagnitudeTest& finite, T before, T after) {
  return finite.rejects(after) && !finite.rejects(before);
}

struct Job {
  Action action;
  Dtype dtype;
  bool scans_first;  // write nothing if an index or a value offends
  bool is_ordered;   // duplicates must combine in the same order in every run
  Problem problem;
  Reduction reduction;
};

}  // namespace safeops
