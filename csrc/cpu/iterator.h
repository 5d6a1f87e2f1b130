// The two loops that the CPU kernels run. Each reads an index once, and uses what it tested.
//
// Both call visitor.visit(table, dense, index) for each unit that the partition selects, and return
// visitor.flags(); iterate_owned gives 0 for the index. The visitor is a local copy, so that its state stays in
// registers.
#pragma once

#include "cpu/partition.h"

namespace safeops::cpu {

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kCachedBytes = 256 << 10;  // a smaller table gains nothing from prefetching
inline constexpr int64_t kPrefetchedBytes = 512;    // of a row: by then the hardware has caught on
inline constexpr int64_t kBytesInFlight = 4096;
inline constexpr int64_t kElementsAhead = 256;

// Into the second-level cache, which can wait for several times as many lines as the first.
// Takes an integer, since the address may be outside the tensor.
inline void prefetch(const char* base, uint64_t offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
  asm volatile("");  // GCC otherwise drops a function or a loop that does nothing but prefetch
}

class RowFetcher {
 public:
  explicit RowFetcher(int64_t row_bytes) {
    const int64_t bytes = std::min(row_bytes, kPrefetchedBytes);
    const bool may_straddle = bytes % kLineBytes != 0 && (bytes & (bytes - 1)) != 0;
    last_ = may_straddle ? bytes - 1 : (bytes - 1) / kLineBytes * kLineBytes;
  }
  void operator()(const char* base, uint64_t offset = 0) const {
    for (int64_t line = 0; line < last_; line += kLineBytes) prefetch(base, offset + line);
    prefetch(base, offset + last_);
  }

 private:
  int64_t last_;
};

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

// Calls body(line) for each stretch of the innermost axis in the partition.
template <class Body>
inline void for_each_line(const Partition& partition, const Body& body) {
  static constexpr int64_t kZero = 0;
  const Problem& problem = partition.problem;
  const char* indices = problem.index.data ? problem.index.data : reinterpret_cast<const char*>(&kZero);
  const Axis& inner = problem.axes[0];
  for (int64_t unit = partition.begin; unit < partition.end;) {
    const int64_t length =
        std::min(inner.size - (unit == partition.begin ? unit % inner.size : 0), partition.end - unit);
    const Offsets at = problem.locate(unit);
    body(Line{indices + at.index, problem.table + at.table, problem.dense + at.dense, inner.stride, length});
    unit += length;
  }
}

template <class Body>
inline void with_index_type(const Problem& problem, const Body& body) {
  problem.index.is_64_bit ? body(Type<int64_t>{}) : body(Type<int32_t>{});
}

// An index below this selects itself, and needs no other test.
inline uint64_t plain_limit(const IndexRule& rule) {
  return rule.low != 0 ? 0 : rule.contains(rule.skipped) ? rule.skipped : rule.size;
}

// For a partition without owners. It also calls visitor.skip(dense) for each unit that selects nothing.
// Single elements are not worth a prefetch each; with kFetchesRows, units are. For elements, the index and the dense
// tensor are fetched instead, because the hardware falls behind on a stream while scattered accesses compete with it.
// For rows that is slower, by up to half where the output's pages are fresh.
template <bool kFetchesRows, class Visitor>
__attribute__((flatten)) inline FaultFlags iterate(const Partition& partition, const Visitor& initial) {
  constexpr int64_t kStretch = 64;
  Visitor visitor = initial;
  const Problem& problem = partition.problem;
  const IndexRule rule = problem.rule;
  const int64_t indexed_stride = problem.indexed_stride;
  const uint64_t plain = plain_limit(rule);
  // Where a line jumps about in one row of the table, it fetches the next line's row as it goes.
  const int64_t row_bytes = rule.size * indexed_stride, length = problem.axes[0].size;
  const bool has_rows = !kFetchesRows && problem.rank > 1 && problem.axes[0].stride.table == 0 &&
                        row_bytes <= std::min(kCachedBytes, length * kLineBytes / 2);
  const int64_t fetch_bytes = has_rows ? ceil_div(row_bytes * kStretch, length * kLineBytes) * kLineBytes : 0;

  const RowFetcher fetch_row(problem.unit_bytes());
  const bool is_cached = problem.rank == 1 && row_bytes <= kCachedBytes;
  const int64_t ahead = is_cached ? INT64_MAX : rows_ahead(problem.unit_bytes());
  const Offsets inner = problem.axes[0].stride;
  const bool is_usual = problem.index.is_64_bit && inner.index == 8 && inner.table == 0;

  bool bad_index = false;
  for_each_line(partition, [&](Line line) {
    int64_t fetched = has_rows ? problem.axes[1].stride.table : 0;
    const auto run = [&](int64_t count, auto index_type) {
      using Index = typename decltype(index_type)::type;
      for (; count > 0; --count, line.step()) {
        if (kFetchesRows && count > ahead) {
          fetch_row(line.table,
                    static_cast<uint64_t>(load<Index>(line.index + ahead * line.stride.index)) * indexed_stride);
        }
        int64_t index = load<Index>(line.index);
        if (__builtin_expect(static_cast<uint64_t>(index) >= plain, false) &&
            !rule.selects(index = rule.resolve(index))) {
          bad_index |= rule.offends(index);
          visitor.skip(line.dense);
        } else {
          visitor.visit(line.table + index * indexed_stride, line.dense, index);
        }
      }
    };
    // A cache line of indices at a time. The rest of one that needs the whole rule is left to `run`.
    const auto run_usual = [&](int64_t count) {
      constexpr int64_t kGroup = kLineBytes / 8;
      for (int64_t done; count > 0; count -= kGroup) {
        prefetch(line.index, 8 * kElementsAhead);
        prefetch(line.dense, line.stride.dense * kElementsAhead);
#pragma GCC unroll 8
        for (done = 0; done < kGroup; ++done, line.dense += line.stride.dense) {
          if (done == 0 && count < kGroup) break;
          const uint64_t index = load<uint64_t>(line.index + 8 * done);
          if (__builtin_expect(index >= plain, false)) break;
          visitor.visit(line.table + index * indexed_stride, line.dense, index);
        }
        line.index += 8 * done;
        if (__builtin_expect(done < kGroup, false)) run(std::min(count, kGroup) - done, Type<int64_t>{});
      }
    };
    for (int64_t left = line.length, count; left > 0; left -= count) {
      for (const int64_t end = fetched + fetch_bytes; fetched < end; fetched += kLineBytes)
        prefetch(line.table, fetched);
      count = has_rows ? std::min(left, kStretch) : left;
      if constexpr (!kFetchesRows) {
        if (is_usual) {
          run_usual(count);
          continue;
        }
      }
      with_index_type(problem, [&](auto index_type) { run(count, index_type); });
    }
  });
  FaultFlags flags = visitor.flags();
  flags.bad_index = bad_index;
  return flags;
}

// For a partition with owners. It picks out a batch of its own units without a branch, which would be
// mispredicted half the time, and so knows what to prefetch.
template <class Visitor>
__attribute__((flatten)) inline FaultFlags iterate_owned(const Partition& partition, const Visitor& initial) {
  constexpr int64_t kBatch = 256, kMostAhead = kBytesInFlight / (2 * kLineBytes);
  struct {
    char* table;
    char* dense;
  } picked[2 * kBatch + kMostAhead];
  Visitor visitor = initial;
  const Problem& problem = partition.problem;
  const IndexRule rule = problem.rule;
  const uint16_t* const owner_of = partition.owners->of_bucket;
  const int64_t indexed_stride = problem.indexed_stride, task = partition.task, shift = partition.owners->shift;
  const uint64_t plain = plain_limit(rule);
  const int64_t table_bytes = problem.unit.elements * std::max<int64_t>(problem.unit.stride.table, 1);
  const int64_t dense_bytes = problem.unit.elements * std::max<int64_t>(problem.unit.stride.dense, 1);
  const int64_t ahead = rows_ahead(std::max(table_bytes, dense_bytes));
  const RowFetcher fetch_table(table_bytes), fetch_dense(dense_bytes);
  const bool is_cached = problem.rank == 1 && rule.size <= kCachedBytes / table_bytes;

  int64_t count = 0;
  const auto visit_all_but = [&](int64_t kept) {
    for (int64_t i = 0; i < count - kept; ++i) {
      if (Visitor::kUsesTable && i + ahead < count) {
        if (!is_cached) fetch_table(picked[i + ahead].table);
        fetch_dense(picked[i + ahead].dense);
      }
      visitor.visit(picked[i].table, picked[i].dense, 0);
    }
    std::copy_n(picked + count - kept, kept, picked);
    count = kept;
  };

  bool bad_index = false;
  int64_t unpicked = partition.end - partition.begin;
  for_each_line(partition, [&](Line line) {
    const auto pick = [&](int64_t units, auto index_type) {
      for (; units > 0; --units, line.step()) {
        int64_t index = load<typename decltype(index_type)::type>(line.index);
        if (__builtin_expect(static_cast<uint64_t>(index) >= plain, false) &&
            !rule.selects(index = rule.resolve(index))) {
          bad_index |= rule.offends(index);
          continue;
        }
        picked[count] = {line.table + index * indexed_stride, line.dense};
        count += owner_of[index >> shift] == task;
      }
    };
    for (int64_t left = line.length; left > 0; left -= kBatch) {
      const int64_t units = std::min(left, kBatch);
      with_index_type(problem, [&](auto index_type) { pick(units, index_type); });
      unpicked -= units;
      if (count >= kBatch || unpicked == 0) visit_all_but(unpicked == 0 ? 0 : ahead);
    }
  });
  FaultFlags flags = visitor.flags();
  flags.bad_index = bad_index;
  return flags;
}

template <class Visitor>
inline FaultFlags iterate_written_rows(const Partition& partition, const Visitor& visitor) {
  return partition.owners ? iterate_owned(partition, visitor) : iterate<Visitor::kUsesTable>(partition, visitor);
}

}  // namespace safeops::cpu
