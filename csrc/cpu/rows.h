// Loops over one row, written so that the compiler vectorises them.
#pragma once

#include "core/job.h"

namespace safeops::cpu {

using Words = uint64_t __attribute__((vector_size(32)));

// The bits of a number of 2, 4 or 8 bytes.
template <class T>
using WordOf = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// Columns whose running totals stay in the first-level cache.
template <class T>
inline constexpr int64_t kTileOf = 4096 / sizeof(Wide<T>);

// Calls body(i, offset of element i), with a constant stride where it can, so that it vectorises.
template <class T, class Body>
inline void for_each_element(int64_t count, int64_t stride, const Body& body) {
  if (stride == sizeof(T)) {
#pragma GCC ivdep  // no caller reads in one step what it wrote in another
    for (int64_t i = 0; i < count; ++i) body(i, i * int64_t{sizeof(T)});
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) body(i, i * stride);
  }
}

// Calls body(i) for i in [0, count), in runs of one vector of T. Rows are often so short that the
// prologue of a general vector loop would cost more than its body.
template <class T, class Body>
inline void for_each_lane(int64_t count, const Body& body) {
  constexpr int64_t kLanes = 32 / sizeof(T);
  int64_t done = 0;
  const auto run = [&](auto lanes) {
#pragma GCC unroll 1
#pragma GCC ivdep
    for (int64_t i = 0; i < decltype(lanes)::value; ++i) body(done + i);
    done += lanes;
  };
  while (done + 2 * kLanes <= count) run(std::integral_constant<int64_t, 2 * kLanes>{});
  if (done == count) return;
  if (done + kLanes <= count) run(std::integral_constant<int64_t, kLanes>{});
  if (done + kLanes / 2 <= count) run(std::integral_constant<int64_t, kLanes / 2>{});
#pragma GCC unroll 1
  for (int64_t left = (count - done) % (kLanes / 2); left > 0; --left) body(done++);
}

// The marks in every word of a vector.
template <class Wordwise>
inline uint64_t marks_in(const Wordwise& seen) {
  uint64_t words[sizeof(seen) / sizeof(uint64_t)], all = 0;
  std::memcpy(words, &seen, sizeof(seen));
  for (const uint64_t word : words) all |= word;
  return all;
}

// The finiteness marks of a row.
template <class T>
inline uint64_t marks_of(const MagnitudeTest& finite, const void* row, int64_t count, int64_t stride = sizeof(T)) {
  const char* bytes = static_cast<const char*>(row);
  const int64_t vectors = stride == sizeof(T) ? count * sizeof(T) / sizeof(Words) : 0;
  Words wide{}, words;
  for (int64_t i = 0; i < vectors; ++i) {
    std::memcpy(&words, bytes + i * sizeof(Words), sizeof(Words));
    finite.mark(words, wide);
  }
  uint64_t seen = wide[0] | wide[1] | wide[2] | wide[3];
  int64_t i = vectors * sizeof(Words) / sizeof(T);
  if (sizeof(T) < sizeof(Bits) && stride == sizeof(T) && (count - i) * sizeof(T) >= sizeof(Bits)) {
    seen |= finite.marks(load<Bits>(bytes + i * sizeof(T)));
    i += sizeof(Bits) / sizeof(T);
  }
#pragma GCC unroll 1
  for (; i < count; ++i) seen |= finite.marks(load<T>(bytes + i * stride));
  return seen;
}

inline constexpr int kRowsAtOnce = 16;

// totals[i] = combine(totals[i], element i of rows[r], r), for each r in order. Four rows go in one
// pass, so that a total stays in a register from one to the next.
template <class T, class Combine>
inline void combine_rows(Wide<T>* __restrict totals, const char* const* rows, int count, int64_t width, int64_t stride,
                         const Combine& combine) {
  int r = 0;
  for (; std::is_floating_point_v<Wide<T>> && r + 4 <= count; r += 4) {
    const char* const four[] = {rows[r], rows[r + 1], rows[r + 2], rows[r + 3]};
    for_each_element<T>(width, stride, [&](int64_t i, int64_t at) {
      Wide<T> total = totals[i];
      for (int k = 0; k < 4; ++k) total = combine(total, load<T>(four[k] + at), r + k);
      totals[i] = total;
    });
  }
  for (; r < count; ++r) {
    const char* const row = rows[r];
    for_each_element<T>(width, stride,
                        [&](int64_t i, int64_t at) { totals[i] = combine(totals[i], load<T>(row + at), r); });
  }
}

// Combines rows into running totals; the usual reductions get loops of their own. Returns whether
// a term is non-finite, except for a plain sum, whose result shows that.
template <class T>
inline bool absorb_rows(const Reduction& reduction, const MagnitudeTest& finite, Wide<T>* totals,
                        const char* const* rows, int count, int64_t width, int64_t stride) {
  using W = Wide<T>;
  const auto absorb = [&](const auto& combine) { combine_rows<T>(totals, rows, count, width, stride, combine); };
  if (reduction.is_plain_sum()) {
    absorb([](W total, T term, int) { return add(total, widen(term)); });
    return false;
  }
  if (std::is_floating_point_v<W> && reduction.action == Action::kMax) {
    absorb([](W total, T term, int) { return extreme(total, widen(term), true, true); });
  } else if (std::is_floating_point_v<W> && reduction.action == Action::kMin) {
    absorb([](W total, T term, int) { return extreme(total, widen(term), false, true); });
  } else {
    absorb([&](W total, T term, int) { return reduction.combine(total, reduction.term(term)); });
  }
  uint64_t seen = 0;
  for (int r = 0; r < count; ++r) seen |= marks_of<T>(finite, rows[r], width, stride);
  return finite.fails(seen);
}

}  // namespace safeops::cpu
