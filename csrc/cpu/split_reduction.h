// Note [Split reduction]
//
// Threads that split scattered rows by destination each end up streaming the whole source, because
// the hardware prefetches their neighbours' rows too; and narrow rows cannot be split that way at all.
// So where the table is small beside the source, the second half of the terms goes into a second
// table, which is merged in afterwards. It is always two, so that no result depends on the threads.
#pragma once

#include "cpu/scratch.h"
#include "cpu/updaters.h"

namespace safeops::cpu {

// Runs body(begin, end) over parts of a table of `count` totals.
template <class Body>
FaultFlags on_every_part(int64_t count, const Body& body) {
  const int64_t parts = task_count(count * 8);
  return merge_over_tasks(
      parts, [&](int64_t part) { return body(split_point(count, part, parts), split_point(count, part + 1, parts)); });
}

template <class T, Action kAction>
FaultFlags merge_totals(const Job& job, char* table, const Wide<T>* second, Wide<T> identity, int64_t count) {
  using W = Wide<T>;
  using Word = WordOf<W>;
  const bool is_shared = job.is_in_place && std::is_same_v<T, W>;
  return on_every_part(count, [&](int64_t begin, int64_t end) {
    constexpr int64_t kRow = 64;
    FaultFlags found;
    // Only a sum in its own dtype can go wrong here. The terms of the rest have been tested, or will show later.
    const bool is_checked = kAction == Action::kSum && std::is_same_v<T, W> && job.problem.finite.enabled();
    const MagnitudeTest finite = is_checked ? job.problem.finite : MagnitudeTest{};
    const MagnitudeTest screen = is_checked ? huge_addend_test(job.dtype) : MagnitudeTest{};
    RowUpdater<W, kAction> updater{{job, found, finite, screen}, {kRow, {0, sizeof(W), sizeof(W)}}};
    return with_simd([&] {
      for (int64_t at = begin; at < end; at += kRow) {
        updater.unit.elements = std::min(kRow, end - at);
        char *const totals = table + at * sizeof(W), *const terms =
                                                         reinterpret_cast<char*>(const_cast<W*>(second + at));
        const auto is_unreached = [&](int64_t i) { return bit_cast<Word>(second[at + i]) == bit_cast<Word>(identity); };
        int unreached = 0;
        for (int64_t i = 0; is_shared && i < updater.unit.elements; ++i) unreached += is_unreached(i);
        if (unreached == 0) updater.visit(totals, terms, 0);
        for (int64_t i = 0; unreached > 0 && i < updater.unit.elements; ++i) {
          if (!is_unreached(i)) updater.elements.visit(totals + i * sizeof(W), terms + i * sizeof(W), 0);
        }
      }
      return updater.flags();
    });
  });
}

// Applies a whole reduction whose table holds Wide<T>, and has `count` of them with no gap (0 if it has gaps).
template <class T>
FaultFlags update_all(const Job& job, const Problem& rows, int64_t count) {
  using W = Wide<T>;
  if constexpr (std::is_floating_point_v<W> || std::is_same_v<W, uint64_t>) {
    const Reduction& reduction = job.reduction;
    if (reduction.action != Action::kProduct && !reduction.is_scaled && suits_split_reduction(rows, count)) {
      const auto second = new_scratch<W>(count);
      const W identity = reduction.action == Action::kSum ? static_cast<W>(-0.0) : reduction.identity<W>();
      on_every_part(count, [&](int64_t begin, int64_t end) {
        std::fill(second.get() + begin, second.get() + end, identity);
        return FaultFlags{};
      });
      const Problem early = slice(rows, 0, 0, rows.units / 2);
      Problem late = slice(rows, 0, rows.units / 2, rows.units);
      late.table = reinterpret_cast<char*>(second.get());
      if (reduction.action == Action::kSum) late.finite = {};  // the merge will see what it made
      const int64_t threads = reader_tasks(rows);
      const Writers first(early, 0, threads - threads / 2), last(late, 0, std::max<int64_t>(threads / 2, 1));
      FaultFlags found = merge_over_tasks(first.tasks() + last.tasks(), [&](int64_t task) {
        return update<T>(job, task < first.tasks() ? first.partition(task) : last.partition(task - first.tasks()));
      });
      const auto merge = reduction.action == Action::kSum   ? merge_totals<T, Action::kSum>
                         : reduction.action == Action::kMax ? merge_totals<T, Action::kMax>
                                                            : merge_totals<T, Action::kMin>;
      found.merge(merge(job, rows.table, second.get(), identity, count));
      return found;
    }
  }
  return on_every_writer(rows, [&](const Partition& partition) { return update<T>(job, partition); });
}

}  // namespace safeops::cpu
