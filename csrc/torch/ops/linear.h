// The three primitives that move and sum. Each one's derivative is made of the others.
#pragma once

#include "torch/kernels.h"
#include "torch/primitive.h"

namespace safeops::ops {

namespace linear {

Tensor gather(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check,
              bool sparse_grad = false);

// Gives `values`, which are fresh and known to be that gather, its derivative. See can_be_fused.
Tensor as_gathered(const Tensor& values, const Tensor& table, const Tensor& index, bool are_distinct,
                   const Indexing& indexing, const CheckConfig& check);

// A copy of `table`, with zeros where the index names it.
Tensor cleared(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check);

// Scatters `source` into zeros. With a sum, it is the transpose of `gather`.
Tensor accumulate(const Tensor& source, const Tensor& index, ShapeRef shape, ScatterAction action,
                  const Indexing& indexing, const CheckConfig& check);

// A copy of `base`, with `alpha * source` assigned or summed into it.
Tensor scatter(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action, const Scalar& alpha,
               const Indexing& indexing, const CheckConfig& check);

// Gives `base` the history of a `scatter`, which `mutate` applies to it.
void differentiate_scatter_in_place(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action,
                                    const Scalar& alpha, const Indexing& indexing, const CheckConfig& check,
                                    c10::function_ref<void()> mutate);

class Gather : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override;
  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override;
  Tensor tangent(at::TensorList tangents, const Saved& saved) const override;
};

}  // namespace linear

inline const IValue& as_extra(ScatterAction action) { return choice_as_extra(kScatterActionNames, action); }
inline ScatterAction action_in(const IValue& extra) {
  return choice_from_extra<ScatterAction>(kScatterActionNames, extra);
}

// The gradient of a gather, or of a lookup of rows. A bad index gives a zero entry at index 0.
Tensor sparse_gradient(const Tensor& grad, const Tensor& index, ShapeRef shape, const Indexing& indexing,
                       const CheckConfig& check);

}  // namespace safeops::ops
