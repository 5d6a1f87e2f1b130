// The functions of safeops.torch_scatter.
#include <ATen/TensorOperators.h>

#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/groups.h"
#include "torch/ops/reductions.h"
#include "torch/ops/scan.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::torch_scatter {
namespace {

using Size = std::optional<SymInt>;
constexpr double kInfinity = INFINITY;

Tensor scatter(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
               std::string_view reduce, const Tensor& out) {
  const bool is_extreme = reduce == "min" || reduce == "max";
  TORCH_CHECK_VALUE(is_extreme || reduce == "sum" || reduce == "add" || reduce == "mul" || reduce == "mean",
                    From{check}, "reduce must be sum, add, mul, mean, min or max, but is '", reduce, "'");
  const Groups groups(src, index, dim, out, size, check);
  if (is_extreme) {
    return std::get<0>(groups.extreme(src, reduce == "min" ? ScatterAction::kMin : ScatterAction::kMax, out, false));
  }
  return reduce == "mul" ? groups.product(src, out) : reduce == "mean" ? groups.mean(src, out) : groups.sum(src, out);
}

Tensor sum(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
           const Tensor& out) {
  return Groups(src, index, dim, out, size, check).sum(src, out);
}

Tensor mul(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
           const Tensor& out) {
  return Groups(src, index, dim, out, size, check).product(src, out);
}

Tensor mean(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
            const Tensor& out) {
  return Groups(src, index, dim, out, size, check).mean(src, out);
}

template <ScatterAction kAction>
std::tuple<Tensor, Tensor> extreme(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim,
                                   Size size, const Tensor& out) {
  return Groups(src, index, dim, out, size, check).extreme(src, kAction, out);
}

// `src` less the largest of its group, in float32 or wider. Making it checks the arguments.
struct Centred {
  Centred(const Tensor& src, const Groups& checked, const CheckConfig& check) : groups(checked.silent()) {
    TORCH_CHECK_VALUE(src.is_floating_point(), From{check}, "needs floating point data, but got ", dtype_name(src));
    largest = checked.limit(src, ScatterAction::kMax);
    is_bad = groups.is_bad();
    const Tensor wide = reductions::at_least_float32(scan::with_checked_gradient(src, check));
    values = (wide - groups.spread(largest)).masked_fill(is_bad, 0);
  }

  Tensor total_of_its_group(const Tensor& terms, double if_bad) const {
    return groups.spread(groups.sum(terms)).masked_fill(is_bad, if_bad);
  }

  Groups groups;
  Tensor is_bad, largest, values;
};

// Reports a result that is not finite where what it came from was.
Tensor checked_output(const Tensor& result, const Tensor& given, const CheckConfig& check) {
  if (check.finite_is(FiniteMode::kOff) || kernels::is_known_to_be_finite(result)) return result;
  scan::require_finite(result.detach().masked_fill(~given.isfinite(), 0), check.named({}, "output"));
  return result;
}

Tensor softmax(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size) {
  const Centred centred(src, Groups(src, index, dim, {}, size, check), check);
  const Tensor exponentials = centred.values.exp();
  return (exponentials / centred.total_of_its_group(exponentials, kInfinity)).to(src.scalar_type());
}

Tensor log_softmax(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
                   double eps) {
  const Centred centred(src, Groups(src, index, dim, {}, size, check), check);
  const Tensor result = centred.values - (centred.total_of_its_group(centred.values.exp(), 1) + eps).log();
  return checked_output(result.to(src.scalar_type()), centred.values, check);
}

Tensor logsumexp(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size, double eps,
                 const Tensor& out) {
  const Centred centred(src, Groups(src, index, dim, out, size, check), check);
  const Tensor &largest = centred.largest, is_unreached = largest == -kInfinity;
  Tensor sums = centred.groups.sum(centred.values.masked_fill(src == -kInfinity, -kInfinity).exp());
  if (out.defined()) sums = sums + (out - largest.masked_fill(is_unreached, 0)).masked_fill(is_unreached, 0).exp();
  const Tensor wide = ((sums.masked_fill(is_unreached, 1) + eps).log() + largest).masked_fill(is_unreached, 0);
  const Tensor result = checked_output(wide.to(src.scalar_type()), out.defined() ? largest + out : largest, check);
  return out.defined() ? write_back(out, result) : result;
}

Tensor deviation(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
                 bool unbiased, const Tensor& out) {
  const Groups checked(src, index, dim, out, size, check), groups = checked.silent();
  const Tensor wide = reductions::at_least_float32(src), counts = groups.counts().clamp_min(1).to(wide.scalar_type());
  const Tensor means = checked.sum(wide) / counts;
  Tensor squares = groups.sum((wide - groups.spread(means)).masked_fill(groups.is_bad(), 0).square());
  if (out.defined()) squares = squares + out;
  const Tensor degrees = unbiased ? (counts - 1).clamp_min(1) : counts;
  const Tensor is_flat = squares == 0;  // where the root's gradient would be NaN
  const Tensor deviations = (squares.masked_fill(is_flat, 1) / (degrees + 1e-6)).sqrt().masked_fill(is_flat, 0);
  const Tensor result =
      checked_output(deviations.to((src.is_floating_point() ? src : wide).scalar_type()), means, check);
  if (out.defined()) write_back(out, squares);
  return result;
}

// The op is `grouped_<name>`, apart from stock's scatters, and its faults name the Python function.
template <class Function>
bool define(const Text& name, const char* more_arguments, Function function, const char* returns = "Tensor",
            const char* returns_with_out = "Tensor(a!)") {
  const std::string op = c10::str("grouped_", name.view());
  const std::string arguments = c10::str("Tensor src, Tensor index, int dim, SymInt? dim_size", more_arguments);
  return define_public({op.c_str(), arguments.c_str(), {name, "index", "src"}, returns, returns_with_out}, function);
}

const bool kDefined[] = {
    define("scatter", ", str reduce", scatter),
    define("scatter_sum", "", sum),
    define("scatter_add", "", sum),
    define("scatter_mul", "", mul),
    define("scatter_mean", "", mean),
    define("scatter_min", "", extreme<ScatterAction::kMin>, "(Tensor, Tensor)", "(Tensor(a!), Tensor)"),
    define("scatter_max", "", extreme<ScatterAction::kMax>, "(Tensor, Tensor)", "(Tensor(a!), Tensor)"),
    define("scatter_softmax", "", softmax, "Tensor", nullptr),
    define("scatter_log_softmax", ", float eps", log_softmax, "Tensor", nullptr),
    define("scatter_logsumexp", ", float eps", logsumexp),
    define("scatter_std", ", bool unbiased", deviation, "Tensor", "Tensor"),
};

}  // namespace
}  // namespace safeops::ops::torch_scatter
