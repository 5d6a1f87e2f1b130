// Scatter with a reduction, straight into the table.
#include "cpu/kernels.h"
#include "cpu/updaters.h"

namespace safeops::cpu {

Findings reduce_in_place(const Job& job, const Problem& rows) {
  Findings findings;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_same_v<T, Wide<T>>) {
      findings = on_every_writer(Writers(rows), [&](const Share& share) { return update<T>(job, share); });
    }
  });
  return findings;
}

}  // namespace safeops::cpu
