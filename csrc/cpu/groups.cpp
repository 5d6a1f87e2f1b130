#include "cpu/groups.h"

#include <utility>

#include "cpu/walk.h"

namespace safeops::cpu {
namespace {

constexpr int64_t kNoKey = -1;
// Counting costs one counter a key, comparing a logarithm a unit.
constexpr int64_t kMostKeysPerUnitToCount = 16;

struct KeyWriter {
  const char* table;
  Divider to_key;
  int64_t* next;

  void visit(char* destination, char*, int64_t) { *next++ = to_key.divide(destination - table); }
  void skip(char*) { *next++ = kNoKey; }
  Findings findings() const { return {}; }
};

void sort_by_counting(const Problem& problem, const KeySpace& space, const std::vector<int64_t>& keys, Groups& groups) {
  std::vector<int64_t> cursors(space.count);
  for (const int64_t key : keys) {
    if (key != kNoKey) ++cursors[key];
  }
  groups.runs.reserve(std::min(space.count, problem.units));
  int64_t placed = 0;
  for (int64_t key = 0; key < space.count; ++key) {
    const int64_t count = std::exchange(cursors[key], placed);
    placed += count;
    if (count > 0) groups.runs.push_back({key * space.bytes_per_key, placed});
  }
  groups.dense_offsets.resize(placed);
  for (int64_t unit = 0; unit < problem.units; ++unit) {
    if (keys[unit] != kNoKey) groups.dense_offsets[cursors[keys[unit]]++] = problem.locate(unit).dense;
  }
}

void sort_by_comparing(const Problem& problem, const KeySpace& space, const std::vector<int64_t>& keys,
                       Groups& groups) {
  std::vector<std::pair<int64_t, int64_t>> pairs;
  pairs.reserve(problem.units);
  for (int64_t unit = 0; unit < problem.units; ++unit) {
    if (keys[unit] != kNoKey) pairs.emplace_back(keys[unit], unit);
  }
  std::sort(pairs.begin(), pairs.end());
  groups.dense_offsets.reserve(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto [key, unit] = pairs[i];
    groups.dense_offsets.push_back(problem.locate(unit).dense);
    if (i + 1 == pairs.size() || pairs[i + 1].first != key) {
      groups.runs.push_back({key * space.bytes_per_key, static_cast<int64_t>(i + 1)});
    }
  }
}

}  // namespace

Groups group_by_destination(const Problem& problem) {
  const KeySpace space = key_space(problem);
  std::vector<int64_t> keys(problem.units);
  const int64_t tasks = task_count(problem.units * 16);
  Groups groups;
  groups.bad_index = gather_findings(tasks, [&](int64_t task) {
                       const Share share = reader_share(problem, task, tasks);
                       return walk<false>(share, KeyWriter{problem.table, Divider::by(space.bytes_per_key),
                                                           keys.data() + share.begin});
                     }).bad_index;
  const bool counts = space.count <= kMostKeysPerUnitToCount * problem.units;
  (counts ? sort_by_counting : sort_by_comparing)(problem, space, keys, groups);
  return groups;
}

}  // namespace safeops::cpu
