// See Note [Tasks].
#include "core/tasks.h"

#include <atomic>

#include "cpu/kernels.h"

namespace safeops::cpu {
namespace {

template <class Task>
std::optional<Fault> run_items(const Task& task, int64_t item_bytes) {
  const int64_t threads = std::min(task.items, task_count(task.items * item_bytes));
  std::atomic<unsigned> suspected{0};
  parallel(threads, [&](int64_t thread) {
    suspected |= vectorised([&] {
      const Task own = task;  // which no store can alias
      const int64_t end = split_point(own.items, thread + 1, threads);
      unsigned found = 0;
      for (int64_t item = split_point(own.items, thread, threads); item < end; ++item) found |= own.run(item);
      return found;
    });
  });
  for (int rank = 0; suspected >> rank != 0; ++rank) {
    if ((suspected >> rank & 1) == 0) continue;
    const auto offence = static_cast<Offence>(rank);
    const Tally all =
        tally_each(task.items, threads, [&](int64_t item, Tally& own) { task.tally(offence, item, own); });
    if (all.count > 0) return Fault{offence, all, next_sequence_number()};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Fault> run_task(const Job& job) {
  return std::visit([&](const auto* task) { return run_items(*task, job.problem.element_size); }, job.task);
}

}  // namespace safeops::cpu
