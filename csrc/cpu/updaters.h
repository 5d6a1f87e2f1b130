// Visitors that combine each term into its total where that lies.
//
// T is the dtype of the terms. The totals are Wide<T>: the table itself, or a float32 copy of it.
#pragma once

#include "cpu/rows.h"
#include "cpu/walk.h"

namespace safeops::cpu {

template <class T>
__attribute__((noinline, cold)) void note_result(const Job& job, const char* at, T result, Findings& findings) {
  findings.bad_value = true;
  if (overflowed(job.problem.finite, load<T>(at), result)) {
    findings.overflow.add({job.reduction.order.position_of(at - job.problem.table), 0, bits_of(result)});
  }
}

// The usual reductions, known at compile time. kScan stands for any other.
template <Action kAction, class T>
inline Wide<T> combined(const Reduction& reduction, Wide<T> total, T term) {
  if constexpr (kAction == Action::kSum) return add(total, widen(term));
  if constexpr (kAction == Action::kMax || kAction == Action::kMin) {
    return extreme(total, widen(term), kAction == Action::kMax, !std::is_integral_v<T> || reduction.is_signed);
  }
  return reduction.combine(total, reduction.term(term));
}

template <class T, Action kAction>
struct ElementUpdater {
  const Job& job;
  Findings& found;
  MagnitudeTest finite;
  uint64_t seen = 0;

  void visit(char* table, char* dense, int64_t) {
    const T term = load<T>(dense);
    Wide<T> result;
    if constexpr ((kAction == Action::kMax || kAction == Action::kMin) && std::is_floating_point_v<Wide<T>>) {
      // By a mask, since nothing predicts which term wins.
      using Word = std::conditional_t<sizeof(Wide<T>) == 4, uint32_t, uint64_t>;
      const Wide<T> total = load<Wide<T>>(table), value = widen(term);
      const bool wins = (kAction == Action::kMax ? value > total : value < total) | (value != value);
      const Word old = bit_cast<Word>(total);
      result = bit_cast<Wide<T>>(old ^ ((old ^ bit_cast<Word>(value)) & -Word{wins}));
    } else {
      result = combined<kAction>(job.reduction, load<Wide<T>>(table), term);
    }
    // A non-finite term always leaves a non-finite sum, and an extreme never overflows.
    if constexpr (kAction != Action::kSum) seen |= finite.marks(term);
    if constexpr (std::is_same_v<T, Wide<T>> && kAction != Action::kMax && kAction != Action::kMin) {
      if (finite.rejects(result)) note_result(job, table, result, found);
    }
    store(table, result);
  }
  void skip(char*) {}
  Findings findings() const { return {false, found.bad_value || finite.fails(seen), found.overflow}; }
};

// kWidth is 0, or that of contiguous rows so narrow that a loop would cost more than the update.
template <class T, Action kAction, int64_t kWidth = 0>
struct RowUpdater {
  static constexpr bool kUsesTable = true;

  ElementUpdater<T, kAction> elements;
  Unit unit;
  // A row that passes this can be neither a fault nor the cause of one, and needs no other check.
  MagnitudeTest screen;

  static bool has_contiguous(const Unit& unit) {
    return unit.stride.table == sizeof(Wide<T>) && unit.stride.dense == sizeof(T);
  }
  void skip(char*) {}
  void visit(char* table, char* dense, int64_t) {
    using W = Wide<T>;
    if constexpr (kAction != Action::kScan && std::is_floating_point_v<W>) {
      const int64_t width = kWidth ? kWidth : unit.elements;
      if ((kWidth || has_contiguous(unit)) && !(screen.enabled() && screen.fails(marks_of<T>(screen, dense, width)))) {
        const Reduction& reduction = elements.job.reduction;
        return for_each_lane<W>(width, [&](int64_t i) {
          char* const total = table + i * sizeof(W);
          store(total, combined<kAction>(reduction, load<W>(total), load<T>(dense + i * sizeof(T))));
        });
      }
    }
#pragma GCC unroll 1
    for (int64_t i = 0; i < unit.elements; ++i)
      elements.visit(table + i * unit.stride.table, dense + i * unit.stride.dense, 0);
  }
  Findings findings() const { return elements.findings(); }
};

template <class T, Action kAction>
Findings update_as(const Job& job, const Share& share) {
  Findings found;
  const Problem& rows = share.problem;
  const ElementUpdater<T, kAction> elements{job, found, rows.finite};
  if (rows.unit.elements == 1) return walk<false>(share, elements);
  MagnitudeTest screen = rows.finite;
  if (kAction == Action::kSum && screen.enabled()) {
    screen =
        std::is_same_v<T, Wide<T>> ? huge_addend_test(job.dtype) : MagnitudeTest{};  // a copy is checked at the end
  }
  const RowUpdater<T, kAction> updater{elements, rows.unit, screen};
  if constexpr (kAction != Action::kScan && std::is_floating_point_v<Wide<T>>) {
    if constexpr (std::is_same_v<Wide<T>, float>) {
      if (rows.unit.elements == 8 && updater.has_contiguous(rows.unit) && !share.owners) {
        return vectorised([&] { return walk<true>(share, RowUpdater<T, kAction, 8>{elements, rows.unit, screen}); });
      }
    }
    return vectorised([&] { return walk_written_rows(share, updater); });
  } else {
    return walk_written_rows(share, updater);
  }
}

// Applies one share of a reduction whose table holds Wide<T>.
template <class T>
Findings update(const Job& job, const Share& share) {
  if (job.reduction.is_plain_sum()) return update_as<T, Action::kSum>(job, share);
  if constexpr (std::is_floating_point_v<Wide<T>> || (std::is_integral_v<T> && sizeof(T) >= 4)) {
    if (job.reduction.action == Action::kMax) return update_as<T, Action::kMax>(job, share);
    if (job.reduction.action == Action::kMin) return update_as<T, Action::kMin>(job, share);
  }
  return update_as<T, Action::kScan>(job, share);
}

}  // namespace safeops::cpu
