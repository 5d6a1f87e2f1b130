// The usual bag: a sum or a mean of contiguous float32 or bfloat16 rows, by contiguous ids. Its totals never leave
// the registers, and an id costs about ten instructions.
#include <utility>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

constexpr int64_t kBagsAtOnce = 16;
constexpr int64_t kIdsAhead = 32;
constexpr int kMostTileBytes = 256;

// The totals of one vector of a row.
template <class T, int kBytes>
struct Totals {
  using Floats = Vector<float, kBytes>;
  using Lanes = Vector<uint32_t, kBytes>;

  Floats even{}, odd{};  // of float32, all are even

  template <bool kIsScaled>
  void add(const char* address, float scale) {
    const auto add_to = [scale](Floats& total, const Lanes& bits) {
      total += kIsScaled ? scale * reinterpret_cast<Floats>(bits) : reinterpret_cast<Floats>(bits);
    };
    Lanes bits;
    std::memcpy(&bits, address, kBytes);
    if constexpr (std::is_same_v<T, float>) return add_to(even, bits);
    // A bfloat16 is the top of a float, so the even and the odd ones each take one instruction to widen.
    add_to(even, bits << 16);
    add_to(odd, bits & 0xffff0000u);
  }

  void divide(float by) { even /= by, odd /= by; }

  void round_into(Lanes& bits) const {
    bits = reinterpret_cast<Lanes>(even);
    if constexpr (std::is_same_v<T, float>) return;
    const auto to_nearest_even = [](const Floats& sums, Lanes& top) {
      const Lanes own = reinterpret_cast<Lanes>(sums);
      top = (sums == sums ? own + 0x7fffu + (own >> 16 & 1) : own | 0x7fc00000u) & 0xffff0000u;
    };
    Lanes low;
    to_nearest_even(even, low);
    to_nearest_even(odd, bits);
    bits |= low >> 16;
  }
};

// The ids of segments, which count up from 0.
struct Consecutive {};

// Sums kBytes of each row from byte `column` on, for bags [first, last).
template <class T, class Index, bool kIsScaled, int kVectorBytes, int64_t kBytes>
inline void sum_tile(const Bags& given, const Problem& rows, int64_t first, int64_t last, int64_t column,
                     FaultFlags& found) {
  constexpr bool kHasIds = !std::is_same_v<Index, Consecutive>;
  constexpr int kVectors = kBytes / kVectorBytes;
  const Bags bags = given;
  const MagnitudeTest finite = rows.finite;
  const char *const ids = rows.index.data, *const table = rows.table + column;
  const int64_t row_stride = rows.indexed_stride, row_bytes = rows.unit_bytes();
  const uint64_t plain = plain_limit(rows.rule);
  const bool may_straddle = (reinterpret_cast<uintptr_t>(table) | row_stride) % std::min(kBytes, kLineBytes) != 0;
  char* out = rows.dense + first * row_bytes + column;
  Vector<uint64_t, kVectorBytes> seen{};
  for (int64_t bag = first, end = bags.begin(first); bag < last; ++bag, out += row_bytes) {
    const int64_t begin = std::exchange(end, bags.begin(bag + 1)), ahead = end + kIdsAhead <= bags.ids ? kIdsAhead : 0;
    int64_t members = end - begin;
    Totals<T, kVectorBytes> totals[kVectors];
    for (int64_t id = begin; id < end; ++id) {
      int64_t index = id;
      if constexpr (kHasIds) {
        const uint64_t later = static_cast<uint64_t>(load<Index>(ids + (id + ahead) * sizeof(Index))) * row_stride;
        for (int64_t line = 0; line < kBytes; line += kLineBytes) prefetch(table, later + line);
        if (may_straddle) prefetch(table, later + kBytes - 1);
        index = load<Index>(ids + id * sizeof(Index));
        if (__builtin_expect(static_cast<uint64_t>(index) >= plain, false) && !rows.rule.selects(index)) {
          found.bad_index |= rows.rule.offends(index);
          --members;
          continue;
        }
      }
      const float scale = kIsScaled ? widen(load<T>(bags.scales + id * sizeof(T))) : 1;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        totals[v].template add<kIsScaled>(table + index * row_stride + v * kVectorBytes, scale);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      if (bags.is_mean) totals[v].divide(static_cast<float>(std::max<int64_t>(members, 1)));
      Vector<uint32_t, kVectorBytes> bits;
      totals[v].round_into(bits);
      finite.mark(reinterpret_cast<decltype(seen)>(bits), seen);
      std::memcpy(out + v * kVectorBytes, &bits, kVectorBytes);
    }
  }
  found.bad_value |= finite.fails(marks_in(seen));
}

// The last tile of a row may overlap the one before it, and then writes the same results again.
template <class T, class Index, bool kIsScaled>
FaultFlags sum_bags_as(const Bags& bags, const Problem& rows, int64_t first, int64_t last) {
  const int64_t bytes = rows.unit_bytes();
  return with_widest_vectors(bytes, [&](auto vector_bytes) {
    constexpr int kVector = vector_bytes;
    constexpr int kMost = std::min<int>(kMostTileBytes, 2 * sizeof(T) * kVector);  // eight registers of totals
    FaultFlags found;
    for (int64_t bag = first; bag < last; bag += kBagsAtOnce) {
      for (int64_t done = 0, tile; done < bytes; done += tile) {
        for (tile = kVector; tile < kMost && tile < bytes - done && 2 * tile <= bytes;) tile *= 2;
        const int64_t column = std::min(done, bytes - tile), end = std::min(bag + kBagsAtOnce, last);
        const auto sum_if = [&](auto size) {
          if constexpr (size >= kVector && size <= kMost) {
            if (tile == size) sum_tile<T, Index, kIsScaled, kVector, size>(bags, rows, bag, end, column, found);
          }
        };
        sum_if(std::integral_constant<int, 32>{});
        sum_if(std::integral_constant<int, 64>{});
        sum_if(std::integral_constant<int, 128>{});
        sum_if(std::integral_constant<int, 256>{});
      }
    }
    return found;
  });
}

template <class T>
FaultFlags sum_bags_of(const Bags& bags, const Problem& rows, int64_t first, int64_t last) {
  if (rows.index.data == nullptr) return sum_bags_as<T, Consecutive, false>(bags, rows, first, last);
  FaultFlags found;
  with_index_type(rows, [&](auto index_type) {
    using Index = typename decltype(index_type)::type;
    found = (bags.scales ? sum_bags_as<T, Index, true> : sum_bags_as<T, Index, false>)(bags, rows, first, last);
  });
  return found;
}

}  // namespace

bool suits_register_sums(const Job& job, const Problem& rows) {
  const bool are_ids_contiguous =
      rows.index.data == nullptr || (rows.rank == 1 && rows.axes[0].stride.index == (rows.index.is_64_bit ? 8 : 4));
  return (job.dtype == Dtype::kFloat || job.dtype == Dtype::kBFloat16) && job.reduction.action == Action::kSum &&
         rows.unit.stride.table == rows.element_size && rows.unit_bytes() >= 32 && are_ids_contiguous;
}

FaultFlags sum_bags_in_registers(const Job& job, const Problem& rows, int64_t first, int64_t last) {
  return (job.dtype == Dtype::kFloat ? sum_bags_of<float> : sum_bags_of<BFloat16>)(job.bags, rows, first, last);
}

}  // namespace safeops::cpu
