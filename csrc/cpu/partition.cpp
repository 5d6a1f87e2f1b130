#include "cpu/partition.h"

#include <vector>

namespace safeops::cpu {
namespace {

// Threads that split by index each read every index, which pays only if a unit is real work.
constexpr int64_t kBytesToSplitByIndex = 64;
// A split of the innermost axis needs stretches this long, or threads would share cache lines.
constexpr int64_t kInnerBytesPerTask = 256;
// Owners that alternate more often than this would share cache lines and prefetch each other's.
constexpr int64_t kLeastBucketBytes = 1024;
// A split reduction pays for a second table if there is this much to read, and this many terms for each total.
constexpr int64_t kBytesToSplitReduction = 1 << 20;
constexpr int64_t kTermsPerTotalToSplitReduction = 6;
constexpr int64_t kSamples = 512;
// An element of a larger table misses the second-level cache, and takes about as long as moving kMissBytes.
constexpr int64_t kSecondLevelBytes = 2 << 20, kMissBytes = 128;
// With fewer, dealing out the owners and passing the index to another core cost more than that core saves.
constexpr int64_t kLeastMissesToShare = 8192;

// The outermost axis that the index does not select along and that gives every task a part, or -1.
int axis_to_split(const Problem& problem, int64_t tasks) {
  for (int axis = problem.rank - 1; axis >= 0; --axis) {
    const Axis& candidate = problem.axes[axis];
    const int64_t least = axis == 0 ? ceil_div(kInnerBytesPerTask, problem.unit_bytes()) : 1;
    if (candidate.stride.table != 0 && candidate.size >= tasks * least) return axis;
  }
  return -1;
}

// Real indices are skewed, so equal ranges would not be equal work. A sample shows the load of each
// bucket. The hot ones are dealt out first, and the rest fill the tasks up in consecutive stretches.
void assign_owners(const Problem& problem, int64_t tasks, Owners& owners) {
  const IndexRule& rule = problem.rule;
  owners.shift = 0;
  while (rule.size >> owners.shift >= Owners::kBuckets ||
         (problem.unit_bytes() << owners.shift < kLeastBucketBytes && rule.size >> owners.shift > 4 * tasks)) {
    ++owners.shift;
  }
  const int64_t buckets = (rule.size >> owners.shift) + 1, samples = std::min(kSamples, ceil_div(problem.units, 16));
  std::vector<int64_t> loads(buckets), given(tasks);
  int64_t total = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t begin = split_point(problem.units, sample, samples);
    const int64_t jitter = sample * 40503 % (split_point(problem.units, sample + 1, samples) - begin);
    const int64_t index = rule.resolve(problem.index.at(problem.locate(begin + jitter).index));
    if (!rule.selects(index)) continue;
    ++loads[index >> owners.shift];
    ++total;
  }

  std::fill_n(owners.of_bucket, Owners::kBuckets, Owners::kNobody);
  const auto give = [&](int64_t bucket, int64_t task) {
    owners.of_bucket[bucket] = static_cast<uint16_t>(task);
    given[task] += loads[bucket];
  };
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    if (4 * tasks * loads[bucket] > total) give(bucket, std::min_element(given.begin(), given.end()) - given.begin());
  }
  for (int64_t bucket = 0, task = 0; bucket < buckets; ++bucket) {
    while (task + 1 < tasks && given[task] * tasks >= total) ++task;
    if (owners.of_bucket[bucket] == Owners::kNobody) give(bucket, task);
  }
}

}  // namespace

int64_t reader_tasks(const Problem& problem) {
  // A table that is read an element at a time costs a cache line for each.
  const bool is_scattered = problem.indexed_stride != 0 && problem.unit_bytes() < 64;
  return std::clamp<int64_t>(problem.units, 1,
                             task_count(problem.units * (problem.unit_bytes() + (is_scattered ? 24 : 8))));
}

Partition reader_partition(const Problem& problem, int64_t task, int64_t tasks) {
  return {problem, split_point(problem.units, task, tasks), split_point(problem.units, task + 1, tasks)};
}

Writers::Writers(const Problem& problem, int64_t unit_cost, int64_t most_tasks) : problem_(problem) {
  const int64_t worthwhile = std::max(reader_tasks(problem), task_count(problem.units * unit_cost));
  tasks_ = std::min<int64_t>({worthwhile, problem.units, most_tasks, Owners::kBuckets});
  const bool may_split_by_index = std::max(unit_cost, problem.unit_bytes()) >= kBytesToSplitByIndex;
  while (tasks_ > 1 && (axis_ = axis_to_split(problem, tasks_)) < 0 && !may_split_by_index) --tasks_;
  if (tasks_ > 1 && axis_ < 0) assign_owners(problem, tasks_, owners_);
}

Partition Writers::partition(int64_t task) const {
  if (tasks_ == 1) return whole(problem_);
  if (axis_ < 0) return {problem_, 0, problem_.units, &owners_, task};
  const int64_t size = problem_.axes[axis_].size;
  return whole(slice(problem_, axis_, split_point(size, task, tasks_), split_point(size, task + 1, tasks_)));
}

int64_t miss_cost(const Problem& problem) {
  constexpr int64_t kPairs = 16;
  const IndexRule& rule = problem.rule;
  if (rule.size * problem.indexed_stride <= kSecondLevelBytes || problem.units < kLeastMissesToShare ||
      task_count(problem.units * kMissBytes) < 2)
    return 0;
  const auto index_of = [&](int64_t unit) { return rule.resolve(problem.index.at(problem.locate(unit).index)); };
  int64_t votes = 0;  // neighbours that share a cache line, as along a row, vote against
  for (int64_t pair = 0; pair < kPairs; ++pair) {
    const int64_t unit = split_point(problem.units - 1, pair, kPairs), first = index_of(unit),
                  next = index_of(unit + 1);
    if (rule.selects(first) && rule.selects(next))
      votes += std::abs(next - first) * problem.indexed_stride < 64 ? -1 : 1;
  }
  return votes > 0 ? kMissBytes : 0;
}

int64_t column_tasks(const Problem& rows) {
  if (rows.unit.stride.table < kInnerBytesPerTask || span_of(rows) * rows.element_size <= kSecondLevelBytes) return 1;
  return std::min(rows.unit.elements / 2, task_count(rows.units * rows.unit.elements * kMissBytes));
}

Partition column_partition(const Problem& rows, int64_t task, int64_t tasks) {
  Partition part = whole(rows);
  const int64_t first = split_point(rows.unit.elements, task, tasks);
  part.problem.table += first * rows.unit.stride.table;
  part.problem.dense += first * rows.unit.stride.dense;
  part.problem.unit.elements = split_point(rows.unit.elements, task + 1, tasks) - first;
  return part;
}

int64_t span_of(const Problem& rows) {
  int64_t last = (rows.rule.size - 1) * rows.indexed_stride + (rows.unit.elements - 1) * rows.unit.stride.table;
  for (int axis = 0; axis < rows.rank; ++axis) last += (rows.axes[axis].size - 1) * rows.axes[axis].stride.table;
  return last / rows.element_size + 1;
}

int64_t gapless_span_of(const Problem& rows) {
  std::vector<std::pair<int64_t, int64_t>> axes{{rows.indexed_stride, rows.rule.size},
                                                {rows.unit.stride.table, rows.unit.elements}};
  for (int axis = 0; axis < rows.rank; ++axis) {
    if (rows.axes[axis].stride.table != 0) axes.emplace_back(rows.axes[axis].stride.table, rows.axes[axis].size);
  }
  std::sort(axes.begin(), axes.end());
  int64_t span = 1;
  for (const auto& [stride, size] : axes) {
    if (size != 1 && stride != span * rows.element_size) return 0;
    span *= size;
  }
  return span;
}

bool suits_split_reduction(const Problem& rows, int64_t table_elements) {
  const bool is_one_stream = rows.rank == 1 && rows.axes[0].stride.table == 0;
  if (!is_one_stream || table_elements == 0 || rows.units * (rows.unit_bytes() + 8) < kBytesToSplitReduction ||
      rows.units / rows.rule.size < kTermsPerTotalToSplitReduction ||
      table_elements > kMostElementsPerUnit * rows.units || rows.units < 2 * kSamples) {
    return false;
  }
  if (rows.unit_bytes() < kBytesToSplitByIndex) return true;
  // Sorted rows fall into long stretches with one owner, and need no help.
  const auto index_at = [&](int64_t unit) { return rows.index.at(unit * rows.axes[0].stride.index); };
  int64_t descents = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const int64_t unit = split_point(rows.units - 1, sample, kSamples);
    descents += index_at(unit + 1) < index_at(unit);
  }
  return descents > kSamples / 16;
}

}  // namespace safeops::cpu
