// Scatter with a reduction in a 16-bit dtype, for a table that is too large to copy to float32; and the gradient of
// bags.
//
// Each thread sorts its terms by destination, and keeps each total in float32 until it is complete.
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/updaters.h"

namespace safeops::cpu {
namespace {

constexpr int64_t kSortCostInBytes = 64;
constexpr int kDigitBits = 11;

struct Term {
  uint64_t key;       // of its destination
  const char* dense;  // with shared rows, this points to the number of its row
};

struct TermLister {
  static constexpr bool kUsesTable = false;

  ScratchVector<Term>& terms;
  const char* table;
  Divider to_key;
  bool has_shared_rows;

  void visit(char* destination, char* dense, int64_t) {
    if (has_shared_rows && load<int64_t>(dense) < 0) return;
    terms.push_back({static_cast<uint64_t>(to_key.divide(destination - table)), dense});
  }
  void skip(char*) {}
  FaultFlags flags() const { return {}; }
};

// Stable, so that terms combine in the order of the index.
void sort_by_key(ScratchVector<Term>& terms, uint64_t key_count) {
  const auto by_key = [](const Term& a, const Term& b) { return a.key < b.key; };
  if (std::is_sorted(terms.begin(), terms.end(), by_key)) return;
  if (terms.size() < 1 << (kDigitBits - 3)) return std::stable_sort(terms.begin(), terms.end(), by_key);
  ScratchVector<Term> sorted(terms.size());
  for (int shift = 0; (key_count - 1) >> shift != 0; shift += kDigitBits) {
    const auto digit = [&](const Term& term) { return term.key >> shift & ((1 << kDigitBits) - 1); };
    size_t cursors[1 << kDigitBits] = {}, placed = 0;
    for (const Term& term : terms) ++cursors[digit(term)];
    for (size_t& cursor : cursors) placed += std::exchange(cursor, placed);
    for (const Term& term : terms) sorted[cursors[digit(term)]++] = term;
    terms.swap(sorted);
  }
}

template <class T>
inline FaultFlags reduce_runs(const Job& job, const Problem& rows, const ScratchVector<Term>& terms,
                              int64_t bytes_per_key) {
  constexpr int64_t kTile = kTileOf<T>;
  alignas(64) Wide<T> totals[kTile];
  alignas(64) T results[kTile];
  const MagnitudeTest finite = rows.finite;
  const Offsets stride = rows.unit.stride;
  const size_t ahead = rows_ahead(2 * rows.unit_bytes());
  const RowFetcher fetch_row(rows.unit_bytes());
  const SharedRows shared = rows.shared;
  const auto source_of = [&](const Term& term) {
    return shared.numbers ? rows.dense + load<int64_t>(term.dense) * shared.stride : term.dense;
  };
  FaultFlags found;

  for (size_t begin = 0, end; begin < terms.size(); begin = end) {
    for (end = begin + 1; end < terms.size() && terms[end].key == terms[begin].key;) ++end;
    for (int64_t column = 0; column < rows.unit.elements; column += kTile) {
      const int64_t width = std::min(kTile, rows.unit.elements - column);
      const auto row_of = [&](const Term& term) {
        return rows.table + term.key * bytes_per_key + column * stride.table;
      };
      char* const table = row_of(terms[begin]);

      for_each_element<T>(width, stride.table, [&](int64_t i, int64_t at) { totals[i] = widen(load<T>(table + at)); });
      for (size_t term = begin; term < end;) {
        const char* batch[kRowsAtOnce];
        Wide<T> scales[kRowsAtOnce];
        int count = 0;
        for (; count < kRowsAtOnce && term < end; ++term) {
          if (term + ahead < terms.size()) {
            fetch_row(source_of(terms[term + ahead]), column * stride.dense);
            if (term + ahead >= end) fetch_row(row_of(terms[term + ahead]));
          }
          if (shared.scales)
            scales[count] = widen(load<T>(shared.scales + (terms[term].dense - shared.numbers) / 8 * sizeof(T)));
          batch[count++] = source_of(terms[term]) + column * stride.dense;
        }
        if (shared.scales) {
          combine_rows<T>(totals, batch, count, width, stride.dense,
                          [&](Wide<T> total, T term, int r) { return add(total, multiply(scales[r], widen(term))); });
        } else {
          found.bad_value |= absorb_rows<T>(job.reduction, finite, totals, batch, count, width, stride.dense);
        }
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

}  // namespace

FaultFlags reduce_sorted(const Job& job, const Problem& rows) {
  Problem listed = rows;
  if (rows.shared.numbers) {  // the ids are contiguous, so there is one axis
    listed.dense = const_cast<char*>(rows.shared.numbers);
    listed.axes[0].stride.dense = 8;
  }
  const Writers writers(listed, kSortCostInBytes);
  const KeySpace space = key_space(rows);
  std::vector<ScratchVector<Term>> terms(writers.tasks());
  // Every allocation comes before the first write, so that running out leaves the table as it was.
  FaultFlags flags = merge_over_tasks(writers.tasks(), [&](int64_t task) {
    terms[task].reserve(rows.units / writers.tasks() * 9 / 8);
    const TermLister lister{terms[task], rows.table, Divider::by(space.bytes_per_key), rows.shared.numbers != nullptr};
    const FaultFlags found = iterate_written_rows(writers.partition(task), lister);
    sort_by_key(terms[task], space.count);
    return found;
  });

  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (!std::is_same_v<T, Wide<T>> || std::is_floating_point_v<T>) {
      flags.merge(merge_over_tasks(writers.tasks(), [&](int64_t task) {
        return with_simd([&] { return reduce_runs<T>(job, rows, terms[task], space.bytes_per_key); });
      }));
    }
  });
  return flags;
}

}  // namespace safeops::cpu
