// What an op asks of a device.
#pragma once

#include "core/problem.h"

namespace safeops {

// Those before kGather take the arguments of a scatter.
enum class Action { kScan, kAssign, kSum, kProduct, kMax, kMin, kGather, kSanitize, kBag };

constexpr bool reduces(Action action) { return action >= Action::kSum && action <= Action::kMin; }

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
  Action action;
  bool is_signed;  // of an integer dtype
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
    if (action == Action::kSum) return add(a, b);
    if (action == Action::kProduct) return multiply(a, b);
    return extreme(a, b, action == Action::kMax, is_signed);
  }
  template <class W>
  SAFEOPS_INLINE W identity() const {
    if (action == Action::kSum) return W{};
    if (action == Action::kProduct) return one(Type<W>{});
    return limit(Type<W>{}, action == Action::kMin, is_signed);
  }
  bool is_plain_sum() const { return action == Action::kSum && !is_scaled; }
};

// What the destination held before is no fault; making it non-finite is.
template <class T>
SAFEOPS_INLINE bool overflowed(const MagnitudeTest& finite, T before, T after) {
  return finite.rejects(after) && !finite.rejects(before);
}

// Runs of consecutive rows of a gather, each reduced to one row of a contiguous `dense`.
struct Bags {
  IndexArray offsets;  // contiguous
  int64_t offset_count;
  int64_t count;  // one less than that if the last offset only ends a bag
  int64_t ids;
  const char* scales;  // one for each id, contiguous; or null
  bool is_mean;

  SAFEOPS_INLINE int64_t offset(int64_t bag) const {
    return bag < offset_count ? offsets.at(bag * (offsets.is_64_bit ? 8 : 4)) : ids;
  }
  // Safe whatever the offsets hold.
  SAFEOPS_INLINE int64_t begin(int64_t bag) const {
    const int64_t raw = offset(bag);
    return raw < 0 ? 0 : raw > ids ? ids : raw;
  }
  // Offsets start at 0, never decrease, and stay within the ids.
  SAFEOPS_INLINE bool offends(int64_t bag) const {
    const int64_t raw = offset(bag);
    return raw < 0 || raw > ids || (bag == 0 ? raw != 0 : raw < offset(bag - 1));
  }
};

struct Job {
  Action action;
  Dtype dtype;
  bool scans_first;  // write nothing if an index or a value offends
  bool is_in_place;  // others may be updating the table, so an element that no index names must not be rewritten
  bool is_ordered;   // duplicates must combine in the same order in every run
  Problem problem;
  Reduction reduction;
  Bags bags;

  bool is_empty() const { return action == Action::kBag ? bags.offset_count == 0 : problem.units == 0; }
};

}  // namespace safeops
