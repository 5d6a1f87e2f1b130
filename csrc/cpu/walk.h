// The loop that every CPU kernel runs, and how it is shared among threads.
#pragma once

#include <mutex>

#include "core/layout.h"
#include "core/tally.h"
#include "cpu/platform.h"

namespace safeops::cpu {

// What a hot loop knows. A set flag is only a reason to look again.
struct Findings {
  bool bad_index = false;
  bool bad_value = false;
  Tally overflow;
};

// One thread's work: units [begin, end), and of those only the ones with an index in [low, high).
struct Share {
  Problem problem;
  int64_t begin;
  int64_t end;
  int64_t low;
  int64_t high;
};

// For kernels that only read the table.
Share reader_share(const Problem& problem, int64_t task, int64_t tasks);
// For kernels that write it: no two shares reach the same element, so duplicates keep their order.
Share writer_share(const Problem& problem, int64_t task, int64_t tasks);
int64_t reader_tasks(const Problem& problem);
int64_t writer_tasks(const Problem& problem);

// Runs kernel(task) on each thread and merges what they found.
template <class Kernel>
Findings gather_findings(int64_t tasks, const Kernel& kernel) {
  Findings all;
  std::mutex mutex;
  parallel(tasks, [&](int64_t task) {
    const Findings own = kernel(task);
    const std::lock_guard lock(mutex);
    all.bad_index |= own.bad_index;
    all.bad_value |= own.bad_value;
    all.overflow.merge(own.overflow);
  });
  return all;
}

inline constexpr int64_t kUnitsAhead = 8;

inline void prefetch_row(const char* row, int64_t bytes) {
  // Past this the hardware prefetcher has caught on.
  constexpr int64_t kMostBytes = 512;
  for (int64_t line = 0; line < std::min(bytes, kMostBytes); line += 64) __builtin_prefetch(row + line);
}

// Calls visitor.visit(table, dense) for each unit that the share selects, and visitor.skip(dense)
// for the rest. The visitor is a local copy, so that its state stays in registers.
template <bool kPrefetchesTable, class Visitor>
inline Findings walk(const Share& share, const Visitor& initial) {
  Visitor visitor = initial;
  const Problem& problem = share.problem;
  const IndexArray indices = problem.index;
  const IndexRule rule = problem.rule;
  const Offsets stride = problem.axes[0].stride;
  const int64_t line_length = problem.axes[0].size, indexed_stride = problem.indexed_stride;
  const int64_t unit_bytes = problem.unit_bytes();
  const uint64_t low = share.low, span = share.high - share.low;
  char* const table = problem.table;
  char* const dense = problem.dense;
  bool bad_index = false;

  for (int64_t unit = share.begin; unit < share.end;) {
    int64_t left = std::min(line_length - (unit == share.begin ? unit % line_length : 0), share.end - unit);
    Offsets at = problem.locate(unit);
    unit += left;
    for (; left > 0; --left, at.advance(stride, 1)) {
      if (kPrefetchesTable && left > kUnitsAhead) {
        const int64_t ahead = indices.at(at.index + kUnitsAhead * stride.index);
        if (ahead - low < span) {
          prefetch_row(table + at.table + kUnitsAhead * stride.table + ahead * indexed_stride, unit_bytes);
        }
      }
      const int64_t index = indices.at(at.index);
      if (__builtin_expect(rule.selects(index) && index - low < span, true)) {
        visitor.visit(table + at.table + index * indexed_stride, dense + at.dense);
      } else {
        bad_index |= rule.offends(index);
        visitor.skip(dense + at.dense);
      }
    }
  }
  Findings findings = visitor.findings();
  findings.bad_index = bad_index;
  return findings;
}

}  // namespace safeops::cpu
