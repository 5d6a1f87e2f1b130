// Passes that only look. With nothing to move there is nothing to branch on, so they vectorise.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// Calls body(raw index) along a line.
template <class Body>
inline void for_each_index(const Problem& problem, const Line& line, const Body& body) {
  with_index_type(problem, [&](auto index_type) {
    using Index = typename decltype(index_type)::type;
    for_each_element<Index>(line.length, line.stride.index,
                            [&](int64_t, int64_t offset) { body(load<Index>(line.index + offset)); });
  });
}

inline bool has_bad_index(const Partition& partition) {
  const IndexRule rule = partition.problem.rule;
  uint64_t offends = 0;
  for_each_line(partition, [&](const Line& line) {
    for_each_index(partition.problem, line, [&](int64_t raw) { offends |= rule.offends(rule.resolve(raw)); });
  });
  return offends != 0;
}

// Also looks at the values that no valid index selects, which the exact tally will excuse.
inline bool may_have_bad_value(const Partition& partition) {
  const MagnitudeTest finite = partition.problem.finite;
  uint64_t seen = 0;
  with_word(partition.problem.element_size, [&](auto word) {
    for_each_line(partition, [&](const Line& line) {
      seen |= marks_of<typename decltype(word)::type>(finite, line.dense, line.stride.dense ? line.length : 1,
                                                      line.stride.dense);
    });
  });
  return finite.fails(seen);
}

inline FaultRecord tally_partition(const Partition& partition) {
  const Problem& rows = partition.problem;
  const IndexRule rule = rows.rule;
  FaultRecord tally;
  int64_t first_unit = partition.begin;
  for_each_line(partition, [&](const Line& line) {
    int64_t count = 0, lowest = INT64_MAX, highest = INT64_MIN;
    for_each_index(rows, line, [&](int64_t raw) {
      const int64_t is_bad = -int64_t{rule.offends(rule.resolve(raw))};
      count -= is_bad;
      lowest = std::min(lowest, (raw & is_bad) | (INT64_MAX & ~is_bad));
      highest = std::max(highest, (raw & is_bad) | (INT64_MIN & ~is_bad));
    });
    FaultRecord first;
    for (int64_t i = 0; count > 0 && first.count == 0 && i < line.length; ++i) tally_index(rows, first_unit + i, first);
    if (first.count > 0) tally.merge({count * rows.unit.elements, first.first, lowest, highest});
    first_unit += line.length;
  });
  return tally;
}

}  // namespace

FaultFlags scan_lines(const Problem& problem) {
  FaultFlags flags;
  if (problem.index.data != nullptr) {
    flags = on_every_reader(as_rows(problem), [](const Partition& partition) {
      return FaultFlags{with_simd([&] { return has_bad_index(partition); }), false, {}};
    });
  }
  if (problem.finite.enabled()) {
    flags.merge(on_every_reader(problem, [](const Partition& partition) {
      return FaultFlags{false, with_simd([&] { return may_have_bad_value(partition); }), {}};
    }));
  }
  return flags;
}

FaultRecord tally_indices(const Problem& rows) {
  const auto tally = [](const Partition& partition) {
    return FaultFlags{false, false, with_simd([&] { return tally_partition(partition); })};
  };
  return on_every_reader(rows, tally).overflow;  // which is merged as any tally is
}

}  // namespace safeops::cpu
