// scatter, scatter_add, scatter_reduce and index_reduce, out of place and in place; and one_hot.
#include <ATen/TensorOperators.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/update.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::scatters {
namespace {

using enum ScatterAction;

// `src` is undefined if the caller has a number to assign.
Update by_element(const Tensor& input, int64_t dim, Tensor index, Tensor src, ScatterAction action,
                  const CheckConfig& check) {
  require_tensors(check, {{"input", input}, {"index", index}, {"src", src}});
  dim = wrap_dim(dim, input);
  const bool has_src = src.defined();
  TORCH_CHECK(!has_src || src.scalar_type() == input.scalar_type(), From{check},
              "Expected self.dtype to be equal to src.dtype, but got ", dtype_name(input), " and ", dtype_name(src));
  if (!index_fits(check, index, {"self", input}, dim) ||
      (has_src && !index_fits(check, index, {"src", src}, std::nullopt))) {
    index = no_indices(index, input);
    if (has_src) src = src.reshape(-1).slice(0, 0, 0).view_symint(index.sym_sizes());
  }
  return {
      at_least_1d(index),
      has_src ? at_least_1d(src) : src,
      action,
      {dim, kByElement, -1, axes_at_least_1d(index), axes_at_least_1d(input), axes_at_least_1d(has_src ? src : index)},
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
  if (!reduce) {
    Update update = by_element(input, dim, index, {}, action, check.named("index", {}));
    update.value = value;
    return update;
  }
  require_tensors(check, {{"input", input}, {"index", index}});
  // The scalar itself is no fault, but an overflow is.
  return by_element(input, dim, index, constant(*value, index.sym_sizes(), input), action,
                    is_finite(*value) ? check : check.named("index", {}));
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
  if (reduce == "mean") return means::sum_for_mean(input);
  return is_max ? kMax : is_min ? kMin : reduce == "sum" ? kSum : kProduct;
}

Update reduction(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src, std::string_view reduce,
                 bool include_self, const CheckConfig& check) {
  Update update = by_element(input, dim, index, src, action_for(reduce, input, check), check);
  update.include_self = include_self;
  if (reduce == "mean") update.divisor = include_self ? Divisor::kTermsAndSelf : Divisor::kTerms;
  return update;
}

Tensor scatter_reduce(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                      const Tensor& src, std::string_view reduce, bool include_self, const Tensor& out) {
  return apply_update(input, reduction(input, dim, index, src, reduce, include_self, check), out);
}

Tensor scatter_reduce_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                       const Tensor& src, std::string_view reduce, bool include_self) {
  return apply_in_place(input, reduction(input, dim, index, src, reduce, include_self, check));
}

Update by_expanded_index(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                         std::string_view reduce, bool include_self, const CheckConfig& check) {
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
  Update update = reduction(input, dim, expanded, source, reduce, include_self, check);
  update.indexing.index_axes.assign(shape.size(), kAddedAxis);
  if (index.dim() > 0) update.indexing.index_axes[dim] = kOwnAxis;
  return update;
}

Tensor index_reduce(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                    const Tensor& source, std::string_view reduce, bool include_self) {
  return apply_update(input, by_expanded_index(input, dim, index, source, reduce, include_self, check));
}

Tensor index_reduce_(const CheckConfig& check, const Tensor& input, int64_t dim, const Tensor& index,
                     const Tensor& source, std::string_view reduce, bool include_self) {
  return apply_in_place(input, by_expanded_index(input, dim, index, source, reduce, include_self, check));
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
