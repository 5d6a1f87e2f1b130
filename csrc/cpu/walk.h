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
inline constexpr int64_t kCachedBytes = 256 << 10;  // a smaller table gains nothing from prefetching

// Only its start: by then the hardware prefetcher has caught on.
inline void prefetch_row(const char* row, int64_t bytes) {
  for (int64_t line = 0; line < std::min<int64_t>(bytes, 512); line += 64) __builtin_prefetch(row + line);
}

// Calls body(offsets, length) for each stretch of the innermost axis in the share.
template <class Body>
inline void for_each_line(const Share& share, const Body& body) {
  const int64_t size = share.problem.axes[0].size;
  for (int64_t unit = share.begin; unit < share.end;) {
    const int64_t length = std::min(size - (unit == share.begin ? unit % size : 0), share.end - unit);
    body(share.problem.locate(unit), length);
    unit += length;
  }
}

struct Line {
  const char* index;
  char* table;
  char* dense;
  Offsets stride;
  int64_t indexed_stride;
  int64_t wrap;
  int64_t length;
};

// Returns whether an index offended.
template <class Index, class Visitor, class Prefetch>
inline bool walk_line(Line line, const Share& share, Visitor& visitor, const Prefetch& prefetch) {
  // Counted from the share's lowest index, one test covers both its range and the table's.
  const IndexRule& whole = share.problem.rule;
  const auto skipped = static_cast<int64_t>(static_cast<uint64_t>(whole.skipped) - share.low);
  const IndexRule own{share.high - share.low, skipped, false, line.wrap, whole.low + share.low};
  line.table += share.low * line.indexed_stride;
  bool bad_index = false;
  for (; line.length > 0; --line.length) {
    prefetch(line, own, Type<Index>{});
    const int64_t index = own.resolve(load<Index>(line.index));
    if (__builtin_expect(own.selects(index), true)) {
      visitor.visit(line.table + index * line.indexed_stride, line.dense, index);
    } else {
      bad_index |= whole.offends(static_cast<uint64_t>(index) + share.low);
      visitor.skip(line.dense);
    }
    line.index += line.stride.index;
    line.table += line.stride.table;
    line.dense += line.stride.dense;
  }
  return bad_index;
}

// Calls visitor.visit(table, dense, index) for each unit that the share selects, and visitor.skip(dense)
// for the rest. The visitor is a local copy, so that its state stays in registers.
//
// kElementSize is that of a unit of one element, or 0. With it, the usual layout (a contiguous
// index along the table's last dimension) gets a loop with constant strides.
template <bool kPrefetchesRows, int64_t kElementSize = 0, class Visitor>
__attribute__((flatten)) inline Findings walk(const Share& share, const Visitor& initial) {
  Visitor visitor = initial;
  const Problem& problem = share.problem;
  const Axis& inner = problem.axes[0];
  const int64_t unit_bytes = problem.unit_bytes();
  const bool prefetches = kPrefetchesRows && problem.rule.size > kCachedBytes / unit_bytes;
  const auto prefetch = [=](const Line& line, const IndexRule& own, auto index_type) {
    if (!prefetches || line.length <= kUnitsAhead) return;
    const int64_t ahead =
        own.resolve(load<typename decltype(index_type)::type>(line.index + kUnitsAhead * line.stride.index));
    if (own.selects(ahead))
      prefetch_row(line.table + kUnitsAhead * line.stride.table + ahead * line.indexed_stride, unit_bytes);
  };
  const bool is_usual = kElementSize > 0 && problem.index.is_64_bit && inner.stride.index == 8 &&
                        inner.stride.table == 0 && inner.stride.dense == kElementSize &&
                        problem.indexed_stride == kElementSize && problem.rule.wrap == 0;

  static constexpr int64_t kZero = 0;
  const char* indices = problem.index.data ? problem.index.data : reinterpret_cast<const char*>(&kZero);

  bool bad_index = false;
  for_each_line(share, [&](const Offsets& at, int64_t length) {
    Line line{indices + at.index,
              problem.table + at.table,
              problem.dense + at.dense,
              inner.stride,
              problem.indexed_stride,
              problem.rule.wrap,
              length};
    if (is_usual) {
      line.stride = {8, 0, kElementSize};
      line.indexed_stride = kElementSize;
      line.wrap = 0;
      bad_index |= walk_line<int64_t>(line, share, visitor, prefetch);
    } else if (problem.index.is_64_bit) {
      bad_index |= walk_line<int64_t>(line, share, visitor, prefetch);
    } else {
      bad_index |= walk_line<int32_t>(line, share, visitor, prefetch);
    }
  });
  Findings findings = visitor.findings();
  findings.bad_index = bad_index;
  return findings;
}

}  // namespace safeops::cpu
