// Note [How a fault travels]
//
// A clean launch touches neither of the two places below, and needs no memset or copy.
//
// 1. A hot loop keeps a flag. After the loop the block votes. Only a flagged block reads its units
//    again to tally exactly, and reduces the tallies by shuffles and shared memory.
// 2. One thread claims a Record in device memory for its launch by compare-and-swap, and merges the
//    block's tally. Every field merges by atomicAdd or atomicMax from zero, so there is no lock and
//    order does not matter. To keep an offender with its position, each 24-bit slice of it sits
//    under the inverted position in a word of its own: the first position wins every word.
//    Fields only grow, so a block that reads a larger value there skips its atomic.
// 3. The thread that claimed the record sets a host flag, a word of mapped host memory that the host
//    polls with a plain load.
// 4. The flag may be set before the record is whole. So the host waits for the launch, and only then
//    copies the record and clears both. That wait orders everything; the device needs no fence.
//
// A record keeps the first launch that faults, and counts the later ones.
#pragma once

#include "core/fault_record.h"

namespace safeops::cuda {

using Word = unsigned long long;  // what CUDA's 64-bit atomics take

inline constexpr int kSliceBits = 64 - kPositionBits;
inline constexpr Word kSliceMask = (Word{1} << kSliceBits) - 1;
inline constexpr int kSlicesPerWord = 3;
inline constexpr int kOffenderWords = 3;
// Repeats are exact unless two streams with the same lane fault at one call site at the same time.
inline constexpr int kStreamLanes = 16;

// Maps int64 to uint64 in order.
SAFEOPS_INLINE Word unsigned_order(Word value) { return value ^ (Word{1} << 63); }

struct PackedFaultRecord {
  Word count;
  Word slices[kOffenderWords][kSlicesPerWord];
  Word inverted_lowest;
  Word highest;

  FaultRecord unpack() const {
    uint64_t words[kOffenderWords] = {};
    for (int word = 0; word < kOffenderWords; ++word) {
      for (int slice = 0; slice < kSlicesPerWord; ++slice) {
        words[word] |= (slices[word][slice] & kSliceMask) << (slice * kSliceBits);
      }
    }
    const auto position = static_cast<int64_t>(~slices[0][0] >> kSliceBits);
    return {static_cast<int64_t>(count),
            {position, static_cast<int64_t>(words[0]), {words[1], words[2]}},
            static_cast<int64_t>(unsigned_order(~inverted_lowest)),
            static_cast<int64_t>(unsigned_order(highest))};
  }
};

struct Record {
  Word owner;  // the stamp of the first launch that faulted, or 0
  Word sequence_number;
  Word context;
  Word repeats;
  Word last_repeat[kStreamLanes];
  Word replays;  // a graph repeats its sequence number, so a node ahead of the launch counts here
  PackedFaultRecord tallies[kFaultKinds];
};

// What a kernel needs in order to report.
struct Sink {
  Record* record;
  volatile unsigned* host_flag;
  Word sequence_number;
  Word context;
  int stream_lane;
  bool is_captured;
  bool follows_scan;  // the kernel must write nothing if a check before it faulted
};

}  // namespace safeops::cuda
