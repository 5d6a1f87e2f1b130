// scatter, scatter_add, scatter_reduce and index_reduce, out of place and in place; and one_hot.
#include <ATen/TensorOperators.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/reductions.h"
#include "torch/ops/update.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::scatters {
namespace {

using enum ScatterAction;

Update by_element(const Tensor& input, int64_t dim, Tensor index, Tensor src, ScatterAction action,
                  const CheckConfig& check) {
  require_tensors(check, {{"input", input}, {"index", index}, {"src", src}});
  dim = wrap_dim(dim, input);
  TORCH_CHECK(src.scalar_type() == input.scalar_type(), From{check},
              "Expected self.dtype to be equal to src.dtype, but got ", dtype_name(input), " and ", dtype_name(src));
  if (!index_fits(check, index, {"self", input}, dim) || !index_fits(check, index, {"src", src}, std::nullopt)) {
    index = no_indices(index, input);
    src = src.reshape(-1).slice(0, 0, 0).view_symint(index.sym_sizes());
  }
  return {at_least_1d(index),
          at_least_1d(src),
          action,
          {dim, kByElement, -1, axes_at_least_1d(index), axes_at_least_1d(input), axes_at_least_1d(src)},
          check};
}

bool is_finite(const Scalar& value) {
  if (value.isSymbolic()) return true;
  const c10::complex<double> number = value.toComplexDouble();
  return std::isfinite(number.real()) && std::isfinite(number.imag());
}

Update legacy_update(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src,
                     const std::optional<Scalar>& value, std::optional<std::string_view> reduce,
                     const CheckConfig& check) {
  TORCH_CHECK_TYPE(src.defined() != value.has_value(), "scatter() takes exactly one of 'src' and 'value'");
  TORCH_CHECK(!reduce || reduce == "add" || reduce == "multiply", From{check},
              "reduce argument must be either add or multiply, but got '", reduce.value_or(""), "'");
  const ScatterAction action = !reduce ? kAssign : reduce == "add" ? kSum : kProduct;
  if (src.defined()) return by_element(input, dim, index, src, action, check);
  require_tensors(check, {{"input", input}, {"index", index}});
  // The scalar itself is no fault, but an overflow is.
  return by_element(input, dim, index, constant(*value, index.sym_sizes(), input), action,
                    reduce && is_finite(*value) ? check : check.named("index", {}));
}

Tensor scatter(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src,
               const std::optional<Scalar>& value, std::optional<std::string_view> reduce, const Tensor& out) {
  return apply_update(input, legacy_update(input, dim, index, src, value, reduce, check), out);
}

Tensor scatter_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src,
                const std::optional<Scalar>& value, std::optional<std::string_view> reduce) {
  return apply_in_place(input, legacy_update(input, dim, index, src, value, reduce, check));
}

Tensor scatter_add(const CheckConfig& check, Tensor input, int64_t dim, const Tensor& index, Tensor src,
                   const Tensor& out) {
  if (!out.defined()) promote_under_autocast(at::kCUDA, input, src);
  return apply_update(input, by_element(input, dim, index, src, kSum, check), out);
}

Tensor scatter_add_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                    const Tensor& src) {
  return apply_in_place(input, by_element(input, dim, index, src, kSum, check));
}

ScatterAction action_for(std::string_view reduce, const Tensor& input, const CheckConfig& check) {
  const bool is_max = reduce == "amax" || reduce == "max", is_min = reduce == "amin" || reduce == "min";
  TORCH_CHECK(is_max || is_min || reduce == "sum" || reduce == "mean" || reduce == "prod", From{check},
              "reduce argument must be either sum, prod, mean, amax or amin, got ", reduce);
  TORCH_CHECK_NOT_IMPLEMENTED(
      reduce == "mean" ? input.scalar_type() != at::kBool : !(is_max || is_min) || !input.is_complex(), From{check},
      reduce, " is not implemented for ", dtype_name(input));
  if (reduce == "mean") return reductions::sum_for_mean(input);
  return is_max ? kMax : is_min ? kMin : reduce == "sum" ? kSum : kProduct;
}

// For the reductions that have to know which elements are reached, or how often.
Tensor reduced_with_counts(const Tensor& input, const Update& update, bool is_mean, bool include_self) {
  if (input.dim() == 0)
    return reduced_with_counts(input.unsqueeze(0), update, is_mean, include_self).squeeze(0).clone();
  if (!is_sum(update.action)) {
    return reductions::combine(input, update.index, update.fitted_source(), update.action, include_self,
                               update.indexing, update.check);
  }
  const Tensor counts =
      include_self ? Tensor() : reductions::term_counts(update.index, input.sym_sizes(), update.indexing, update.check);
  const Tensor sums = apply_update(include_self ? input : input.masked_fill(counts.to(at::kBool), 0), update);
  if (!is_mean) return sums;
  const Tensor divisors = include_self
                              ? reductions::counts_with_self(update.index, input, update.indexing, update.check)
                              : counts.clamp_min(1);
  const bool is_wide = sums.scalar_type() == at::kFloat || sums.scalar_type() == at::kDouble;
  return is_wide && are_untracked({sums, divisors}) ? reductions::divide_in_place(sums, divisors)
                                                    : reductions::divided(sums, divisors);
}

Tensor overwrite_with_counts(const Tensor& input, const Update& update, bool is_mean, bool include_self) {
  // A nonlinear reduction saves its input for backward, so that must not be what is overwritten.
  const bool is_saved = !is_sum(update.action) && !are_untracked({input, update.source});
  const Tensor result = reduced_with_counts(is_saved ? input.clone() : input, update, is_mean, include_self);
  return overwrite(update.check, input, result, {update.index, update.source});
}

Tensor scatter_reduce(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                      const Tensor& src, std::string_view reduce, bool include_self, const Tensor& out) {
  const Update update = by_element(input, dim, index, src, action_for(reduce, input, check), check);
  if (include_self && reduce != "mean") return apply_update(input, update, out);
  if (out.defined()) prepare_out(check, out, input.sym_sizes(), input, {index, src});
  const Tensor result = reduced_with_counts(input, update, reduce == "mean", include_self);
  return out.defined() ? write_back(out, result) : result;
}

Tensor scatter_reduce_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                       const Tensor& src, std::string_view reduce, bool include_self) {
  const Update update = by_element(input, dim, index, src, action_for(reduce, input, check), check);
  if (include_self && reduce != "mean") return apply_in_place(input, update);
  return overwrite_with_counts(input, update, reduce == "mean", include_self);
}

Update by_expanded_index(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                         std::string_view reduce, const CheckConfig& check) {
  dim = wrap_dim(dim, input);
  require_vector_index(check, index);
  Shape shape = shape_of(at_least_1d(input));
  shape[dim] = index.sym_numel();
  TORCH_CHECK(shape_of(at_least_1d(source)) == shape, From{check}, "source must have shape ", ShapeRef(shape));
  TORCH_CHECK(reduce == "prod" || reduce == "mean" || reduce == "amax" || reduce == "amin", From{check},
              "Expected reduce to be one of prod, mean, amax or amin but got ", reduce);
  Shape along_dim(shape.size() - dim, 1);
  along_dim[0] = shape[dim];
  const Tensor expanded = source.dim() > 0 ? index.reshape_symint(along_dim).expand_symint(shape) : index.squeeze();
  Update update = by_element(input, dim, expanded, source, action_for(reduce, input, check), check);
  update.indexing.index_axes.assign(shape.size(), kAddedAxis);
  if (index.dim() > 0) update.indexing.index_axes[dim] = kOwnAxis;
  return update;
}

Tensor index_reduce(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                    const Tensor& source, std::string_view reduce, bool include_self) {
  const Update update = by_expanded_index(input, dim, index, source, reduce, check);
  return reduced_with_counts(input, update, reduce == "mean", include_self);
}

Tensor index_reduce_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                     const Tensor& source, std::string_view reduce, bool include_self) {
  const Update update = by_expanded_index(input, dim, index, source, reduce, check);
  return overwrite_with_counts(input, update, reduce == "mean", include_self);
}

Tensor one_hot(const CheckConfig& check, const Tensor& input, SymInt classes) {
  require_tensors(check, {{"input", input}});
  TORCH_CHECK(input.scalar_type() == at::kLong,
              "one_hot is only applicable to index tensor of type LongTensor, but got ", dtype_name(input));
  TORCH_CHECK(!is_empty(input) || classes > 0, From{check}, "Can not infer total number of classes from empty tensor");
  TORCH_CHECK(TORCH_GUARD_OR_TRUE(classes.sym_ge(-1)), From{check},
              "num_classes must be positive, or -1 to infer it, but is ", classes);
  Shape shape = shape_of(input);
  shape.push_back(TORCH_GUARD_OR_FALSE(classes.sym_eq(-1)) ? size_for(input) : classes);
  const Tensor index = input.unsqueeze(-1);
  return linear::accumulate(constant(1, index.sym_sizes(), index), index, shape, kAssign,
                            {.dim = input.dim(), .index_axes = {kAddedAxis}}, check);
}

const CheckConfig kScatter{"scatter", "index", "src"}, kScatterAdd{"scatter_add", "index", "src"},
    kScatterReduce{"scatter_reduce", "index", "src"}, kIndexReduce{"index_reduce", "index", "source"};

const bool kDefined[] = {
    define_public({"scatter", "Tensor input, int dim, Tensor index, Tensor? src, Scalar? value, str? reduce", kScatter,
                   "Tensor", "Tensor(a!)"},
                  scatter),
    define_public({"scatter_", "Tensor(a!) input, int dim, Tensor index, Tensor? src, Scalar? value, str? reduce",
                   kScatter, "Tensor(a!)"},
                  scatter_),
    define_public(
        {"scatter_add", "Tensor input, int dim, Tensor index, Tensor src", kScatterAdd, "Tensor", "Tensor(a!)"},
        scatter_add),
    define_public({"scatter_add_", "Tensor(a!) input, int dim, Tensor index, Tensor src", kScatterAdd, "Tensor(a!)"},
                  scatter_add_),
    define_public({"scatter_reduce", "Tensor input, int dim, Tensor index, Tensor src, str reduce, bool include_self",
                   kScatterReduce, "Tensor", "Tensor(a!)"},
                  scatter_reduce),
    define_public(
        {"scatter_reduce_", "Tensor(a!) input, int dim, Tensor index, Tensor src, str reduce, bool include_self",
         kScatterReduce, "Tensor(a!)"},
        scatter_reduce_),
    define_public({"index_reduce", "Tensor input, int dim, Tensor index, Tensor source, str reduce, bool include_self",
                   kIndexReduce},
                  index_reduce),
    define_public(
        {"index_reduce_", "Tensor(a!) input, int dim, Tensor index, Tensor source, str reduce, bool include_self",
         kIndexReduce, "Tensor(a!)"},
        index_reduce_),
    define_public({"one_hot", "Tensor input, SymInt num_classes", {"one_hot", "input"}}, one_hot),
};

}  // namespace
}  // namespace safeops::ops::scatters
