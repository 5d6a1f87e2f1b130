// What embedding shares with embedding_bag and the guard.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::embedding {

// The row that `padding_idx` names, or -1 for none. Stock's two functions refuse it with different exceptions.
int64_t padding_row(std::optional<int64_t> padding_idx, const Tensor& weight, void (*refuse)(const std::string&));

// Shrinks the rows that are about to be looked up. It checks them first, before it writes any.
void renorm_(const Tensor& weight, const Tensor& ids, double max_norm, double norm_type, const CheckConfig& check);

Tensor table_gradient(const Tensor& grad, const Tensor& ids, ShapeRef shape, bool by_frequency, bool sparse,
                      const Indexing& indexing, const CheckConfig& check);

}  // namespace safeops::ops::embedding
