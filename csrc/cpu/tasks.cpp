// See Note [Tasks].
#include "core/tasks.h"

#include <atomic>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

template <class Task>
inline unsigned run_range(const Task& task, int64_t begin, int64_t end) {
  const Task own = task;  // which no store can alias
  unsigned found = 0;
  for (int64_t item = begin; item < end; ++item) found |= own.run(item);
  return found;
}

// One part at a time along the innermost axis, which vectorises. A stretch with a bad index is done again by item.
inline unsigned run_range(const Subscripts& task, int64_t begin, int64_t end) {
  constexpr int64_t kStretch = 256, kLeastForVectors = 4;
  const Subscripts::BroadcastAxis& inner = task.axes[0];
  const int64_t line = task.rank > 1 ? inner.size : task.count;
  if (line < kLeastForVectors) return run_range<Subscripts>(task, begin, end);
  unsigned found = 0;
  for (int64_t length, column = begin % line; begin < end;
       begin += length, column = column + length < line ? column + length : 0) {
    length = std::min({kStretch, line - column, end - begin});
    int64_t offsets[kMostSubscripts] = {};
    task.locate(begin, offsets);
    uint64_t sums[kStretch], offends = 0, shared = 0;
    std::fill_n(sums, length, 0);
    for (int number = 0; number < task.part_count; ++number) {
      const Subscripts::Part part = task.parts[number];
      const IndexRule rule = part.rule;
      const int64_t first = offsets[number], stride = inner.strides[number];
      const auto weighted = [&](int64_t raw) {
        offends |= rule.offends(rule.resolve(raw));
        return static_cast<uint64_t>(rule.resolve(raw)) * part.weight;
      };
      if (stride == 0) {
        shared += weighted(part.index.at(first));
      } else if (part.index.data && part.index.is_64_bit) {
        for_each_element<int64_t>(length, stride, [&](int64_t i, int64_t at) {
          sums[i] += weighted(load<int64_t>(part.index.data + first + at));
        });
      } else {
        for (int64_t i = 0; i < length; ++i) sums[i] += weighted(part.index.at(first + i * stride));
      }
    }
    for (int64_t i = 0; i < length; ++i) sums[i] += shared;
    for (int64_t i = 0; task.steps.rank > 0 && !offends && i < length; ++i) sums[i] = task.steps.position_of(sums[i]);
    std::memcpy(task.flat + 8 * begin, sums, 8 * length);
    for (int64_t item = begin; offends && item < begin + length; ++item) found |= task.run(item);
  }
  return found;
}

template <class Task>
std::optional<Fault> run_items(const Task& task, int64_t item_bytes) {
  const int64_t threads = std::min(task.items, task_count(task.items * item_bytes));
  std::atomic<unsigned> suspected{0};
  parallel(threads, [&](int64_t thread) {
    const int64_t begin = split_point(task.items, thread, threads), end = split_point(task.items, thread + 1, threads);
    suspected |= vectorised([&] { return run_range(task, begin, end); });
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
