// Scatter with a reduction, straight into the table.
#include "cpu/halves.h"
#include "cpu/kernels.h"

namespace safeops::cpu {

Findings reduce_in_place(const Job& job, const Problem& rows) {
  Findings findings;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_same_v<T, Wide<T>>) {
      findings = update_all<T>(job, rows, gapless_span_of(rows));
    }
  });
  return findings;
}

}  // namespace safeops::cpu
