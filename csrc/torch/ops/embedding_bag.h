#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops::bags {

struct Options {
  std::optional<double> max_norm;
  double norm_type;
  bool by_frequency;
  std::string_view mode;
  bool sparse;
  bool include_last_offset;
  std::optional<int64_t> padding_idx;
  // The shape that the ids had before somebody flattened them. Only reports use it.
  std::optional<ShapeRef> reported_shape{};
};

// `offsets` and `scales` may be undefined.
Tensor reduce(Tensor ids, const Tensor& weight, Tensor offsets, Tensor scales, const Options& options,
              const CheckConfig& check);

}  // namespace safeops::ops::bags
