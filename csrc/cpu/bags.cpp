// embedding_bag. A thread owns whole bags, and keeps each total in float32 or wider.
#include "core/bags.h"

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

template <class T>
inline Findings reduce_range(const Job& job, const Problem& rows, int64_t first, int64_t last) {
  alignas(64) Wide<T> totals[kTileOf<T>];
  const Bags bags = job.bags;
  const IndexRule rule = rows.rule;
  const IndexArray ids = rows.index;
  const MagnitudeTest finite = rows.finite;
  const int64_t columns = rows.unit.elements, stride = rows.unit.stride.table, row_stride = rows.indexed_stride;
  const int64_t id_stride = rows.rank == 1 ? rows.axes[0].stride.index : 0;
  const auto index_at = [&](int64_t id) { return ids.at(id_stride ? id * id_stride : rows.locate(id).index); };
  Findings found;

  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t begin = bags.begin(bag), end = bags.begin(bag + 1);
    for (int64_t column = 0; column < columns; column += kTileOf<T>) {
      const int64_t width = std::min(kTileOf<T>, columns - column);
      const char* const table = rows.table + column * stride;
      std::fill_n(totals, width, job.reduction.identity<Wide<T>>());
      int64_t members = 0;
      for (int64_t id = begin; id < end;) {
        const char* batch[kRowsAtOnce];
        Wide<T> scales[kRowsAtOnce];
        int count = 0;
        for (; count < kRowsAtOnce && id < end; ++id) {
          const int64_t index = index_at(id), ahead = id + kRowsAtOnce < bags.ids ? index_at(id + kRowsAtOnce) : -1;
          if (rule.selects(ahead)) prefetch_row(table + ahead * row_stride, width * sizeof(T));
          found.bad_index |= rule.offends(index);
          if (!rule.selects(index)) continue;
          scales[count] = bags.scales ? widen(load<T>(bags.scales + id * sizeof(T))) : 1;
          batch[count++] = table + index * row_stride;
        }
        members += count;
        if (bags.scales) {
          combine_rows<T>(totals, batch, count, width, stride,
                          [&](Wide<T> total, T term, int r) { return total + scales[r] * widen(term); });
        } else {
          found.bad_value |= absorb_rows<T>(job.reduction, finite, totals, batch, count, width, stride);
        }
      }

      const int64_t position = bag * columns + column;
      char* const out = rows.dense + position * sizeof(T);
      const int64_t divisor = bags.is_mean ? members : 1;
      if (members == 0) std::fill_n(totals, width, 0);
      for (int64_t i = 0; divisor > 1 && i < width; ++i) totals[i] /= divisor;
      for (int64_t i = 0; i < width; ++i) store(out + i * sizeof(T), narrow<T>(totals[i]));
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
