// Scatter with a reduction.
//
// A non-finite term always leaves a non-finite sum, so the loops for sums test only what they store.
#include "cpu/groups.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// Narrower rows are cheaper to update in place than to sort.
constexpr int64_t kRowBytesToSort = 64;

template <class T>
__attribute__((noinline, cold)) void note_result(const Job& job, const char* at, T result, Findings& findings) {
  findings.bad_value = true;
  if (overflowed(job.problem.finite, load<T>(at), result)) {
    findings.overflow.add({job.reduction.order.position_of(at - job.problem.table), 0, bits_of(result)});
  }
}

// Updates the table once for each term, which needs a dtype that is its own accumulator.
template <class T, bool kIsPlainSumOfElements>
struct Updater {
  const Job& job;
  Findings& found;
  Unit unit;
  MagnitudeTest finite;

  void visit(char* table, char* dense, int64_t) {
    if constexpr (kIsPlainSumOfElements) {
      finish(table, add(load<T>(table), load<T>(dense)));
    } else {
      for (int64_t i = 0; i < unit.elements; ++i, table += unit.stride.table, dense += unit.stride.dense) {
        found.bad_value |= finite.rejects(load<T>(dense));
        finish(table, job.reduction.combine(load<T>(table), job.reduction.term(load<T>(dense))));
      }
    }
  }
  void finish(char* at, T result) {
    if (finite.rejects(result)) note_result(job, at, result, found);
    store(at, result);
  }
  void skip(char*) {}
  Findings findings() const { return found; }
};

template <class T>
Findings reduce_in_place(const Job& job, const Problem& rows) {
  const int64_t tasks = writer_tasks(rows);
  const bool is_plain = rows.unit.elements == 1 && job.reduction.is_plain_sum();
  return gather_findings(tasks, [&](int64_t task) {
    const Share share = writer_share(rows, task, tasks);
    Findings found;
    return is_plain ? walk<false, sizeof(T)>(share, Updater<T, true>{job, found, rows.unit, rows.finite})
                    : walk<false>(share, Updater<T, false>{job, found, rows.unit, rows.finite});
  });
}

// Reduces runs [first, last). Each result stays in the wide type until it is complete.
template <class T>
inline Findings reduce_runs(const Job& job, const Problem& rows, const Groups& groups, size_t first, size_t last) {
  constexpr int64_t kTile = kTileOf<T>;
  alignas(64) Wide<T> totals[kTile];
  alignas(64) T results[kTile];
  const Reduction& reduction = job.reduction;
  const MagnitudeTest finite = rows.finite;
  const Offsets stride = rows.unit.stride;
  const int64_t* offsets = groups.dense_offsets.data();
  const int64_t offset_count = groups.dense_offsets.size();
  Findings found;

  for (size_t run = first; run < last; ++run) {
    const int64_t begin = run == 0 ? 0 : groups.runs[run - 1].end, end = groups.runs[run].end;
    if (run + 2 < last) prefetch_row(rows.table + groups.runs[run + 2].table_offset, rows.unit_bytes());
    for (int64_t column = 0; column < rows.unit.elements; column += kTile) {
      const int64_t width = std::min(kTile, rows.unit.elements - column);
      char* const table = rows.table + groups.runs[run].table_offset + column * stride.table;
      const char* const dense = rows.dense + column * stride.dense;

      for_each_element<T>(width, stride.table, [&](int64_t i, int64_t at) { totals[i] = widen(load<T>(table + at)); });
      for (int64_t term = begin; term < end;) {
        const char* batch[kRowsAtOnce];
        int count = 0;
        for (; count < kRowsAtOnce && term < end; ++term) {
          if (term + kRowsAtOnce < offset_count) prefetch_row(dense + offsets[term + kRowsAtOnce], width * sizeof(T));
          batch[count++] = dense + offsets[term];
        }
        found.bad_value |= absorb_rows<T>(reduction, finite, totals, batch, count, width, stride.dense);
      }

      for (int64_t i = 0; i < width; ++i) results[i] = narrow<T>(totals[i]);
      if (finite.fails(marks_of<T>(finite, results, width))) {
        for (int64_t i = 0; i < width; ++i) note_result(job, table + i * stride.table, results[i], found);
      }
      for_each_element<T>(width, stride.table, [&](int64_t i, int64_t at) { store(table + at, results[i]); });
    }
  }
  return found;
}

template <class T>
Findings reduce_sorted(const Job& job, const Problem& rows) {
  const Groups groups = group_by_destination(rows);
  const int64_t terms = groups.dense_offsets.size();
  const int64_t tasks = task_count(terms * rows.unit_bytes());
  // Tasks take whole runs, with about the same number of terms.
  const auto first_run = [&](int64_t task) -> size_t {
    const int64_t term = split_point(terms, task, tasks);
    const auto is_done = [&](const Groups::Run& run) { return run.end <= term; };
    return std::partition_point(groups.runs.begin(), groups.runs.end(), is_done) - groups.runs.begin();
  };
  Findings findings = gather_findings(tasks, [&](int64_t task) {
    const size_t first = first_run(task), last = first_run(task + 1);
    return vectorised([&] { return reduce_runs<T>(job, rows, groups, first, last); });
  });
  findings.bad_index = groups.bad_index;
  return findings;
}

}  // namespace

Findings reduce(const Job& job) {
  const Problem rows = fold(job.problem, row_width(job.problem));
  Findings findings;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_same_v<T, Wide<T>>) {
      if (rows.unit_bytes() < kRowBytesToSort) {
        findings = reduce_in_place<T>(job, rows);
        return;
      }
    }
    findings = reduce_sorted<T>(job, rows);
  });
  return findings;
}

}  // namespace safeops::cpu
