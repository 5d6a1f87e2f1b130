// What the CPU and CUDA bag kernels share.
#pragma once

#include "core/fault_record.h"
#include "core/job.h"

namespace safeops {

// Exact offenders of one kind among the ids of one bag, in columns [begin, end).
SAFEOPS_INLINE void tally_bag(const Problem& rows, const Bags& bags, FaultKind kind, int64_t bag, int64_t begin,
                              int64_t end, FaultRecord& tally) {
  const int64_t last = bags.begin(bag + 1);
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
  for (int64_t id = bags.begin(bag); id < last; ++id) {
    if (kind == kBadValue) tally_values(rows, id, begin, end, tally);
    if (begin != 0) continue;  // the rest count once for each id, not for each column
    if (kind == kBadIndex) tally_index(rows, id, tally);
    if (kind == kBadScale && bags.scales && rows.rule.selects(rows.index.at(rows.locate(id).index))) {
      const Bits scale = load_bits(bags.scales + id * rows.element_size, rows.element_size);
      if (rows.finite.rejects(scale)) tally.add({id, 0, scale});
    }
  }
}

SAFEOPS_INLINE void tally_offset(const Bags& bags, int64_t bag, FaultRecord& tally) {
  if (bags.offends(bag)) tally.add({bag, bags.offset(bag), {0, 0}});
}

// The task that gives each id the number of its bag, or -1 if it is in none. An item is a chunk of ids, and as large
// a share of the offsets.
struct BagNumbers {
  int64_t items;
  int64_t chunks;  // in each batch. Every batch has offsets of its own
  int64_t chunk_ids, chunk_offsets;
  Bags bags;
  IndexArray ids;  // contiguous. If there are any, one that `rule` does not select is in no bag
  IndexRule rule;
  bool reports;
  char* numbers;  // contiguous int64

  SAFEOPS_INLINE Bags bags_of(int64_t batch) const {
    Bags own = bags;
    own.offsets.data += batch * bags.offset_count * (bags.offsets.is_64_bit ? 8 : 4);
    return own;
  }

  template <class Body>
  SAFEOPS_INLINE void for_each_bad_offset(int64_t item, const Body& body) const {
    const int64_t batch = item / chunks, first = (item - batch * chunks) * chunk_offsets;
    const Bags own = bags_of(batch);
    for (int64_t bag = first; bag < first + chunk_offsets && bag < own.offset_count; ++bag) {
      if (own.offends(bag)) body(Offender{batch * own.offset_count + bag, own.offset(bag), {0, 0}});
    }
  }

  SAFEOPS_INLINE unsigned run(int64_t item) const {
    const int64_t batch = item / chunks, first = (item - batch * chunks) * chunk_ids;
    const Bags own = bags_of(batch);
    const IndexArray own_ids = ids;
    char* const out = numbers + 8 * batch * own.ids;
    const int64_t last = first + chunk_ids < own.ids ? first + chunk_ids : own.ids;
    int64_t next = 0;  // the first offset past the id
    for (int64_t id = first; id < last;) {
      // Most often that is the next one. Otherwise search, since any number of bags may be empty.
      int64_t high = own.offset_count;
      if (next < high && own.offset(next + 1) > id) high = next + 1;
      while (next < high) {
        const int64_t middle = (next + high) / 2;
        own.offset(middle) > id ? high = middle : next = middle + 1;
      }
      const int64_t number = next <= own.count ? next - 1 : -1, end = own.offset(next) < last ? own.offset(next) : last;
      if (own_ids.data == nullptr) {
        for (; id < end; ++id) store<int64_t>(out + 8 * id, number);
      }
      for (; id < end; ++id) {
        const bool is_member = rule.selects(own_ids.at(id * (own_ids.is_64_bit ? 8 : 4)));
        store<int64_t>(out + 8 * id, is_member ? number : -1);
      }
    }
    unsigned suspected = 0;
    if (reports) for_each_bad_offset(item, [&](const Offender&) { suspected = 1u << kBadOffset; });
    return suspected;
  }

  SAFEOPS_INLINE void tally(FaultKind, int64_t item, FaultRecord& tally) const {
    for_each_bad_offset(item, [&](const Offender& offender) { tally.add(offender); });
  }
};

// The task that gives the gradient of each id's scale: its row of the table, dotted with the gradient of its bag.
struct BagDots {
  int64_t items;
  Dtype dtype;
  int64_t columns;
  IndexArray ids;       // contiguous, and each valid if its bag's number is
  const char* numbers;  // from BagNumbers
  const char* table;
  int64_t row_stride, column_stride;
  const char* grad;  // contiguous
  char* dots;

  template <class T>
  SAFEOPS_INLINE void run_as(int64_t item) const {
    constexpr int kLanes = 8;  // independent sums, which a CPU keeps in one vector
    Wide<T> sums[kLanes] = {};
    if (const int64_t bag = load<int64_t>(numbers + 8 * item); bag >= 0) {
      const char* const row = table + ids.at(item * (ids.is_64_bit ? 8 : 4)) * row_stride;
      const char* const of_bag = grad + bag * columns * sizeof(T);
      const auto product = [&](int64_t column, int64_t stride) {
        return widen(load<T>(row + column * stride)) * widen(load<T>(of_bag + column * sizeof(T)));
      };
      int64_t column = 0;
      for (; column_stride == sizeof(T) && column + kLanes <= columns; column += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) sums[lane] += product(column + lane, sizeof(T));
      }
      for (; column < columns; ++column) sums[0] += product(column, column_stride);
    }
    for (int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
    store(dots + item * sizeof(T), narrow<T>(sums[0]));
  }

  SAFEOPS_INLINE unsigned run(int64_t item) const {
    switch (dtype) {
      case Dtype::kHalf: run_as<Half>(item); break;
      case Dtype::kBFloat16: run_as<BFloat16>(item); break;
      case Dtype::kFloat: run_as<float>(item); break;
      default: run_as<double>(item);
    }
    return 0;
  }

  SAFEOPS_INLINE void tally(FaultKind, int64_t, FaultRecord&) const {}
};

}  // namespace safeops
