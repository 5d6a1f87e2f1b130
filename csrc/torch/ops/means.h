// Counts, and the division of sums by them.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops::means {

// How many terms reach each element of a table of `shape`, as int64. It broadcasts to that shape.
Tensor term_counts(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check);
// `term_counts(...) > 0`, at less cost.
Tensor is_reached(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check);

// Integers round down, and a count of 0 divides nothing. `counts` has the rank of `sums`.
Tensor divided(const Tensor& sums, const Tensor& counts, const CheckConfig& check, Divisor divisor = Divisor::kTerms);
// The same for fresh, contiguous sums that no derivative has saved, which it may overwrite.
Tensor divided_in_place(const Tensor& sums, const Tensor& counts, const CheckConfig& check,
                        Divisor divisor = Divisor::kTerms);

// Atomics in 16 bits stop adding early, and the count does not: the mean would shrink with it.
inline ScatterAction sum_for_mean(const Tensor& terms) {
  const bool is_narrow = terms.scalar_type() == at::kHalf || terms.scalar_type() == at::kBFloat16;
  return is_narrow ? ScatterAction::kOrderedSum : ScatterAction::kSum;
}

}  // namespace safeops::ops::means
