// Visitors that combine each term into its total where that lies.
//
// T is the dtype of the terms. The totals are Wide<T>: the table itself, or a float32 copy of it.
#pragma once

#include "cpu/iterator.h"
#include "cpu/rows.h"

namespace safeops::cpu {

template <class T>
__attribute__((noinline, cold)) void note_result(const Job& job, const char* at, T result, FaultFlags& flags) {
  flags.bad_value = true;
  if (overflowed(job.problem.finite, load<T>(at), result)) {
    flags.overflow.add({job.reduction.order.position_of(at - job.problem.table), 0, bits_of(result)});
  }
}

// The usual reductions, known at compile time. kScan stands for any other.
template <Action kAction, class T>
inline Wide<T> combined(const Reduction& reduction, Wide<T> total, T term) {
  if constexpr (kAction == Action::kSum) return add(total, widen(term));
  if constexpr (kAction == Action::kProduct) return multiply(total, widen(term));
  if constexpr (kAction == Action::kMax || kAction == Action::kMin) {
    return extreme(total, widen(term), kAction == Action::kMax, !std::is_integral_v<T> || reduction.is_signed);
  }
  return reduction.combine(total, reduction.term(term));
}

template <class T, Action kAction>
struct ElementUpdater {
  const Job& job;
  FaultFlags& found;
  MagnitudeTest finite;
  // A term of a sum or an extreme that passes this can be neither a fault nor the cause of one.
  MagnitudeTest screen;
  uint64_t seen = 0;

  void visit(char* table, char* dense, int64_t) {
    const T term = load<T>(dense);
    Wide<T> result;
    if constexpr ((kAction == Action::kMax || kAction == Action::kMin) && std::is_floating_point_v<Wide<T>>) {
      // By a mask, since nothing predicts which term wins.
      using Word = WordOf<Wide<T>>;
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
      const bool is_suspect = kAction != Action::kSum || screen.rejects(term);
      if (__builtin_expect(is_suspect && finite.rejects(result), false)) note_result(job, table, result, found);
    }
    store(table, result);
  }
  void skip(char*) {}
  FaultFlags flags() const { return {false, found.bad_value || finite.fails(seen), found.overflow}; }
};

template <class T, Action kAction>
inline constexpr bool kHasScreen =
    std::is_floating_point_v<Wide<T>> && kAction != Action::kScan && kAction != Action::kProduct;

// kWidth is 0, or that of contiguous rows so narrow that a loop would cost more than the update.
template <class T, Action kAction, int64_t kWidth = 0>
struct RowUpdater {
  static constexpr bool kUsesTable = true;

  ElementUpdater<T, kAction> elements;
  Unit unit;

  static bool has_contiguous(const Unit& unit) {
    return unit.stride.table == sizeof(Wide<T>) && unit.stride.dense == sizeof(T);
  }
  void skip(char*) {}
  void visit(char* table, char* dense, int64_t) {
    using W = Wide<T>;
    if constexpr (kHasScreen<T, kAction>) {
      const int64_t width = kWidth ? kWidth : unit.elements;
      const MagnitudeTest& screen = elements.screen;
      const Reduction& reduction = elements.job.reduction;
      const auto update = [&](char* total, int64_t i) {
        store(total, combined<kAction>(reduction, load<W>(total), load<T>(dense + i * sizeof(T))));
      };
      const bool has_contiguous_terms = kWidth || unit.stride.dense == sizeof(T);
      if (has_contiguous_terms && !(screen.enabled() && screen.fails(marks_of<T>(screen, dense, width)))) {
        if (kWidth || unit.stride.table == sizeof(W))
          return for_each_lane<W>(width, [&](int64_t i) { update(table + i * sizeof(W), i); });
        if constexpr (kAction == Action::kSum) {  // an extreme would branch
          const int64_t stride = unit.stride.table;
#pragma GCC unroll 4
          for (int64_t i = 0; i < width; ++i) update(table + i * stride, i);
          return;
        }
      }
    }
    const auto [count, stride] = unit;
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; ++i) elements.visit(table + i * stride.table, dense + i * stride.dense, 0);
  }
  FaultFlags flags() const { return elements.flags(); }
};

template <class T, Action kAction>
FaultFlags update_as(const Job& job, const Partition& partition) {
  FaultFlags found;
  const Problem& rows = partition.problem;
  MagnitudeTest screen = rows.finite;
  if (kAction == Action::kSum && screen.enabled()) {
    screen =
        std::is_same_v<T, Wide<T>> ? huge_addend_test(job.dtype) : MagnitudeTest{};  // a copy is checked at the end
  }
  const ElementUpdater<T, kAction> elements{job, found, rows.finite, screen};
  if (rows.unit.elements == 1 && !partition.owners) return iterate<false>(partition, elements);
  const RowUpdater<T, kAction> updater{elements, rows.unit};
  if constexpr (kHasScreen<T, kAction>) {
    if constexpr (std::is_same_v<Wide<T>, float>) {
      if (rows.unit.elements == 8 && updater.has_contiguous(rows.unit) && !partition.owners) {
        return with_simd([&] { return iterate<true>(partition, RowUpdater<T, kAction, 8>{elements, rows.unit}); });
      }
    }
    return with_simd([&] { return iterate_written_rows(partition, updater); });
  } else {
    return iterate_written_rows(partition, updater);
  }
}

// Applies one partition of a reduction whose table holds Wide<T>.
template <class T>
FaultFlags update(const Job& job, const Partition& partition) {
  if (job.reduction.is_plain_sum()) return update_as<T, Action::kSum>(job, partition);
  if constexpr (std::is_floating_point_v<Wide<T>> || (std::is_integral_v<T> && sizeof(T) >= 4)) {
    if (job.reduction.action == Action::kMax) return update_as<T, Action::kMax>(job, partition);
    if (job.reduction.action == Action::kMin) return update_as<T, Action::kMin>(job, partition);
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (job.reduction.action == Action::kProduct) return update_as<T, Action::kProduct>(job, partition);
  }
  return update_as<T, Action::kScan>(job, partition);
}

}  // namespace safeops::cpu
