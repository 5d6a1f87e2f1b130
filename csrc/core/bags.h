// What the CPU and CUDA bag kernels share.
#pragma once

#include "core/job.h"
#include "core/tally.h"

namespace safeops {

// Exact offenders of one kind among the ids of one bag, in columns [begin, end).
SAFEOPS_INLINE void tally_bag(const Problem& rows, const Bags& bags, Offence offence, int64_t bag, int64_t begin,
                              int64_t end, Tally& tally) {
  const int64_t last = bags.begin(bag + 1);
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
  for (int64_t id = bags.begin(bag); id < last; ++id) {
    if (offence == kBadValue) tally_values(rows, id, begin, end, tally);
    if (begin != 0) continue;  // the rest count once for each id, not for each column
    if (offence == kBadIndex) tally_index(rows, id, tally);
    if (offence == kBadScale && bags.scales && rows.rule.selects(rows.index.at(rows.locate(id).index))) {
      const Bits scale = load_bits(bags.scales + id * rows.element_size, rows.element_size);
      if (rows.finite.rejects(scale)) tally.add({id, 0, scale});
    }
  }
}

SAFEOPS_INLINE void tally_offset(const Bags& bags, int64_t bag, Tally& tally) {
  if (bags.offends(bag)) tally.add({bag, bags.offset(bag), {0, 0}});
}

}  // namespace safeops
