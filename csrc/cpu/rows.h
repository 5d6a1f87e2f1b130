// Loops over one row, written so that the compiler vectorises them.
#pragma once

#include "core/job.h"

namespace safeops::cpu {

// Columns whose running totals stay in the first-level cache.
template <class T>
inline constexpr int64_t kTileOf = 4096 / sizeof(Wide<T>);

// Calls body(i, offset of element i), with a constant stride where it can, so that it vectorises.
template <class T, class Body>
inline void for_each_element(int64_t count, int64_t stride, const Body& body) {
  if (stride == sizeof(T)) {
    for (int64_t i = 0; i < count; ++i) body(i, i * int64_t{sizeof(T)});
  } else {
    for (int64_t i = 0; i < count; ++i) body(i, i * stride);
  }
}

// The finiteness marks of a row.
template <class T>
inline uint64_t marks_of(const MagnitudeTest& finite, const void* row, int64_t count, int64_t stride = sizeof(T)) {
  const char* bytes = static_cast<const char*>(row);
  const int64_t words = stride == sizeof(T) ? count * sizeof(T) / 8 : 0;
  uint64_t seen = 0;
  for (int64_t i = 0; i < words; ++i) finite.mark(load<uint64_t>(bytes + 8 * i), seen);
  for (int64_t i = words * 8 / sizeof(T); i < count; ++i) seen |= finite.marks(load<T>(bytes + i * stride));
  return seen;
}

// Combines a row into running totals. The usual reductions get loops of their own.
template <class T>
inline void absorb_row(const Reduction& reduction, Wide<T>* totals, const char* row, int64_t count, int64_t stride) {
  const auto absorb = [&](const auto& combine) {
    for_each_element<T>(count, stride,
                        [&](int64_t i, int64_t at) { totals[i] = combine(totals[i], load<T>(row + at)); });
  };
  if (reduction.is_plain_sum()) return absorb([](Wide<T> total, T term) { return add(total, widen(term)); });
  if constexpr (std::is_floating_point_v<Wide<T>>) {
    if (reduction.action == Action::kMax) {
      return absorb([](Wide<T> total, T term) { return extreme(total, widen(term), true, true); });
    }
    if (reduction.action == Action::kMin) {
      return absorb([](Wide<T> total, T term) { return extreme(total, widen(term), false, true); });
    }
  }
  absorb([&](Wide<T> total, T term) { return reduction.combine(total, reduction.term(term)); });
}

}  // namespace safeops::cpu
