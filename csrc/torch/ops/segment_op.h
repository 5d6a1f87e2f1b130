// Defines a segment function of safeops.torch_scatter. Each has an overload with `out`.
#pragma once

#include "torch/registration.h"

namespace safeops::ops {

// Its arguments are `src`, the tensor that `index_name` names, and the rest.
template <class Result, class... Parameters>
bool define_segment_op(const Text& name, const Text& index_name, const std::string& more_arguments,
                       Result (*function)(const CheckConfig&, Parameters...)) {
  constexpr bool kHasPlaces = !std::is_same_v<Result, Tensor>;
  const std::string op(name.view()), arguments = c10::str("Tensor src, Tensor ", index_name.view(), more_arguments);
  return define_public({op.c_str(),
                        arguments.c_str(),
                        {name, index_name, "src"},
                        kHasPlaces ? "(Tensor, Tensor)" : "Tensor",
                        kHasPlaces ? "(Tensor(a!), Tensor)" : "Tensor(a!)"},
                       function);
}

}  // namespace safeops::ops
