#include "torch/ops/softmax.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/mul.h>

#include "torch/allocation.h"
#include "torch/ops/linear.h"
#include "torch/ops/scan.h"
#include "torch/tracking.h"

namespace safeops::ops::softmax {
namespace {

Tensor without_negative_infinity(const Tensor& tensor) { return tensor.nan_to_num(NAN, INFINITY, 0); }

// Where nothing tracks them, these write to memory of our own, whose huge pages save most of their time.
Tensor product_of(const Tensor& first, const Tensor& second, bool is_first_spare) {
  if (!are_untracked({first, second})) return first * second;
  Tensor out = is_first_spare ? first : empty(first, first.sizes());
  return at::mul_out(out, first, second);
}

Tensor exponential_of(const Tensor& tensor) {
  if (!are_untracked(tensor)) return tensor.exp();
  Tensor out = empty(tensor, tensor.sizes());
  return at::exp_out(out, tensor);
}

// The passes over the groups of one call.
struct Passes {
  Passes(const Arguments& arguments, const Tensor& index, ShapeRef source_shape)
      : index(index), indexing(arguments.indexing), silent(arguments.check.silent()), shape(source_shape) {
    require(indexing.is_by_element(), "the index of a softmax has the shape of its source");
    indexing.require_within(shape.size());
    shape[indexing.dim] = arguments.extras[0].toSymInt();
  }

  // The one pass that checks.
  Tensor largest(const Tensor& src, const CheckConfig& check) const {
    const Tensor limits = full(src, C10_AS_INTARRAYREF_SLOW(shape), -INFINITY);
    kernels::scatter(limits, src, index, ScatterAction::kMax, indexing, check);
    return at_least_float32(limits);
  }
  Tensor sum(const Tensor& terms) const {
    return linear::accumulate(terms, index, shape, ScatterAction::kSum, indexing, silent);
  }
  Tensor spread(Spread::Formula formula, const Tensor& first, const Tensor& table, const Tensor& second = {}) const {
    return softmax::spread(formula, first, second, table, index, indexing, silent);
  }
  // The same, over a fresh `first` if nothing tracks it.
  Tensor spread_over(Spread::Formula formula, const Tensor& first, const Tensor& table,
                     const Tensor& second = {}) const {
    if (!are_untracked({first, table, index, second.defined() ? second : first}) || !first.is_contiguous())
      return spread(formula, first, table, second);
    kernels::spread(first, formula, first, second.defined() ? second.contiguous() : second, table, index, indexing,
                    silent);
    return first;
  }
  // In float32 or wider, and in a fresh tensor.
  Tensor less(const Tensor& src, const Tensor& table) const {
    const Tensor wide = at_least_float32(src);
    return wide.is_same(src) ? spread(Spread::kDifference, src, table) : spread_over(Spread::kDifference, wide, table);
  }

  const Tensor& index;
  const Indexing& indexing;
  CheckConfig silent;
  Shape shape;
};

// Its extras are the number of groups, whether the result is a logarithm, and eps.
class Softmax final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const Tensor& src = arguments.tensors[0];
    const Passes passes(arguments, arguments.tensors[1], src.sym_sizes());
    const Tensor centred = passes.less(src, passes.largest(src, arguments.check));
    if (!arguments.extras[1].toBool()) {
      return converted(passes.spread_over(Spread::kQuotient, centred, passes.sum(centred.exp_())), src.scalar_type());
    }
    const Tensor wide = exponential_of(centred), logs = passes.sum(wide).add_(arguments.extras[2].toDouble()).log_();
    kernels::spread(wide, Spread::kDifference, centred, {}, logs, passes.index, passes.indexing, passes.silent);
    const Tensor result = converted(wide, src.scalar_type());
    scan::require_finite_results(result, centred,
                                 arguments.check.named({}, arguments.check.value_name ? "output" : Text()));
    return result;
  }

  Tensors save(const Arguments& arguments, const Tensor& output, bool) const override {
    return {arguments.tensors[1], output};
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    const Passes passes(saved, saved.tensors[0], saved.shape);
    const Tensor result = at_least_float32(saved.tensors[1]), wide = at_least_float32(grad);
    Tensor of_source;
    if (saved.extras[1].toBool()) {
      of_source = passes.spread(Spread::kLessProduct, wide, passes.sum(wide), exponential_of(result));
    } else {
      const Tensor weighted = product_of(wide, result, /*is_first_spare=*/!wide.is_same(grad));
      of_source = passes.spread_over(Spread::kLessProduct, weighted, passes.sum(weighted), result);
    }
    of_source = converted(of_source, grad.scalar_type());
    scan::require_finite(of_source, saved.check);
    return {of_source, Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    const Passes passes(saved, saved.tensors[0], saved.shape);
    const bool is_log = saved.extras[1].toBool();
    const Tensor result = at_least_float32(saved.tensors[1]), wide = at_least_float32(tangents[0]);
    const Tensor of_logs =
        passes.spread(Spread::kDifference, wide, passes.sum(wide * (is_log ? result.exp() : result)));
    return (is_log ? of_logs : of_logs * result).to(tangents[0].scalar_type());
  }
};

// Its extras are the number of groups, and eps.
class LogSumExp final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const Tensor& src = arguments.tensors[0];
    const Passes passes(arguments, arguments.tensors[1], src.sym_sizes());
    const Tensor largest = passes.largest(src, arguments.check);
    const Tensor terms = passes.less(src, without_negative_infinity(largest)).exp_();
    return passes.sum(terms).add_(arguments.extras[1].toDouble()).log_().add_(largest);
  }

  Tensors save(const Arguments& arguments, const Tensor& output, bool) const override {
    return {arguments.tensors[1], arguments.tensors[0], output};
  }

  static Tensor shares(const Passes& passes, const Saved& saved) {
    const Tensor logs = passes.less(saved.tensors[1], without_negative_infinity(saved.tensors[2]));
    return are_untracked(logs) ? logs.exp_() : logs.exp();
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    const Passes passes(saved, saved.tensors[0], saved.shape);
    const Tensor of_source =
        passes.spread_over(Spread::kProduct, shares(passes, saved), grad).to(saved.tensors[1].scalar_type());
    scan::require_finite(of_source, saved.check);
    return {of_source, Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    const Passes passes(saved, saved.tensors[0], saved.shape);
    return passes.sum(shares(passes, saved) * tangents[0]);
  }
};

const Primitive& kSoftmax =
    *new Softmax("softmax", "SafeopsSoftmaxBackward", "Tensor src, Tensor index, SymInt size, bool is_log, float eps");
const Primitive& kLogSumExp =
    *new LogSumExp("logsumexp", "SafeopsLogSumExpBackward", "Tensor src, Tensor index, SymInt size, float eps");

}  // namespace

Tensor spread(Spread::Formula formula, const Tensor& first, const Tensor& second, const Tensor& table,
              const Tensor& index, const Indexing& indexing, const CheckConfig& check) {
  if (first.is_floating_point() && are_untracked({first, table, index, second.defined() ? second : first})) {
    const Tensor out = empty(first, first.sizes());
    kernels::spread(out, formula, first.contiguous(), second.defined() ? second.contiguous() : second, table, index,
                    indexing, check);
    return out;
  }
  // Bad terms are masked before the formula, so that no derivative multiplies what they hold.
  const Tensor is_bad = is_outside(index, table.sym_size(indexing.dim));
  const Tensor gathered = linear::gather(table, index, indexing, check.silent()), own = first.masked_fill(is_bad, 0);
  switch (formula) {
    case Spread::kDifference: return own - gathered;
    case Spread::kProduct: return own * gathered;
    case Spread::kQuotient: return own / gathered.masked_fill(is_bad, 1);
    default: return own - second.masked_fill(is_bad, 0) * gathered;
  }
}

Tensor softmax(const Tensor& src, const Tensor& index, const SymInt& size, std::optional<double> eps_of_log,
               const Indexing& indexing, const CheckConfig& check) {
  const Tensor result =
      kSoftmax({{src, index}, {size, eps_of_log.has_value(), eps_of_log.value_or(0)}, indexing, check});
  if (!need_grad(result)) return result;
  // The derivative saves that, and callers change what they get in place, as with dropout.
  return are_plain(result) ? empty(result, result.sizes()).copy_(result) : result.clone();
}

Tensor logsumexp(const Tensor& src, const Tensor& index, const SymInt& size, double eps, const Indexing& indexing,
                 const CheckConfig& check) {
  return kLogSumExp({{src, index}, {size, eps}, indexing, check});
}

}  // namespace safeops::ops::softmax
