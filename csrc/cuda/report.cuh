// The device side of Note [How a fault travels].
#pragma once

#include "core/job.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffffu;

// The same for every thread: the scan has ended, and this launch adds only overflows.
__device__ __forceinline__ bool scan_faulted(const Sink& sink) {
  return sink.follows_scan && (sink.record->tallies[kBadIndex].count | sink.record->tallies[kBadValue].count) != 0;
}

__device__ __forceinline__ void commit(const Sink& sink, Offence offence, const Tally& tally) {
  Record& record = *sink.record;
  const Word stamp = sink.ticket + (sink.is_captured ? record.replays << kPositionBits : 0);
  const Word owner = atomicCAS(&record.owner, Word{0}, stamp);
  if (owner == 0) {
    record.ticket = sink.ticket;
    record.context = sink.context;
  }
  if (owner == 0 || owner == stamp) {
    PackedTally& packed = record.tallies[offence];
    const Word rank = ~static_cast<Word>(tally.first.position) << kSliceBits;
    // Rolled up, because every kernel is given the registers of its hungriest path.
#pragma unroll 1
    for (int word = 0; word < kOffenderWords; ++word) {
      const Word bits = word == 0 ? tally.first.index : word == 1 ? tally.first.value.low : tally.first.value.high;
#pragma unroll 1
      for (int slice = 0; slice < kSlicesPerWord; ++slice) {
        atomicMax(&packed.slices[word][slice], rank | (bits >> (slice * kSliceBits) & kSliceMask));
      }
    }
    atomicAdd(&packed.count, static_cast<Word>(tally.count));
    atomicMax(&packed.inverted_lowest, ~unsigned_order(tally.lowest));
    atomicMax(&packed.highest, unsigned_order(tally.highest));
  } else if (atomicExch(&record.last_repeat[sink.stream_lane], stamp) != stamp) {
    // A stream runs one launch at a time, so one warp of each launch gets here.
    atomicAdd(&record.repeats, Word{1});
  }
  *sink.bell = 1;
}

// Every lane of the warp must call this. `recount(tally)` tallies the calling thread's own units.
template <class Recount>
__device__ __forceinline__ void report(const Sink& sink, Offence offence, bool is_suspect, const Recount& recount) {
  if (!__any_sync(kWholeWarp, is_suspect)) return;
  Tally tally;
  if (is_suspect) recount(tally);
  int64_t first = tally.first.position;
#pragma unroll 1
  for (int distance = 16; distance > 0; distance /= 2) {
    const auto other = [&](int64_t own) -> int64_t {
      return __shfl_xor_sync(kWholeWarp, static_cast<long long>(own), distance);
    };
    const int64_t position = other(first), lowest = other(tally.lowest), highest = other(tally.highest);
    tally.count += other(tally.count);
    first = position < first ? position : first;
    tally.lowest = lowest < tally.lowest ? lowest : tally.lowest;
    tally.highest = highest > tally.highest ? highest : tally.highest;
  }
  // No two lanes own the same position, so this is one lane.
  if (tally.count > 0 && tally.first.position == first) commit(sink, offence, tally);
}

// An overflow cannot be found again by a second walk, so its thread reports it at once.
// `before` and `after` hold `count` contiguous elements of the table.
__device__ __forceinline__ void report_overflows(const Problem& problem, const TableOrder& order, const Sink& sink,
                                                 int64_t offset, Bits before, Bits after, int count) {
  Tally tally;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int size = problem.element_size;
    const Bits result = element_of(after, i, size);
    if (overflowed(problem.finite, element_of(before, i, size), result)) {
      tally.add({order.position_of(offset + i * size), 0, result});
    }
  }
  if (tally.count > 0) commit(sink, kOverflow, tally);
}

}  // namespace safeops::cuda
