// Extremes and their places in one pass. A destination has one writer, which meets its terms in order.
#include <utility>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// Nothing predicts which term wins, so neither keeper branches on that.
template <class T>
struct Keeper {
  Places places;
  const char *table, *dense;
  Wide<T> sign;  // the least is the greatest of the negatives
  MagnitudeTest finite;
  uint64_t seen = 0;

  char* places_of(const char* totals) const { return places.data + (totals - table) * (8 / sizeof(T)); }

  // Returns a mask of whether the term won, and sets the place that it then leaves.
  static int64_t keep(char* at, const char* term_at, Wide<T> sign, int64_t none, int64_t& place) {
    const auto total = load<WordOf<T>>(at), term = load<WordOf<T>>(term_at);
    const Wide<T> value = widen(bit_cast<T>(term));
    const bool is_nan = value != value, wins = (sign * value > sign * widen(bit_cast<T>(total))) | is_nan;
    store(at, static_cast<WordOf<T>>(total ^ ((total ^ term) & -WordOf<T>{wins})));
    place ^= (place ^ none) & -int64_t{is_nan};
    return -int64_t{wins};
  }
  void skip(char*) {}
};

template <class T>
struct ElementKeeper : Keeper<T> {
  char* nowhere;  // takes the place of a term that loses, so that no place has to be read

  void visit(char* total, char* term, int64_t) {
    this->seen |= this->finite.marks(load<T>(term));
    int64_t place = this->places.of_term(term - this->dense);
    const int64_t wins = this->keep(total, term, this->sign, this->places.none, place);
    char* const targets[] = {nowhere, this->places_of(total)};
    store(targets[wins & 1], place);
  }
  Findings findings() const { return {false, this->finite.fails(this->seen), {}}; }
};

// The walk fetches the totals of a contiguous row. This fetches its places, and takes it up a few rows later.
template <class T>
struct RowKeeper : Keeper<T> {
  static constexpr bool kUsesTable = true;
  static constexpr int kRowsLate = 8;

  int64_t width;
  RowFetcher fetch_places{8 * width};
  std::pair<char*, const char*> waiting[kRowsLate] = {};
  unsigned visits = 0;

  void visit(char* later_totals, const char* later_terms, int64_t) {
    if (later_totals) fetch_places(this->places_of(later_totals));
    const auto row = std::exchange(waiting[visits++ % kRowsLate], {later_totals, later_terms});
    char* const totals = row.first;
    const char* const terms = row.second;
    if (totals == nullptr) return;
    const int64_t own_place = this->places.of_term(terms - this->dense), none = this->places.none;
    const Wide<T> sign = this->sign;
    char* const row_places = this->places_of(totals);
    this->seen |= marks_of<T>(this->finite, terms, width);
    for_each_lane<Wide<T>>(width, [=](int64_t i) {
      int64_t place = own_place;
      const int64_t wins = Keeper<T>::keep(totals + i * sizeof(T), terms + i * sizeof(T), sign, none, place);
      const int64_t old = load<int64_t>(row_places + 8 * i);
      store(row_places + 8 * i, old ^ ((old ^ place) & wins));
    });
  }
  Findings findings() {
#pragma GCC unroll 1
    for (int row = 0; row < kRowsLate; ++row) visit(nullptr, nullptr, 0);
    return {false, this->finite.fails(this->seen), {}};
  }
};

template <class T>
Findings keep_places(const Job& job, const Problem& rows) {
  const Keeper<T> keeper{job.places, rows.table, rows.dense, job.action == Action::kMax ? Wide<T>{1} : Wide<T>{-1},
                         rows.finite};
  const int64_t width = rows.unit.elements;
  // A unit moves its places too, which are worth splitting narrow rows for.
  return on_every_writer(Writers(rows, 8 * width), [&](const Share& share) {
    char nowhere[8];
    if (width == 1) return walk<false>(share, ElementKeeper<T>{keeper, nowhere});
    return vectorised([&] { return walk_written_rows(share, RowKeeper<T>{keeper, width}); });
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
