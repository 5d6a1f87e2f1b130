// Scatter with a reduction, straight into the table.
#include "cpu/kernels.h"
#include "cpu/split_reduction.h"

namespace safeops::cpu {

FaultFlags reduce_in_place(const Job& job, const Problem& rows) {
  FaultFlags flags;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_same_v<T, Wide<T>>) {
      flags = update_all<T>(job, rows, gapless_span_of(rows));
    }
  });
  return flags;
}

}  // namespace safeops::cpu
