// The functions of safeops.torch_scatter that take an index.
#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/gather.h"
#include "torch/ops/groups.h"
#include "torch/ops/linear.h"
#include "torch/ops/scan.h"
#include "torch/ops/segment_op.h"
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

void require_floats(const Tensor& src, const CheckConfig& check) {
  TORCH_CHECK_VALUE(src.is_floating_point(), From{check}, "needs floating point data, but got ", dtype_name(src));
}

Tensor softmax(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size) {
  const Groups groups(src, index, dim, {}, size, check);
  require_floats(src, check);
  return groups.softmax(src, std::nullopt);
}

Tensor log_softmax(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
                   double eps) {
  const Groups groups(src, index, dim, {}, size, check);
  require_floats(src, check);
  return groups.softmax(src, eps);
}

// A group with no term keeps `out`, or else gives 0.
Tensor logsumexp(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size, double eps,
                 const Tensor& out) {
  const Groups groups(src, index, dim, out, size, check);
  require_floats(src, check);
  const Tensor of_terms = groups.logsumexp(src, eps);
  Tensor wide = of_terms.nan_to_num(NAN, kInfinity, 0);
  if (out.defined()) {
    const Tensor before = out.to(wide.scalar_type(), false, /*copy=*/true);  // which a derivative saves
    wide = at::where(of_terms == -kInfinity, before, wide.logaddexp(before));
  }
  const Tensor result = wide.to(src.scalar_type());
  if (!result.is_same(wide)) scan::require_finite_results(result, wide, check.named({}, "output"));
  return out.defined() ? write_back(out, result) : result;
}

Tensor deviation(const CheckConfig& check, const Tensor& src, const Tensor& index, int64_t dim, Size size,
                 bool unbiased, const Tensor& out) {
  // The gradient is checked once, where it reaches `src`.
  CheckConfig forward = check;
  if (check.finite_is(FiniteMode::kAll)) forward.options.finite = FiniteMode::kAuto;
  const Groups checked(src, index, dim, out, size, forward), groups = checked.with(forward.silent());
  const Tensor wide = at_least_float32(scan::with_checked_gradient(src, check)), counts = groups.counts();
  const auto [offsets, centres] = checked.centred(wide, counts);
  Tensor squares = groups.sum(offsets.square());
  if (out.defined()) squares = squares + out;
  const Tensor degrees = counts.clamp_min(1 + unbiased).to(wide.scalar_type()).add_(1e-6 - unbiased);
  // Where the terms are all equal, the root's derivative is infinite. At 1 it is not, and their offsets make it 0.
  const Tensor is_flat = are_untracked(squares) ? Tensor() : squares == 0;
  const Tensor deviations =
      is_flat.defined() ? is_flat.addcdiv(squares, degrees).sqrt().add(is_flat, -1) : (squares / degrees).sqrt();
  const Tensor result = deviations.to((src.is_floating_point() ? src : wide).scalar_type());
  scan::require_finite_results(result, centres, check.named({}, "output"));
  if (out.defined()) write_back(out, squares);
  return result;
}

// The segment_*_coo functions are scatters along the last dimension of the index, which need not even be sorted.
template <auto kScatter, class... Rest>
auto along_index(const CheckConfig& check, const Tensor& src, const Tensor& index, Size size, Rest... rest) {
  TORCH_CHECK_INDEX(index.dim() > 0 && index.dim() <= src.dim(), From{check}, "index must have from 1 to ", src.dim(),
                    " dimensions, as src has shape ", src.sym_sizes(), ", but has shape ", index.sym_sizes());
  return kScatter(check, src, index, index.dim() - 1, std::move(size), rest...);
}

Tensor segment(const CheckConfig& check, const Tensor& src, const Tensor& index, Size size, std::string_view reduce,
               const Tensor& out) {
  TORCH_CHECK_VALUE(reduce == "sum" || reduce == "add" || reduce == "mean" || reduce == "min" || reduce == "max",
                    From{check}, "reduce must be sum, add, mean, min or max, but is '", reduce, "'");
  return along_index<scatter, std::string_view, const Tensor&>(check, src, index, std::move(size), reduce, out);
}

Tensor gather(const CheckConfig& check, const Tensor& src, const Tensor& index, const Tensor& out) {
  require_tensors(check, {{"src", src}, {"index", index}, {"out", out}});
  require_index_dtype(check, {"index", index});
  const int64_t dim = index.dim() - 1;
  TORCH_CHECK(dim >= 0 && dim < src.dim() && index.sym_sizes().slice(0, dim) == src.sym_sizes().slice(0, dim),
              From{check}, "index ", index.sym_sizes(), " must match the first dimensions of src ", src.sym_sizes(),
              ", apart from its last");
  const Indexing indexing{dim, dim};
  const Shape shape = indexing.dense_shape(src.sym_sizes(), index.sym_sizes());
  TORCH_CHECK(!out.defined() || out.sym_sizes() == ShapeRef(shape), From{check}, "out must have shape ",
              ShapeRef(shape), ", but has ", out.sym_sizes());
  if (out.defined() && !are_untracked({src, out})) return write_back(out, linear::gather(src, index, indexing, check));
  return gathers::select(src, index, indexing, shape, false, out, check);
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
    define_segment_op("segment_coo", "index", ", SymInt? dim_size, str reduce", segment),
    define_segment_op("segment_sum_coo", "index", ", SymInt? dim_size", &along_index<sum, const Tensor&>),
    define_segment_op("segment_add_coo", "index", ", SymInt? dim_size", &along_index<sum, const Tensor&>),
    define_segment_op("segment_mean_coo", "index", ", SymInt? dim_size", &along_index<mean, const Tensor&>),
    define_segment_op("segment_min_coo", "index", ", SymInt? dim_size",
                      &along_index<extreme<ScatterAction::kMin>, const Tensor&>),
    define_segment_op("segment_max_coo", "index", ", SymInt? dim_size",
                      &along_index<extreme<ScatterAction::kMax>, const Tensor&>),
    define_segment_op("gather_coo", "index", "", gather),
};

}  // namespace
}  // namespace safeops::ops::torch_scatter
