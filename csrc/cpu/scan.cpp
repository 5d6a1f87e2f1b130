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

inline bool has_bad_index(const Share& share) {
  const IndexRule rule = share.problem.rule;
  uint64_t offends = 0;
  for_each_line(share, [&](const Line& line) {
    for_each_index(share.problem, line, [&](int64_t raw) { offends |= rule.offends(rule.resolve(raw)); });
  });
  return offends != 0;
}

// Also looks at the values that no valid index selects, which the exact tally will excuse.
inline bool may_have_bad_value(const Share& share) {
  const MagnitudeTest finite = share.problem.finite;
  uint64_t seen = 0;
  with_word(share.problem.element_size, [&](auto word) {
    for_each_line(share, [&](const Line& line) {
      seen |= marks_of<typename decltype(word)::type>(finite, line.dense, line.stride.dense ? line.length : 1,
                                                      line.stride.dense);
    });
  });
  return finite.fails(seen);
}

inline Tally tally_share(const Share& share) {
  const Problem& rows = share.problem;
  const IndexRule rule = rows.rule;
  Tally tally;
  int64_t first_unit = share.begin;
  for_each_line(share, [&](const Line& line) {
    int64_t count = 0, lowest = INT64_MAX, highest = INT64_MIN;
    for_each_index(rows, line, [&](int64_t raw) {
      const int64_t is_bad = -int64_t{rule.offends(rule.resolve(raw))};
      count -= is_bad;
      lowest = std::min(lowest, (raw & is_bad) | (INT64_MAX & ~is_bad));
      highest = std::max(highest, (raw & is_bad) | (INT64_MIN & ~is_bad));
    });
    Tally first;
    for (int64_t i = 0; count > 0 && first.count == 0 && i < line.length; ++i) tally_index(rows, first_unit + i, first);
    if (first.count > 0) tally.merge({count * rows.unit.elements, first.first, lowest, highest});
    first_unit += line.length;
  });
  return tally;
}

}  // namespace

Findings scan_lines(const Problem& problem) {
  Findings findings;
  if (problem.index.data != nullptr) {
    findings = on_every_reader(fold(problem, row_width(problem)), [](const Share& share) {
      return Findings{vectorised([&] { return has_bad_index(share); }), false, {}};
    });
  }
  if (problem.finite.enabled()) {
    findings.merge(on_every_reader(problem, [](const Share& share) {
      return Findings{false, vectorised([&] { return may_have_bad_value(share); }), {}};
    }));
  }
  return findings;
}

Tally tally_indices(const Problem& rows) {
  const auto tally = [](const Share& share) {
    return Findings{false, false, vectorised([&] { return tally_share(share); })};
  };
  return on_every_reader(rows, tally).overflow;  // which is merged as any tally is
}

}  // namespace safeops::cpu
