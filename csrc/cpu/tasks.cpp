// See Note [Tasks].
#include "core/tasks.h"

#include <atomic>
#include <utility>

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
  // The parts that vary along a line. In `x[rows[:, None], columns]` they are the same for each.
  struct {
    uint64_t sums[kStretch], offends;
    int64_t length = 0, offsets[kMostSubscripts] = {};
  } varying;
  unsigned found = 0;
  for (int64_t length, column = begin % line; begin < end;
       begin += length, column = column + length < line ? column + length : 0) {
    length = std::min({kStretch, line - column, end - begin});
    int64_t offsets[kMostSubscripts] = {};
    task.locate(begin, offsets);
    bool is_known = std::exchange(varying.length, length) == length;
    for (int number = 0; number < task.part_count; ++number) {
      if (inner.strides[number] != 0)
        is_known &= std::exchange(varying.offsets[number], offsets[number]) == offsets[number];
    }
    if (!is_known) {
      std::fill_n(varying.sums, length, 0);
      varying.offends = 0;
    }
    uint64_t offends = 0, shared = 0;
    for (int number = 0; number < task.part_count; ++number) {
      const Subscripts::Part part = task.parts[number];
      const IndexRule rule = part.rule;
      const int64_t first = offsets[number], stride = inner.strides[number];
      uint64_t own_offends = 0;
      const auto weighted = [&](int64_t raw) {
        own_offends |= rule.offends(rule.resolve(raw));
        return static_cast<uint64_t>(rule.resolve(raw)) * part.weight;
      };
      if (stride == 0) {
        shared += weighted(part.index.at(first));
      } else if (is_known) {
        continue;
      } else if (part.index.data && part.index.is_64_bit) {
        for_each_element<int64_t>(length, stride, [&](int64_t i, int64_t at) {
          varying.sums[i] += weighted(load<int64_t>(part.index.data + first + at));
        });
      } else {
        for (int64_t i = 0; i < length; ++i) varying.sums[i] += weighted(part.index.at(first + i * stride));
      }
      (stride == 0 ? offends : varying.offends) |= own_offends;
    }
    char* const flat = task.flat + 8 * begin;
    if (offends | varying.offends) {
      for (int64_t item = begin; item < begin + length; ++item) found |= task.run(item);
    } else if (task.steps.rank > 0) {
      for (int64_t i = 0; i < length; ++i)
        store<int64_t>(flat + 8 * i, task.steps.position_of(varying.sums[i] + shared));
    } else {
      for_each_element<int64_t>(length, 8, [&](int64_t i, int64_t at) { store(flat + at, varying.sums[i] + shared); });
    }
  }
  return found;
}

template <class Task>
std::optional<Fault> run_items(const Task& task, int64_t item_bytes) {
  const int64_t threads = std::min(task.items, task_count(task.items * item_bytes));
  std::atomic<unsigned> suspected{0};
  parallel(threads, [&](int64_t thread) {
    const int64_t begin = split_point(task.items, thread, threads), end = split_point(task.items, thread + 1, threads);
    suspected |= with_simd([&] { return run_range(task, begin, end); });
  });
  for (int rank = 0; suspected >> rank != 0; ++rank) {
    if ((suspected >> rank & 1) == 0) continue;
    const auto kind = static_cast<FaultKind>(rank);
    const FaultRecord all =
        tally_each(task.items, threads, [&](int64_t item, FaultRecord& own) { task.tally(kind, item, own); });
    if (all.count > 0) return Fault{kind, all, next_sequence_number()};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Fault> run_task(const Job& job) {
  return std::visit([&](const auto* task) { return run_items(*task, job.problem.element_size); }, job.task);
}

}  // namespace safeops::cpu
