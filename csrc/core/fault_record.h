// Exact accounts of offenders. Hot loops only keep a flag; once it is set, they read the same
// units again with the functions here.
#pragma once

#include <atomic>

#include "core/problem.h"

namespace safeops {

struct Offender {
  int64_t position;
  int64_t index;  // the index at that position, as it was passed
  Bits value;     // the non-finite element, if that is the fault
};

struct FaultRecord {
  int64_t count = 0;
  Offender first{INT64_MAX, 0, {0, 0}};
  int64_t lowest = INT64_MAX;
  int64_t highest = INT64_MIN;

  SAFEOPS_INLINE void add(const Offender& offender, int64_t times = 1) {
    merge({times, offender, offender.index, offender.index});
  }

  SAFEOPS_INLINE void merge(const FaultRecord& other) {
    count += other.count;
    if (other.first.position < first.position) first = other.first;
    if (other.lowest < lowest) lowest = other.lowest;
    if (other.highest > highest) highest = other.highest;
  }
};

// In order of rank: a call reports the first kind that it found.
// `x[i, j]` has several index tensors, and each is tallied apart.
inline constexpr int kMostSubscripts = 4;
enum FaultKind { kBadOffset, kBadIndex, kBadValue = kBadIndex + kMostSubscripts, kBadScale, kOverflow, kFaultKinds };

struct Fault {
  FaultKind kind;
  FaultRecord tally;
  uint64_t sequence_number = 0;  // orders faults in time
  uint64_t context = 0;          // names the launch: see Slot
  uint64_t repeats = 0;
};

inline uint64_t next_sequence_number() {
  static std::atomic<uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

SAFEOPS_INLINE void tally_index(const Problem& problem, int64_t unit, FaultRecord& tally) {
  const Offsets offsets = problem.locate(unit);
  const int64_t raw = problem.index.at(offsets.index);
  if (!problem.rule.offends(problem.rule.resolve(raw))) return;
  tally.add({problem.position(unit, offsets, 0), raw, {0, 0}}, problem.unit.elements);
}

// Looks at elements [begin, end) of one unit, on the side that the op reads.
SAFEOPS_INLINE void tally_values(const Problem& problem, int64_t unit, int64_t begin, int64_t end, FaultRecord& tally) {
  const Offsets offsets = problem.locate(unit);
  int64_t raw = problem.index.at(offsets.index);
  const int64_t index = problem.rule.resolve(raw);
  if (!problem.rule.selects(index)) return;
  const char* values = problem.reads_table ? problem.table + offsets.table + index * problem.indexed_stride
                                           : problem.dense + offsets.dense;
  if (problem.shared.numbers) {  // then an offender comes with the number of its row
    if ((raw = problem.shared.number(unit)) < 0) return;
    values += raw * problem.shared.stride;
  }
  const int64_t stride = problem.reads_table ? problem.unit.stride.table : problem.unit.stride.dense;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
  for (int64_t element = begin; element < end; ++element) {
    const Bits value = load_bits(values + element * stride, problem.element_size);
    if (problem.finite.rejects(value)) tally.add({problem.position(unit, offsets, element), raw, value});
  }
}

}  // namespace safeops
