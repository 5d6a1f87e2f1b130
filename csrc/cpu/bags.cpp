// embedding_bag. A thread owns whole bags, and keeps each total in float32 or wider.
#include "core/bags.h"

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

template <class T>
inline Findings reduce_range(const Job& job, const Problem& rows, int64_t first, int64_t last) {
  alignas(64) Wide<T> totals[kTileOf<T>];
  const Bags& bags = job.bags;
  const MagnitudeTest finite = rows.finite;
  const int64_t columns = rows.unit.elements, stride = rows.unit.stride.table;
  const auto index_at = [&](int64_t id) { return rows.index.at(rows.locate(id).index); };
  Findings found;

  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t begin = bags.begin(bag), end = bags.begin(bag + 1);
    for (int64_t column = 0; column < columns; column += kTileOf<T>) {
      const int64_t width = std::min(kTileOf<T>, columns - column);
      const char* const table = rows.table + column * stride;
      std::fill_n(totals, width, job.reduction.identity<Wide<T>>());
      int64_t members = 0;
      for (int64_t id = begin; id < end; ++id) {
        if (const int64_t ahead = id + kUnitsAhead < bags.ids ? index_at(id + kUnitsAhead) : -1;
            rows.rule.selects(ahead)) {
          prefetch_row(table + ahead * rows.indexed_stride, width * sizeof(T));
        }
        const int64_t index = index_at(id);
        found.bad_index |= rows.rule.offends(index);
        if (!rows.rule.selects(index)) continue;
        const char* const row = table + index * rows.indexed_stride;
        ++members;
        if (bags.scales) {
          const Wide<T> scale = widen(load<T>(bags.scales + id * sizeof(T)));
          for_each_element<T>(width, stride,
                              [&](int64_t i, int64_t at) { totals[i] += scale * widen(load<T>(row + at)); });
        } else {
          absorb_row<T>(job.reduction, totals, row, width, stride);
        }
        // A sum shows a non-finite term in its result; a maximum may not.
        if (job.reduction.action == Action::kMax)
          found.bad_value |= finite.fails(marks_of<T>(finite, row, width, stride));
      }

      const int64_t position = bag * columns + column;
      char* const out = rows.dense + position * sizeof(T);
      const Bags local = bags;  // or the stores below might change it
      for (int64_t i = 0; i < width; ++i) store(out + i * sizeof(T), bag_result<T>(local, totals[i], members));
      if (!finite.fails(marks_of<T>(finite, out, width))) continue;
      found.bad_value = true;
      for (int64_t i = 0; i < width; ++i) {
        const Bits result = load_bits(out + i * sizeof(T), sizeof(T));
        if (finite.rejects(result)) found.overflow.add({position + i, 0, result});
      }
    }
  }
  return found;
}

}  // namespace

Findings reduce_bags(const Job& job) {
  const Problem rows = fold(job.problem, row_width(job.problem));
  const int64_t count = job.bags.count;
  const int64_t tasks = std::clamp<int64_t>(count, 1, task_count((job.bags.ids + count) * rows.unit_bytes()));
  Findings findings;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      findings = gather_findings(tasks, [&](int64_t task) {
        const int64_t first = split_point(count, task, tasks), last = split_point(count, task + 1, tasks);
        return vectorised([&] { return reduce_range<T>(job, rows, first, last); });
      });
    }
  });
  return findings;
}

}  // namespace safeops::cpu
