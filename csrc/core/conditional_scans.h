// Tasks that check values which another tensor may excuse.
#pragma once

#include "core/fault_record.h"
#include "core/job.h"

namespace safeops {

// One value that matters only if something uses it: that of a masked fill, or a loss, whose mean over no labels is
// NaN. A finite value costs each item one load.
struct UsedScalar {
  int64_t items;
  const char* value;
  int value_size;
  MagnitudeTest finite;
  const char* users;  // contiguous, of one byte or eight
  int user_size;
  int64_t user_count;
  int64_t unused;  // what a user holds if it is none

  SAFEOPS_INLINE unsigned run(int64_t) const {
    return unsigned{finite.rejects(load_bits(value, value_size))} << kBadValue;
  }

  // Only whether there is an offender means anything, and not its position or count.
  SAFEOPS_INLINE void tally(FaultKind, int64_t item, FaultRecord& tally) const {
    for (int64_t user = item; user < user_count; user += items) {
      if (static_cast<int64_t>(load_bits(users + user * user_size, user_size).low) == unused) continue;
      return tally.add({item, 0, load_bits(value, value_size)});
    }
  }
};

// Results that are not finite, though what each came from was. Both tensors are contiguous.
struct FreshFaults {
  struct Values {
    const char* data;
    int size;
    MagnitudeTest finite;

    SAFEOPS_INLINE Bits at(int64_t item) const { return load_bits(data + item * size, size); }
  };

  int64_t items;
  Values results, given;

  SAFEOPS_INLINE unsigned run(int64_t item) const {
    return unsigned{results.finite.rejects(results.at(item)) && !given.finite.rejects(given.at(item))} << kBadValue;
  }
  SAFEOPS_INLINE void tally(FaultKind, int64_t item, FaultRecord& tally) const {
    if (run(item)) tally.add({item, 0, results.at(item)});
  }
};

}  // namespace safeops
