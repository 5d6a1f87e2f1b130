// The checks alone, as they go in front of stock ops.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::scan {

void require_finite(const Tensor& values, const CheckConfig& check);

// Checks one value, unless all of `users`, a mask or int64 labels, are `unused`.
void require_finite_if_used(const Tensor& value, const Tensor& users, int64_t unused, const CheckConfig& check);
// Checks those results whose element of `given` is finite.
void require_finite_results(const Tensor& results, const Tensor& given, const CheckConfig& check);

// An int64 copy in which each bad index, once reported, is `indexing.skipped`. With `ignores`, that is no offender.
Tensor sanitized(const Tensor& index, const SymInt& size, const Indexing& indexing, const CheckConfig& check,
                 bool ignores = false);

// For a result that stock computed: under `finite="all"`, the gradient that reaches it is checked.
// What it returns may share the memory of `result`.
Tensor with_checked_gradient(const Tensor& result, const CheckConfig& check);

}  // namespace safeops::ops::scan
