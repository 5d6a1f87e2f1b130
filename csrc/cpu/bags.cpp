// embedding_bag. A thread owns whole bags, and keeps each total in float32 or wider.
#include "core/bags.h"

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// Sums 32 * kVectors bytes of each row in registers. next_row(scale) gives the rows, and null for none.
template <class T, int kVectors, class NextRow>
inline void sum_in_registers(float* totals, int64_t count, const NextRow& next_row) {
  using Floats = float __attribute__((vector_size(32)));
  using Pairs = uint32_t __attribute__((vector_size(32)));
  constexpr int kParts = sizeof(float) / sizeof(T);
  Floats sums[kVectors][kParts] = {};
  for (; count > 0; --count) {
    float scale = 1;
    const char* const row = next_row(scale);
    if (row == nullptr) continue;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Pairs bits;
      std::memcpy(&bits, row + 32 * v, 32);
      if constexpr (kParts == 1) {
        sums[v][0] += scale * reinterpret_cast<Floats>(bits);
      } else {  // a bfloat16 is the top of a float, so the even and the odd ones each take one instruction
        sums[v][0] += scale * reinterpret_cast<Floats>(bits << 16);
        sums[v][1] += scale * reinterpret_cast<Floats>(bits & 0xffff0000u);
      }
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    if constexpr (kParts == 1) {
      std::memcpy(totals + 8 * v, &sums[v][0], 32);
    } else {
      float even[8], odd[8];
      std::memcpy(even, &sums[v][0], 32);
      std::memcpy(odd, &sums[v][1], 32);
      for (int i = 0; i < 8; ++i) totals[16 * v + 2 * i] = even[i], totals[16 * v + 2 * i + 1] = odd[i];
    }
  }
}

// The usual bag: a sum of narrow, contiguous rows by contiguous ids. Returns how many ids selected a row.
template <class T>
inline int64_t sum_narrow_rows(const Bags& bags, const Problem& rows, int64_t begin, int64_t end, float* totals,
                               bool& bad_index) {
  const IndexRule rule{rows.rule.size, rows.rule.skipped};
  const bool is_64_bit = rows.index.is_64_bit;
  const char *const ids = rows.index.data, *const table = rows.table, *const scales = bags.scales;
  const int64_t bytes = rows.unit_bytes(), row_stride = rows.indexed_stride, ahead = rows_ahead(bytes),
                last = bags.ids - 1;
  const auto id_at = [=](int64_t id) { return is_64_bit ? load<int64_t>(ids + 8 * id) : load<int32_t>(ids + 4 * id); };
  int64_t members = 0, done = 0;
  const auto sum = [&](auto vectors) {
    for (; done + 32 * vectors <= bytes; done += 32 * vectors) {
      int64_t id = begin;
      members = end - begin;
      sum_in_registers<T, vectors>(totals + done / sizeof(T), end - begin, [&](float& scale) -> const char* {
        const uint64_t later = id_at(std::min(id + ahead, last));
        for (int64_t line = 0; line < 32 * vectors; line += kLineBytes)
          prefetch(table, later * row_stride + done + line);
        const int64_t index = id_at(id);
        if (scales) scale = widen(load<T>(scales + id * sizeof(T)));
        ++id;
        if (__builtin_expect(rule.selects(index), true)) return table + index * row_stride + done;
        bad_index |= rule.offends(index);
        --members;
        return nullptr;
      });
    }
  };
  if constexpr (sizeof(T) == 4) sum(std::integral_constant<int, 8>{});
  sum(std::integral_constant<int, 4>{});
  sum(std::integral_constant<int, 2>{});
  sum(std::integral_constant<int, 1>{});
  return members;
}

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
  const RowFetcher fetch_row(rows.unit_bytes());
  constexpr bool kHasNarrowSum = std::is_same_v<T, float> || std::is_same_v<T, BFloat16>;
  const bool is_narrow_sum = kHasNarrowSum && job.reduction.is_plain_sum() && stride == sizeof(T) &&
                             rows.unit_bytes() % 32 == 0 && rows.unit_bytes() <= 2 * kPrefetchedBytes &&
                             id_stride == (ids.is_64_bit ? 8 : 4);
  Findings found;

  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t begin = bags.begin(bag), end = bags.begin(bag + 1);
    for (int64_t column = 0; column < columns; column += kTileOf<T>) {
      const int64_t width = std::min(kTileOf<T>, columns - column);
      const char* const table = rows.table + column * stride;
      int64_t members = 0;
      if constexpr (kHasNarrowSum) {
        if (is_narrow_sum)
          members = sum_narrow_rows<T>(bags, rows, begin, std::max(begin, end), totals, found.bad_index);
      }
      if (!is_narrow_sum) std::fill_n(totals, width, job.reduction.identity<Wide<T>>());
      for (int64_t id = begin; !is_narrow_sum && id < end;) {
        const char* batch[kRowsAtOnce];
        Wide<T> scales[kRowsAtOnce];
        int count = 0;
        for (; count < kRowsAtOnce && id < end; ++id) {
          const int64_t index = index_at(id), ahead = id + kRowsAtOnce < bags.ids ? index_at(id + kRowsAtOnce) : -1;
          if (rule.selects(ahead)) fetch_row(table + ahead * row_stride);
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
