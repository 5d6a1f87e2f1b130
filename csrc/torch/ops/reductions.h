// Scatters that are not a plain sum: products, extremes, and the counts that means need.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops::reductions {

// A copy of `base`, with `source` multiplied into it, or with the larger or smaller kept.
Tensor combine(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action, bool include_self,
               const Indexing& indexing, const CheckConfig& check);

// How many terms reach each element of a table of `shape`, as int64. It broadcasts to that shape.
Tensor term_counts(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check);

// The same counts plus one, in a dtype that `table` can be divided by.
Tensor counts_with_self(const Tensor& index, const Tensor& table, const Indexing& indexing, const CheckConfig& check);

// Where along `dim` the first term that equals each extreme is; the length of `dim` if none does.
Tensor first_winners(const Tensor& source, const Tensor& index, const Tensor& extremes, const Indexing& indexing,
                     const CheckConfig& check);

Tensor at_least_float32(const Tensor& tensor);
// Atomics in 16 bits stop adding early, and the count does not: the mean would shrink with it.
ScatterAction sum_for_mean(const Tensor& terms);
Tensor mean_of(const Tensor& sums, const Tensor& counts);
Tensor divided(const Tensor& sums, const Tensor& divisors);
// For sums in float32 or float64 that nothing tracks, and that were just written.
Tensor divide_in_place(const Tensor& sums, const Tensor& divisors);
Scalar identity(ScatterAction action, const Tensor& like);

}  // namespace safeops::ops::reductions
