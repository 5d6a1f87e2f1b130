// The two loops that the CPU kernels run. Each reads an index once, and uses what it tested.
//
// Both call visitor.visit(table, dense, index) for each unit that the share selects, and return
// visitor.findings(); walk_rows gives 0 for the index. The visitor is a local copy, so that its state stays in
// registers.
#pragma once

#include "cpu/shares.h"

namespace safeops::cpu {

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kCachedBytes = 256 << 10;  // a smaller table gains nothing from prefetching
inline constexpr int64_t kPrefetchedBytes = 512;    // of a row: by then the hardware has caught on
inline constexpr int64_t kBytesInFlight = 4096;

// Takes an integer, since the address may be outside the tensor.
inline void prefetch(const char* base, int64_t offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
  asm volatile("");  // GCC otherwise drops a function or a loop that does nothing but prefetch
}

inline void prefetch_row(const char* row, int64_t bytes) {
  bytes = std::min(bytes, kPrefetchedBytes);
  for (int64_t line = 0; line < bytes; line += kLineBytes) prefetch(row, line);
  if (bytes % kLineBytes != 0 && kLineBytes % bytes != 0) prefetch(row, bytes - 1);  // it may straddle one more
}

// How far ahead to prefetch rows of this size.
inline int64_t rows_ahead(int64_t bytes) {
  return kBytesInFlight / std::clamp(bytes, 2 * kLineBytes, kPrefetchedBytes);
}

struct Line {
  const char* index;
  char* table;
  char* dense;
  Offsets stride;
  int64_t length;

  void step() {
    index += stride.index;
    table += stride.table;
    dense += stride.dense;
  }
};

// Calls body(line) for each stretch of the innermost axis in the share.
template <class Body>
inline void for_each_line(const Share& share, const Body& body) {
  static constexpr int64_t kZero = 0;
  const Problem& problem = share.problem;
  const char* indices = problem.index.data ? problem.index.data : reinterpret_cast<const char*>(&kZero);
  const Axis& inner = problem.axes[0];
  for (int64_t unit = share.begin; unit < share.end;) {
    const int64_t length = std::min(inner.size - (unit == share.begin ? unit % inner.size : 0), share.end - unit);
    const Offsets at = problem.locate(unit);
    body(Line{indices + at.index, problem.table + at.table, problem.dense + at.dense, inner.stride, length});
    unit += length;
  }
}

template <class Body>
inline void with_index_type(const Problem& problem, const Body& body) {
  problem.index.is_64_bit ? body(Type<int64_t>{}) : body(Type<int32_t>{});
}

// For units that are too small to prefetch one by one. It also calls visitor.skip(dense) for each
// unit that selects nothing. The share has no owners.
template <class Visitor>
__attribute__((flatten)) inline Findings walk_elements(const Share& share, const Visitor& initial) {
  constexpr int64_t kStretch = 64;
  Visitor visitor = initial;
  const Problem& problem = share.problem;
  const IndexRule rule = problem.rule;
  const int64_t indexed_stride = problem.indexed_stride;
  // An index below this needs no other test.
  const uint64_t plain = rule.low != 0 ? 0 : rule.contains(rule.skipped) ? rule.skipped : rule.size;
  // Where a line jumps about in one row of the table, it fetches the next line's row as it goes.
  const int64_t row_bytes = rule.size * indexed_stride, length = problem.axes[0].size;
  const bool has_rows = problem.rank > 1 && problem.axes[0].stride.table == 0 &&
                        row_bytes <= std::min(kCachedBytes, length * kLineBytes / 2);
  const int64_t fetch_bytes = has_rows ? ceil_div(row_bytes * kStretch, length * kLineBytes) * kLineBytes : 0;

  bool bad_index = false;
  for_each_line(share, [&](Line line) {
    int64_t fetched = has_rows ? problem.axes[1].stride.table : 0;
    const auto run = [&](int64_t count, auto index_type) {
#pragma GCC unroll 2
      for (; count > 0; --count, line.step()) {
        int64_t index = load<typename decltype(index_type)::type>(line.index);
        if (__builtin_expect(static_cast<uint64_t>(index) >= plain, false) &&
            !rule.selects(index = rule.resolve(index))) {
          bad_index |= rule.offends(index);
          visitor.skip(line.dense);
        } else {
          visitor.visit(line.table + index * indexed_stride, line.dense, index);
        }
      }
    };
    for (int64_t left = line.length, count; left > 0; left -= count) {
      for (const int64_t end = fetched + fetch_bytes; fetched < end; fetched += kLineBytes)
        prefetch(line.table, fetched);
      count = has_rows ? std::min(left, kStretch) : left;
      with_index_type(problem, [&](auto index_type) { run(count, index_type); });
    }
  });
  Findings findings = visitor.findings();
  findings.bad_index = bad_index;
  return findings;
}

// For rows, and for any share with owners. It picks out a batch without a branch on the index, which
// would be mispredicted half the time, and so knows what to prefetch. With kSkips, as walk_elements.
template <bool kSkips, class Visitor>
__attribute__((flatten)) inline Findings walk_rows(const Share& share, const Visitor& initial) {
  constexpr int64_t kBatch = 256, kMostAhead = kBytesInFlight / (2 * kLineBytes);
  struct {
    char* table;
    char* dense;
  } picked[2 * kBatch + kMostAhead];
  Visitor visitor = initial;
  const Problem& problem = share.problem;
  const IndexRule rule = problem.rule;
  const Owners* const owners = share.owners;
  const int64_t indexed_stride = problem.indexed_stride, task = share.task;
  const int64_t table_bytes = problem.unit.elements * std::max<int64_t>(problem.unit.stride.table, 1);
  const int64_t dense_bytes = problem.unit.elements * std::max<int64_t>(problem.unit.stride.dense, 1);
  const int64_t ahead = rows_ahead(std::max(table_bytes, dense_bytes));
  const bool fetches_table = Visitor::kUsesTable && (problem.rank > 1 || rule.size > kCachedBytes / table_bytes);
  const bool fetches_dense =
      Visitor::kUsesTable && owners != nullptr;  // otherwise it is a stream, which the hardware sees

  int64_t count = 0;
  const auto visit_all_but = [&](int64_t kept) {
    for (int64_t i = 0; i < count - kept; ++i) {
      if (i + ahead < count) {
        if (fetches_table) prefetch_row(picked[i + ahead].table, table_bytes);
        if (fetches_dense) prefetch_row(picked[i + ahead].dense, dense_bytes);
      }
      visitor.visit(picked[i].table, picked[i].dense, 0);
    }
    std::copy_n(picked + count - kept, kept, picked);
    count = kept;
  };

  bool bad_index = false;
  int64_t unpicked = share.end - share.begin;
  for_each_line(share, [&](Line line) {
    const auto pick = [&](int64_t units, auto index_type) {
      for (; units > 0; --units, line.step()) {
        const int64_t index = rule.resolve(load<typename decltype(index_type)::type>(line.index));
        if (__builtin_expect(!rule.selects(index), false)) {
          bad_index |= rule.offends(index);
          if constexpr (kSkips) visitor.skip(line.dense);
          continue;
        }
        picked[count] = {line.table + index * indexed_stride, line.dense};
        count += kSkips || !owners || owners->of_bucket[index >> owners->shift] == task;
      }
    };
    for (int64_t left = line.length; left > 0; left -= kBatch) {
      const int64_t units = std::min(left, kBatch);
      with_index_type(problem, [&](auto index_type) { pick(units, index_type); });
      unpicked -= units;
      if (count >= kBatch || unpicked == 0) visit_all_but(unpicked == 0 ? 0 : ahead);
    }
  });
  Findings findings = visitor.findings();
  findings.bad_index = bad_index;
  return findings;
}

}  // namespace safeops::cpu
