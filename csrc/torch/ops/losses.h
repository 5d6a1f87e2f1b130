#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::losses {

// Stock takes anything else as probabilities, or refuses it before it reads a label.
bool are_labels(const Tensor& input, const Tensor& target);

// Each bad label is reported, and becomes `ignore_index`.
Tensor sanitized_labels(const Tensor& input, const Tensor& target, int64_t ignore_index, const CheckConfig& check);

}  // namespace safeops::ops::losses
