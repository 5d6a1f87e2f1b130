#include "torch/ops/linear.h"

#include "torch/allocation.h"
#include "torch/tracking.h"

namespace safeops::ops::linear {
namespace {

Tensor accumulated(const Tensor& source, const Tensor& index, at::IntArrayRef shape, ScatterAction action,
                   const Indexing& indexing, const CheckConfig& check) {
  Tensor out = zeros(source, shape);
  // Rows are read in sorted order, which no cache survives if they are strided.
  const bool is_strided = action == ScatterAction::kOrderedSum && source.dim() > 1 && source.stride(-1) > 1;
  kernels::scatter(out, is_strided ? source.contiguous() : source, index, action, indexing, check);
  return out;
}

class Accumulate final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    return accumulated(tensors[0], tensors[1], extras[0].toDimVector(), action_in(extras[1]), indexing, check);
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    return {gather(grad, saved.tensors[0], saved.indexing, saved.check), Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    return (*this)({{tangents[0], saved.tensors[0]}, saved.extras, saved.indexing, saved.check});
  }
};

class Scatter final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    Tensor out = copy_of(tensors[0]);
    kernels::scatter(out, tensors[2], tensors[1], action_in(extras[0]), indexing, check, {extras[1].toScalar()});
    return out;
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    const Tensor& index = saved.tensors[0];
    Tensor grad_base, grad_source;
    if (needed[2]) {
      const Scalar alpha = saved.extras[1].toScalar();
      grad_source = gather(grad, index, saved.indexing, saved.check);
      if (!is_one(alpha)) grad_source = grad_source.mul(alpha.isComplex() ? alpha.conj() : alpha);
    }
    if (needed[0] && action_in(saved.extras[0]) == ScatterAction::kAssign) {
      grad_base = cleared(grad, index, saved.indexing, saved.check);
    } else if (needed[0]) {
      grad_base = grad;
    }
    return {grad_base, Tensor(), grad_source};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    return (*this)({{tangents[0], saved.tensors[0], tangents[2]}, saved.extras, saved.indexing, saved.check});
  }
};

// The gather of each element at most once, whose gradient needs no sum.
class Pick final : public Gather {
 public:
  Pick() : Gather("SafeopsGatherBackward") {}

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    return {accumulate(grad, saved.tensors[0], saved.shape, ScatterAction::kAssign, saved.indexing, saved.check),
            Tensor()};
  }
};

const Primitive& kPick = *new Pick;
const Primitive& kGather =
    *new Gather("gather", "SafeopsGatherBackward", "Tensor table, Tensor index, bool sparse_grad");
const Primitive& kAccumulate = *new Accumulate("accumulate", "SafeopsAccumulateBackward",
                                               "Tensor source, Tensor index, SymInt[] shape, str action");
const Primitive& kScatter = *new Scatter("scatter", "SafeopsScatterBackward",
                                         "Tensor base, Tensor index, Tensor source, str action, Scalar alpha");

}  // namespace

Tensor Gather::compute(const Arguments& arguments) const {
  const Tensor &table = arguments.tensors[0], &index = arguments.tensors[1];
  Tensor out = empty(table, arguments.indexing.dense_shape(table.sizes(), index.sizes()));
  kernels::gather(out, table, index, arguments.indexing, arguments.check);
  return out;
}

Tensors Gather::backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const {
  const Tensor& index = saved.tensors[0];
  if (saved.extras[0].toBool())
    return {sparse_gradient(grad, index, saved.shape, saved.indexing, saved.check), Tensor()};
  return {accumulate(grad, index, saved.shape, ScatterAction::kSum, saved.indexing, saved.check), Tensor()};
}

Tensor Gather::tangent(at::TensorList tangents, const Saved& saved) const {
  return (*this)({{tangents[0], saved.tensors[0]}, saved.extras, saved.indexing, saved.check});
}

Tensor gather(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check,
              bool sparse_grad) {
  return kGather({{table, index}, IValue(sparse_grad), indexing, check});
}

Tensor as_gathered(const Tensor& values, const Tensor& table, const Tensor& index, bool are_distinct,
                   const Indexing& indexing, const CheckConfig& check) {
  return (are_distinct ? kPick : kGather).differentiate({{table, index}, IValue(false), indexing, check}, [&] {
    return values;
  });
}

Tensor cleared(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check) {
  if (are_untracked({table, index})) {
    const Tensor out = copy_of(table);
    kernels::fill(out, 0, index, indexing, check.silent(), false);
    return out;
  }
  const Tensor nothing = constant(0, indexing.dense_shape(table.sym_sizes(), index.sym_sizes()), table);
  return scatter(table, index, nothing, ScatterAction::kAssign, 1, indexing, check.silent());
}

Tensor accumulate(const Tensor& source, const Tensor& index, ShapeRef shape, ScatterAction action,
                  const Indexing& indexing, const CheckConfig& check) {
  return kAccumulate({{source, index}, {shape, as_extra(action)}, indexing, check});
}

Tensor scatter(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action, const Scalar& alpha,
               const Indexing& indexing, const CheckConfig& check) {
  return kScatter({{base, index, source}, {as_extra(action), alpha}, indexing, check});
}

void differentiate_scatter_in_place(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action,
                                    const Scalar& alpha, const Indexing& indexing, const CheckConfig& check,
                                    c10::function_ref<void()> mutate) {
  kScatter.differentiate_in_place({{base, index, source}, {as_extra(action), alpha}, indexing, check}, mutate);
}

}  // namespace safeops::ops::linear
