#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::gathers {

// A gather whose result has `shape`, by stock's rules for `out=` if that is defined.
Tensor select(const Tensor& table, const Tensor& index, Indexing indexing, ShapeRef shape, bool sparse_grad,
              const Tensor& out, const CheckConfig& check);

}  // namespace safeops::ops::gathers
