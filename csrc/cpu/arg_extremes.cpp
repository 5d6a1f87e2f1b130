// Extremes and their positions in one pass. A destination has one writer, which meets its terms in order.
#include <cmath>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// Nothing predicts which term wins, so neither keeper branches on that.
template <class T>
struct Keeper {
  ArgExtremes args;
  const char *table, *dense;
  Wide<T> sign;  // the least is the greatest of the negatives
  MagnitudeTest finite;
  uint64_t seen = 0;

  char* args_of(const char* totals) const { return args.data + (totals - table) * (8 / sizeof(T)); }
  void skip(char*) {}
};

// With kIsVector the source has one line, so that a position needs no division.
template <class T, bool kIsVector>
struct ElementKeeper : Keeper<T> {
  void visit(char* total, char* term, int64_t) {
    const auto word = load<WordOf<T>>(term), old = load<WordOf<T>>(total);
    const Wide<T> value = this->sign * widen(bit_cast<T>(word));
    const uint64_t offset = term - this->dense;
    int64_t arg = kIsVector ? offset / sizeof(T) : this->args.of_term(offset);
    bool wins = value > this->sign * widen(bit_cast<T>(old));
    if (__builtin_expect(!std::isfinite(value), false)) {
      this->seen |= this->finite.marks(word);
      if (value != value) wins = true, arg = this->args.none;
    }
    store(total, static_cast<WordOf<T>>(old ^ ((old ^ word) & -WordOf<T>{wins})));
    const int64_t old_arg = load<int64_t>(this->args_of(total));
    store(this->args_of(total), old_arg ^ ((old_arg ^ arg) & -int64_t{wins}));
  }
  FaultFlags flags() const { return {false, this->finite.fails(this->seen), {}}; }
};

// The iterator fetches the totals of a contiguous row. This fetches its positions, and takes it up a few rows later.
template <class T>
struct RowKeeper : Keeper<T> {
  static constexpr bool kUsesTable = true;
  static constexpr int kRowsLate = 8;

  int64_t width;
  RowFetcher fetch_args{8 * width};
  std::pair<char*, const char*> waiting[kRowsLate] = {};
  unsigned visits = 0;

  // Returns a mask of whether the term won, and sets the position that it then leaves.
  static int64_t keep(char* at, const char* term_at, Wide<T> sign, int64_t none, int64_t& arg) {
    const auto total = load<WordOf<T>>(at), term = load<WordOf<T>>(term_at);
    const Wide<T> value = widen(bit_cast<T>(term));
    const bool is_nan = value != value, wins = (sign * value > sign * widen(bit_cast<T>(total))) | is_nan;
    store(at, static_cast<WordOf<T>>(total ^ ((total ^ term) & -WordOf<T>{wins})));
    arg ^= (arg ^ none) & -int64_t{is_nan};
    return -int64_t{wins};
  }

  void visit(char* later_totals, const char* later_terms, int64_t) {
    if (later_totals) fetch_args(this->args_of(later_totals));
    const auto row = std::exchange(waiting[visits++ % kRowsLate], {later_totals, later_terms});
    char* const totals = row.first;
    const char* const terms = row.second;
    if (totals == nullptr) return;
    const int64_t own_arg = this->args.of_term(terms - this->dense), none = this->args.none;
    const Wide<T> sign = this->sign;
    char* const row_args = this->args_of(totals);
    this->seen |= marks_of<T>(this->finite, terms, width);
    for_each_lane<Wide<T>>(width, [=](int64_t i) {
      int64_t arg = own_arg;
      const int64_t wins = keep(totals + i * sizeof(T), terms + i * sizeof(T), sign, none, arg);
      const int64_t old = load<int64_t>(row_args + 8 * i);
      store(row_args + 8 * i, old ^ ((old ^ arg) & wins));
    });
  }
  FaultFlags flags() {
#pragma GCC unroll 1
    for (int row = 0; row < kRowsLate; ++row) visit(nullptr, nullptr, 0);
    return {false, this->finite.fails(this->seen), {}};
  }
};

template <class T>
FaultFlags keep_args(const Job& job, const Problem& rows) {
  const Keeper<T> keeper{job.args, rows.table, rows.dense, job.action == Action::kMax ? Wide<T>{1} : Wide<T>{-1},
                         rows.finite};
  const int64_t width = rows.unit.elements;
  // A unit moves its positions too, which are worth splitting narrow rows for.
  return on_every_writer(Writers(rows, 8 * width), [&](const Partition& partition) {
    if (width == 1 && rows.units == job.args.none) return iterate<false>(partition, ElementKeeper<T, true>{keeper});
    if (width == 1) return iterate<false>(partition, ElementKeeper<T, false>{keeper});
    return with_simd([&] { return iterate_written_rows(partition, RowKeeper<T>{keeper, width}); });
  });
}

}  // namespace

FaultFlags reduce_with_args(const Job& job, const Problem& rows) {
  FaultFlags flags;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    const bool has_rows = has_contiguous_rows(job.problem);
    if constexpr (std::is_floating_point_v<Wide<T>>) flags = keep_args<T>(job, has_rows ? rows : job.problem);
  });
  return flags;
}

}  // namespace safeops::cpu
