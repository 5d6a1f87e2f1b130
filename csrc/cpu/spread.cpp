// A gather through a formula.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// The rows are contiguous, or else one element long. kWidth is 0, or their width.
template <class T, Spread::Formula kFormula, int64_t kWidth>
struct Spreader {
  Spread spread;
  const char* dense;
  int64_t any_width;

  void visit(char* table, char* out, int64_t) {
    const char *const first = spread.first + (out - dense), *const second = spread.second + (out - dense);
    for_each_lane<Wide<T>>(kWidth ? kWidth : any_width, [&](int64_t i) {
      const int64_t at = i * sizeof(T);
      store(out + at, Spread::apply(kFormula, load<T>(first + at), load<T>(second + at), load<T>(table + at)));
    });
  }
  void skip(char* out) { std::memset(out, 0, any_width * sizeof(T)); }
  FaultFlags flags() const { return {}; }
};

template <class T, Spread::Formula kFormula>
void spread_as(const Job& job) {
  const Problem rows = has_contiguous_rows(job.problem) ? as_rows(job.problem) : job.problem;
  const int64_t width = rows.unit.elements;
  on_every_reader(rows, [&](const Partition& partition) {
    if (width == 1) return iterate<false>(partition, Spreader<T, kFormula, 1>{job.spread, rows.dense, width});
    return with_simd([&] { return iterate<true>(partition, Spreader<T, kFormula, 0>{job.spread, rows.dense, width}); });
  });
}

template <class T>
void spread_as(const Job& job) {
  switch (job.spread.formula) {
    case Spread::kDifference: return spread_as<T, Spread::kDifference>(job);
    case Spread::kProduct: return spread_as<T, Spread::kProduct>(job);
    case Spread::kQuotient: return spread_as<T, Spread::kQuotient>(job);
    case Spread::kEquality: return spread_as<T, Spread::kEquality>(job);
    case Spread::kLessProduct: return spread_as<T, Spread::kLessProduct>(job);
  }
}

}  // namespace

void spread(const Job& job) {
  Spread::with_type(job.dtype, [&](auto number) { spread_as<typename decltype(number)::type>(job); });
}

}  // namespace safeops::cpu
