#include "torch/ops/means.h"

#include "torch/allocation.h"
#include "torch/ops/linear.h"
#include "torch/tracking.h"

namespace safeops::ops::means {
namespace {

// Into the smallest table that stands for one of `shape`, since all that matters is where the terms go.
Tensor scatter_ones(Tensor index, ShapeRef shape, at::ScalarType dtype, ScatterAction action, const Indexing& indexing,
                    const CheckConfig& check) {
  Shape table_shape(shape);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis == indexing.dim) continue;
    if (!indexing.is_by_element()) {
      if (axis >= indexing.batch_dims) table_shape[axis] = 1;
    } else if (index.sym_stride(axis) == 0 && index.sym_size(axis) > 0 && index.sym_size(axis) == shape[axis]) {
      index = narrowed_for_reading(index, axis, 1);
      table_shape[axis] = 1;
    }
  }
  const Tensor ones = constant(1, indexing.dense_shape<SymInt>(table_shape, index.sym_sizes()), index, dtype);
  return linear::accumulate(ones, index, table_shape, action, indexing, check.silent());
}

const Indexing kNoIndex;

// It is its own transpose.
class Divide final : public Primitive {
 public:
  using Primitive::Primitive;

  static void into(const Tensor& out, const Tensor& sums, const Arguments& arguments) {
    const Divisor divisor = arguments.extras[0].toBool() ? Divisor::kTermsAndSelf : Divisor::kTerms;
    kernels::divide(out, sums, arguments.tensors[1], divisor, arguments.check);
  }

  Tensor compute(const Arguments& arguments) const override {
    const Tensor& sums = arguments.tensors[0];
    const Tensor out = sums.is_contiguous() ? empty(sums, sums.sizes()) : copy_of(sums);
    into(out, sums.is_contiguous() ? sums : out, arguments);
    return out;
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    return {tangent(grad, saved), Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    return (*this)({{tangents[0], saved.tensors[0]}, saved.extras, kNoIndex, saved.check.silent()});
  }
};

const Primitive& kDivide =
    *new Divide("divide", "SafeopsDivideBackward", "Tensor sums, Tensor counts, bool include_self");

}  // namespace

Tensor term_counts(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check) {
  return scatter_ones(index, shape, at::kLong, ScatterAction::kSum, indexing, check);
}

Tensor is_reached(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check) {
  return scatter_ones(index, shape, at::kBool, ScatterAction::kAssign, indexing, check);
}

Tensor divided(const Tensor& sums, const Tensor& counts, const CheckConfig& check, Divisor divisor) {
  return kDivide({{sums, counts}, IValue(divisor == Divisor::kTermsAndSelf), kNoIndex, check.silent()});
}

Tensor divided_in_place(const Tensor& sums, const Tensor& counts, const CheckConfig& check, Divisor divisor) {
  if (!can_be_fused({sums, counts})) return divided(sums, counts, check, divisor);
  const Tensor tensors[] = {sums, counts};
  const IValue include_self(divisor == Divisor::kTermsAndSelf);
  const CheckConfig silent = check.silent();
  const Arguments arguments{tensors, include_self, kNoIndex, silent};
  const auto divide = [&] { Divide::into(sums, sums, arguments); };
  need_grad(sums) ? kDivide.differentiate_in_place(arguments, divide) : divide();
  return sums;
}

}  // namespace safeops::ops::means
