// Softmax and logsumexp by group. The index has the shape of `src`, and `size` is the number of groups.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops::softmax {

// Combines each element of `first` with its group's element of `table`, or gives 0 if its index is bad. It takes
// float32 or float64, and is one pass unless a derivative is needed.
Tensor spread(Spread::Formula formula, const Tensor& first, const Tensor& second, const Tensor& table,
              const Tensor& index, const Indexing& indexing, const CheckConfig& check);

// With `eps_of_log`, its logarithm. It is computed in float32 or wider.
Tensor softmax(const Tensor& src, const Tensor& index, const SymInt& size, std::optional<double> eps_of_log,
               const Indexing& indexing, const CheckConfig& check);

// In float32 or wider. It is -inf for a group with no term above that.
Tensor logsumexp(const Tensor& src, const Tensor& index, const SymInt& size, double eps, const Indexing& indexing,
                 const CheckConfig& check);

}  // namespace safeops::ops::softmax
