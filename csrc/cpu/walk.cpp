#include "cpu/walk.h"

namespace safeops::cpu {
namespace {

// Threads that split by index each read every index, which pays only if a unit is real work.
constexpr int64_t kBytesToSplitByIndex = 64;
// A split of the innermost axis needs stretches this long, or threads would share cache lines.
constexpr int64_t kInnerBytesPerTask = 256;

// The outermost axis that the index does not select along and that gives every task a part, or -1.
int axis_to_split(const Problem& problem, int64_t tasks) {
  for (int axis = problem.rank - 1; axis >= 0; --axis) {
    const Axis& candidate = problem.axes[axis];
    const int64_t least = axis == 0 ? ceil_div(kInnerBytesPerTask, problem.unit_bytes()) : 1;
    if (candidate.stride.table != 0 && candidate.size >= tasks * least) return axis;
  }
  return -1;
}

}  // namespace

int64_t reader_tasks(const Problem& problem) {
  return std::clamp<int64_t>(problem.units, 1, task_count(problem.units * (problem.unit_bytes() + 8)));
}

int64_t writer_tasks(const Problem& problem) {
  int64_t tasks = reader_tasks(problem);
  if (problem.unit_bytes() >= kBytesToSplitByIndex) return tasks;
  while (tasks > 1 && axis_to_split(problem, tasks) < 0) --tasks;
  return tasks;
}

Share reader_share(const Problem& problem, int64_t task, int64_t tasks) {
  return {problem, split_point(problem.units, task, tasks), split_point(problem.units, task + 1, tasks), 0,
          problem.rule.size};
}

Share writer_share(const Problem& problem, int64_t task, int64_t tasks) {
  const int64_t rows = problem.rule.size;
  const int axis = tasks == 1 ? -1 : axis_to_split(problem, tasks);
  if (axis < 0) return {problem, 0, problem.units, split_point(rows, task, tasks), split_point(rows, task + 1, tasks)};
  const int64_t size = problem.axes[axis].size;
  return reader_share(slice(problem, axis, split_point(size, task, tasks), split_point(size, task + 1, tasks)), 0, 1);
}

}  // namespace safeops::cpu
