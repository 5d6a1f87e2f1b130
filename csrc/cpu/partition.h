// How a problem is shared among threads.
#pragma once

#include <mutex>

#include "core/fault_record.h"
#include "core/layout.h"
#include "cpu/platform.h"

namespace safeops::cpu {

// What a hot loop knows. A set flag is only a reason to look again.
struct FaultFlags {
  bool bad_index = false;
  bool bad_value = false;
  FaultRecord overflow;

  void merge(const FaultFlags& other) {
    bad_index |= other.bad_index;
    bad_value |= other.bad_value;
    overflow.merge(other.overflow);
  }
};

// Which task writes each bucket of consecutive indices.
struct Owners {
  static constexpr int kBuckets = 1024;
  static constexpr uint16_t kNobody = UINT16_MAX;

  int shift;
  uint16_t of_bucket[kBuckets];
};

// One thread's work: units [begin, end), and with `owners` only those whose index `task` owns.
struct Partition {
  Problem problem;
  int64_t begin;
  int64_t end;
  const Owners* owners = nullptr;
  int64_t task = 0;
};

inline Partition whole(const Problem& problem) { return {problem, 0, problem.units}; }

// For kernels that only read the table.
int64_t reader_tasks(const Problem& problem);
Partition reader_partition(const Problem& problem, int64_t task, int64_t tasks);

// For kernels that write it: no two partitions reach the same element, so duplicates keep their order
// and results do not depend on the number of threads.
class Writers {
 public:
  // `unit_cost` is what a unit is worth in bytes moved, if it is more than its own.
  explicit Writers(const Problem& problem, int64_t unit_cost = 0, int64_t most_tasks = Owners::kBuckets);
  int64_t tasks() const { return tasks_; }
  Partition partition(int64_t task) const;

 private:
  const Problem& problem_;
  int64_t tasks_;
  int axis_ = -1;  // to split, or else they split by index
  Owners owners_;
};

// The `unit_cost` of a problem with enough units that each miss the caches, or else 0.
int64_t miss_cost(const Problem& problem);
// If each element of a row has a cache line of its own, as in a transposed table: the threads that are worth waking
// to take some columns each. Otherwise 1.
int64_t column_tasks(const Problem& rows);
Partition column_partition(const Problem& rows, int64_t task, int64_t tasks);

// A scratch table of at most this size is O(indices), and the passes over it cost less than a sort.
inline constexpr int64_t kMostElementsPerUnit = 16;

// From the first element of the table that the problem can reach to the last.
int64_t span_of(const Problem& rows);
// The same if it can reach every one of those, and only in one way; or else 0.
int64_t gapless_span_of(const Problem& rows);
// See Note [Split reduction].
bool suits_split_reduction(const Problem& rows, int64_t table_elements);

// Runs kernel(task) on each thread and merges what they found.
template <class Kernel>
FaultFlags merge_over_tasks(int64_t tasks, const Kernel& kernel) {
  FaultFlags all;
  std::mutex mutex;
  parallel(tasks, [&](int64_t task) {
    const FaultFlags own = kernel(task);
    const std::lock_guard lock(mutex);
    all.merge(own);
  });
  return all;
}

// Merges look(item, tally) over [0, items).
template <class Look>
FaultRecord tally_each(int64_t items, int64_t tasks, const Look& look) {
  const auto own_part = [&](int64_t task) {
    FaultFlags own;
    const int64_t end = split_point(items, task + 1, tasks);
    for (int64_t item = split_point(items, task, tasks); item < end; ++item) look(item, own.overflow);
    return own;
  };
  return merge_over_tasks(tasks, own_part).overflow;  // which is merged as any tally is
}

template <class Kernel>
FaultFlags on_every_reader(const Problem& problem, const Kernel& kernel) {
  const int64_t tasks = reader_tasks(problem);
  return merge_over_tasks(tasks, [&](int64_t task) { return kernel(reader_partition(problem, task, tasks)); });
}

template <class Kernel>
FaultFlags on_every_writer(const Writers& writers, const Kernel& kernel) {
  return merge_over_tasks(writers.tasks(), [&](int64_t task) { return kernel(writers.partition(task)); });
}

// For a kernel that takes any partition, and finds the width of a row there.
template <class Kernel>
FaultFlags on_every_writer(const Problem& rows, const Kernel& kernel) {
  const int64_t tasks = column_tasks(rows);
  if (tasks <= 1) return on_every_writer(Writers(rows, miss_cost(rows)), kernel);
  return merge_over_tasks(tasks, [&](int64_t task) { return kernel(column_partition(rows, task, tasks)); });
}

}  // namespace safeops::cpu
