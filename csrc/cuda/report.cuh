// The device side of Note [How a fault travels].
#pragma once

#include "core/job.h"
#include "cuda/primitives.cuh"

namespace safeops::cuda {

// Every thread of the block must call this. The scan has ended, and this launch should add only
// overflows; the vote keeps the block together even if its inputs change under it.
__device__ __forceinline__ bool scan_faulted(const Sink& sink) {
  if (!sink.follows_scan) return false;
  return __syncthreads_or(threadIdx.x <= kBadValue && sink.record->tallies[threadIdx.x].count != 0);
}

__device__ __forceinline__ void raise_to(Word* field, Word value) {
  if (peek(field) < value) atomicMax(field, value);
}

__device__ __forceinline__ void commit(const Sink& sink, FaultKind kind, const FaultRecord& tally) {
  Record& record = *sink.record;
  const Word stamp = sink.sequence_number + (sink.is_captured ? record.replays << kPositionBits : 0);
  Word owner = peek(&record.owner);
  if (owner == 0) owner = atomicCAS(&record.owner, Word{0}, stamp);
  if (owner == 0) {
    record.sequence_number = sink.sequence_number;
    record.context = sink.context;
    *sink.host_flag = 1;
  }
  if (owner == 0 || owner == stamp) {
    PackedFaultRecord& packed = record.tallies[kind];
    const Word rank = ~static_cast<Word>(tally.first.position) << kSliceBits;
    // Whoever put an earlier position in the first word goes on to write all of them.
    const int words = peek(&packed.slices[0][0]) > (rank | kSliceMask) ? 0 : kOffenderWords;
    // Rolled up, because every kernel is given the registers of its hungriest path.
#pragma unroll 1
    for (int word = 0; word < words; ++word) {
      const Word bits = word == 0 ? tally.first.index : word == 1 ? tally.first.value.low : tally.first.value.high;
#pragma unroll 1
      for (int slice = 0; slice < kSlicesPerWord; ++slice) {
        atomicMax(&packed.slices[word][slice], rank | (bits >> (slice * kSliceBits) & kSliceMask));
      }
    }
    atomicAdd(&packed.count, static_cast<Word>(tally.count));
    raise_to(&packed.inverted_lowest, ~unsigned_order(tally.lowest));
    raise_to(&packed.highest, unsigned_order(tally.highest));
  } else if (atomicExch(&record.last_repeat[sink.stream_lane], stamp) != stamp) {
    // A stream runs one launch at a time, so one thread of each launch gets here.
    atomicAdd(&record.repeats, Word{1});
    *sink.host_flag = 1;
  }
}

// A FaultRecord without its offender, which stays with the thread that found it.
struct Summary {
  int64_t count, first, lowest, highest;

  __device__ __forceinline__ void merge(const Summary& other) {
    count += other.count;
    first = other.first < first ? other.first : first;
    lowest = other.lowest < lowest ? other.lowest : lowest;
    highest = other.highest > highest ? other.highest : highest;
  }
};

// Every thread of the block must call this, and there must be a barrier between two calls.
static __device__ __forceinline__ Summary across_block(Summary summary) {
  __shared__ Summary of_warps[kThreads / kLanes];
  const int farthest = __any_sync(kWholeWarp, summary.count > 0) ? kLanes / 2 : 0;
#pragma unroll 1
  for (int distance = farthest; distance > 0; distance /= 2) summary.merge(from_lane(summary, own_lane() ^ distance));
  if (own_lane() == 0) of_warps[threadIdx.x / kLanes] = summary;
  __syncthreads();  // every warp's summary is written before any is read
  summary = of_warps[0];
#pragma unroll 1
  for (int warp = 1; warp < kThreads / kLanes; ++warp) summary.merge(of_warps[warp]);
  return summary;
}

// Every thread of the block must call this. If any is suspect, each calls `recount(tally)` on its own units.
template <class Recount>
__device__ __forceinline__ void report(const Sink& sink, FaultKind kind, bool is_suspect, const Recount& recount) {
  if (!__syncthreads_or(is_suspect)) return;
  FaultRecord tally;
  recount(tally);
  const Summary all = across_block({tally.count, tally.first.position, tally.lowest, tally.highest});
  // No two threads own the same position, so this is one thread.
  if (all.count > 0 && tally.first.position == all.first) {
    commit(sink, kind, {all.count, tally.first, all.lowest, all.highest});
  }
}

// An overflow cannot be found again by a second pass, so its thread reports it at once.
// `before` and `after` hold `count` contiguous elements of the table.
__device__ __forceinline__ void report_overflows(const Problem& problem, const TableOrder& order, const Sink& sink,
                                                 int64_t offset, Bits before, Bits after, int count) {
  FaultRecord tally;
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
