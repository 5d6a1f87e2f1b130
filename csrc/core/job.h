// What an op asks of a device.
#pragma once

#include <variant>

#include "core/problem.h"

namespace safeops {

// Those before kGather take the arguments of a scatter.
enum class Action {
  kScan,
  kAssign,
  kSum,
  kProduct,
  kMax,
  kMin,
  kFill,  // assigns the job's constant, and reads nothing of `dense`
  kGather,
  kSpread,  // a gather, through a formula
  kSanitize,
  kBag,
  kDivide,  // each row of a matrix by a count that is given
  kLoss,
  kTask,
};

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

// What each element that an index names is divided by, once its terms are in.
enum class Divisor { kNone, kTerms, kTermsAndSelf };

// Where each extreme was first found, as contiguous int64 in the shape of the results.
struct ArgExtremes {
  char* data;    // null if nobody asks
  int64_t none;  // for a NaN, and where no term won
  // For a scatter, whose tensors are then contiguous: the bytes of a step along the indexed dimension, and the steps.
  Divider by_step, by_length;

  SAFEOPS_INLINE int64_t of_term(int64_t dense_offset) const {
    const int64_t steps = by_step.divide(dense_offset);
    return steps - by_length.divide(steps) * none;
  }
};

// Runs of consecutive rows of a gather, each reduced to one row of a contiguous `dense`.
struct Bags {
  IndexArray offsets;  // contiguous
  int64_t offset_count;
  int64_t count;  // one less than that if the last offset only ends a bag
  int64_t ids;
  const char* scales;  // one for each id, contiguous; or null
  bool is_mean;
  bool may_start_late = false;  // as a CSR pointer may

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
    return raw < 0 || raw > ids || (bag == 0 ? raw != 0 && !may_start_late : raw < offset(bag - 1));
  }
};

// Combines each element of `first` with the value that it gathers. An index that selects nothing gives 0.
struct Spread {
  enum Formula { kDifference, kProduct, kQuotient, kEquality, kLessProduct };

  Formula formula;
  const char* first;   // laid out as `dense` is, which it may be
  const char* second;  // likewise. Only kLessProduct reads it

  template <class T>
  SAFEOPS_INLINE static T apply(Formula formula, T first, T second, T gathered) {
    switch (formula) {
      case kDifference: return narrow<T>(widen(first) - widen(gathered));
      case kProduct: return narrow<T>(widen(first) * widen(gathered));
      case kQuotient: return narrow<T>(widen(first) / widen(gathered));
      case kEquality: return narrow<T>(widen(first) == widen(gathered) ? 1 : 0);
      default: return narrow<T>(widen(first) - widen(second) * widen(gathered));
    }
  }

  static constexpr bool takes(Dtype dtype) { return is_real_float(dtype) && dtype != Dtype::kHalf; }
  template <class Body>
  static void with_type(Dtype dtype, const Body& body) {
    if (dtype == Dtype::kBFloat16) return body(Type<BFloat16>{});
    dtype == Dtype::kFloat ? body(Type<float>{}) : body(Type<double>{});
  }
};

// Note [Tasks]
//
// Work that is too light to deserve a kernel for each device is written once, as a task. Its `items` are independent.
// `run(item)` does one, and returns a bit for each FaultKind that it suspects; `tally(kind, item, tally)` then
// counts exactly, at positions that no other item has. The caller owns the task until the job has been launched.
struct Subscripts;
struct BagNumbers;
struct BagDots;
struct UsedScalar;
struct FreshFaults;
using Task = std::variant<const Subscripts*, const BagNumbers*, const BagDots*, const UsedScalar*, const FreshFaults*>;

struct Loss;

struct Job {
  Action action;
  Dtype dtype;
  bool scans_first;    // write nothing if an index or a value offends
  bool is_in_place;    // others may be updating the table, so an element that no index names must not be rewritten
  bool is_ordered;     // duplicates must combine in the same order in every run
  bool starts_afresh;  // an element that an index names forgets what it held
  Divisor divisor;
  Problem problem;  // of a task or a loss, it says little more than how many items there are, and what is checked
  Reduction reduction;
  Bits constant;
  ArgExtremes args;
  Bags bags;
  Spread spread;
  const Loss* loss;  // the caller's, like a task
  Task task;

  // What a division reads: the table, or a tensor that is laid out as it is.
  const char* dividends() const { return action == Action::kDivide ? problem.dense : problem.table; }
  bool is_empty() const { return action == Action::kBag ? bags.offset_count == 0 : problem.units == 0; }
};

}  // namespace safeops
