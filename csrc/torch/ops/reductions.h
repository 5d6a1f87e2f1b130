// Scatters that are not a plain sum: products, extremes, and any that leaves the destination's own value out.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops::reductions {

// A copy of `base`, with `source` summed or multiplied into it, or with the larger or smaller kept.
Tensor combine(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action, bool include_self,
               const Indexing& indexing, const CheckConfig& check);

// Where along `dim` the first term that equals each extreme is; the length of `dim` if none does.
Tensor first_winners(const Tensor& source, const Tensor& index, const Tensor& extremes, const Indexing& indexing,
                     const CheckConfig& check);

Scalar identity(ScatterAction action, const Tensor& like);

}  // namespace safeops::ops::reductions
