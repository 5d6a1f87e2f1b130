// Extremes and their places in one pass. A destination has one writer, which meets its terms in order.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// kWidth is 1, or else 0 for contiguous rows.
template <class T, int64_t kWidth>
struct PlaceKeeper {
  static constexpr bool kUsesTable = true;

  Places places;
  const char *table, *dense;
  int64_t any_width;
  Wide<T> sign;  // the least is the greatest of the negatives
  MagnitudeTest finite;
  uint64_t seen = 0;

  void visit(char* totals, char* terms, int64_t) {
    using Word = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    const int64_t width = kWidth ? kWidth : any_width, place = places.of_term(terms - dense), none = places.none;
    char* const own_places = places.data + (totals - table) * (8 / sizeof(T));
    seen |= kWidth ? finite.marks(load<T>(terms)) : marks_of<T>(finite, terms, width);
    // With masks and not branches, since nothing predicts which term wins.
    for_each_lane<Wide<T>>(width, [&](int64_t i) {
      const Word total = load<Word>(totals + i * sizeof(T)), term = load<Word>(terms + i * sizeof(T));
      const Wide<T> value = widen(bit_cast<T>(term));
      const bool is_nan = value != value, wins = (sign * value > sign * widen(bit_cast<T>(total))) | is_nan;
      const int64_t old = load<int64_t>(own_places + 8 * i), own = is_nan ? none : place;
      store(totals + i * sizeof(T), static_cast<Word>(total ^ ((total ^ term) & -Word{wins})));
      store(own_places + 8 * i, old ^ ((old ^ own) & -int64_t{wins}));
    });
  }
  void skip(char*) {}
  Findings findings() const { return {false, finite.fails(seen), {}}; }
};

template <class T>
Findings keep_places(const Job& job, const Problem& rows) {
  const Wide<T> sign = job.action == Action::kMax ? 1 : -1;
  const int64_t width = rows.unit.elements;
  // A unit moves its places too, which are worth splitting narrow rows for.
  return on_every_writer(Writers(rows, 8 * width), [&](const Share& share) {
    if (width == 1)
      return walk<false>(share, PlaceKeeper<T, 1>{job.places, rows.table, rows.dense, 1, sign, rows.finite});
    const PlaceKeeper<T, 0> keeper{job.places, rows.table, rows.dense, width, sign, rows.finite};
    return vectorised([&] { return walk_written_rows(share, keeper); });
  });
}

}  // namespace

Findings reduce_with_places(const Job& job, const Problem& rows) {
  Findings findings;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    const bool has_rows = has_contiguous_rows(job.problem);
    if constexpr (std::is_floating_point_v<Wide<T>>) findings = keep_places<T>(job, has_rows ? rows : job.problem);
  });
  return findings;
}

}  // namespace safeops::cpu
