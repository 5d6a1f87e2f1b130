// How a problem is shared among threads.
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

  void merge(const Findings& other) {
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
struct Share {
  Problem problem;
  int64_t begin;
  int64_t end;
  const Owners* owners = nullptr;
  int64_t task = 0;
};

inline Share whole(const Problem& problem) { return {problem, 0, problem.units}; }

// For kernels that only read the table.
int64_t reader_tasks(const Problem& problem);
Share reader_share(const Problem& problem, int64_t task, int64_t tasks);

// For kernels that write it: no two shares reach the same element, so duplicates keep their order
// and results do not depend on the number of threads.
class Writers {
 public:
  // `unit_cost` is what a unit is worth in bytes moved, if it is more than its own.
  explicit Writers(const Problem& problem, int64_t unit_cost = 0, int64_t most_tasks = Owners::kBuckets);
  int64_t tasks() const { return tasks_; }
  Share share(int64_t task) const;

 private:
  const Problem& problem_;
  int64_t tasks_;
  int axis_ = -1;  // to split, or else they split by index
  Owners owners_;
};

// A scratch table of at most this size is O(indices), and the passes over it cost less than a sort.
inline constexpr int64_t kMostElementsPerUnit = 16;

// From the first element of the table that the problem can reach to the last.
int64_t span_of(const Problem& rows);
// The same if it can reach every one of those, and only in one way; or else 0.
int64_t gapless_span_of(const Problem& rows);
// See Note [Two halves].
bool suits_halves(const Problem& rows, int64_t table_elements);

// Runs kernel(task) on each thread and merges what they found.
template <class Kernel>
Findings gather_findings(int64_t tasks, const Kernel& kernel) {
  Findings all;
  std::mutex mutex;
  parallel(tasks, [&](int64_t task) {
    const Findings own = kernel(task);
    const std::lock_guard lock(mutex);
    all.merge(own);
  });
  return all;
}

// Merges look(item, tally) over [0, items).
template <class Look>
Tally tally_each(int64_t items, int64_t tasks, const Look& look) {
  const auto own_part = [&](int64_t task) {
    Findings own;
    const int64_t end = split_point(items, task + 1, tasks);
    for (int64_t item = split_point(items, task, tasks); item < end; ++item) look(item, own.overflow);
    return own;
  };
  return gather_findings(tasks, own_part).overflow;  // which is merged as any tally is
}

template <class Kernel>
Findings on_every_reader(const Problem& problem, const Kernel& kernel) {
  const int64_t tasks = reader_tasks(problem);
  return gather_findings(tasks, [&](int64_t task) { return kernel(reader_share(problem, task, tasks)); });
}

template <class Kernel>
Findings on_every_writer(const Writers& writers, const Kernel& kernel) {
  return gather_findings(writers.tasks(), [&](int64_t task) { return kernel(writers.share(task)); });
}

}  // namespace safeops::cpu
