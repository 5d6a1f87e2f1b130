// nll_loss in one launch, checks included. On the CPU there are no launches to save, and stock's kernel stays.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::losses {

// False for anything that stock would refuse. `weight` may be undefined.
bool suits_fused_loss(const Tensor& input, const Tensor& target, const Tensor& weight);
Tensor fused_loss(Tensor log_probabilities, const Tensor& target, Tensor weight, int64_t ignore_index,
                  int64_t reduction, const CheckConfig& check);

}  // namespace safeops::ops::losses
