#include "torch/ops/groups.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/reductions.h"
#include "torch/ops/softmax.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

std::pair<Tensor, Tensor> centre(const Tensor& src, const Tensor& index, const Tensor& counts, ShapeRef shape,
                                 const Indexing& indexing, const CheckConfig& check) {
  const Tensor sums = linear::accumulate(src, index, shape, ScatterAction::kSum, indexing, check);
  const Tensor centres = means::divided_in_place(sums, counts, check);
  return {softmax::spread(Spread::kDifference, src, {}, centres, index, indexing, check.silent()), centres};
}

// It is its own transpose.
class Centring final : public Primitive {
 public:
  Centring() : Primitive("SafeopsCentringBackward") {}

  Tensors save(const Arguments& arguments, const Tensor&, bool) const override {
    return Tensors(arguments.tensors.slice(1));
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    const Tensor &index = saved.tensors[0], &counts = saved.tensors[1];
    Shape shape(saved.shape);
    shape[saved.indexing.dim] = counts.sym_size(saved.indexing.dim);
    return {centre(grad, index, counts, shape, saved.indexing, saved.check).first, Tensor(), Tensor()};
  }
};

const Primitive& kCentring = *new Centring;

}  // namespace

Groups::Groups(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& out,
               const std::optional<SymInt>& dim_size, const CheckConfig& check)
    : check_(check) {
  require_tensors(check, {{"src", src}, {"index", index}, {"out", out}});
  TORCH_CHECK_INDEX(src.dim() > 0, From{check}, "src must have at least one dimension");
  indexing_.dim = dim = wrap_dim(dim, src);
  require_index_dtype(check, {"index", index});
  // Before a copy of it is made.
  require(src.sym_numel().maybe_as_int() <= kMaxPositions, "an op can visit at most 2^40 elements");

  // A vector lies along `dim`. Any other index gains dimensions at its end.
  const int64_t before = index.dim() == 1 ? dim : 0;
  Tensor compact = index;
  for (int64_t added = 0; added < before; ++added) compact = compact.unsqueeze(0);
  while (compact.dim() < src.dim()) compact = compact.unsqueeze(-1);
  bool fits = compact.dim() == src.dim();
  for (int64_t axis = 0; fits && axis < src.dim(); ++axis) {
    fits = compact.sym_size(axis) == src.sym_size(axis) || compact.sym_size(axis) == 1;
  }
  TORCH_CHECK(fits, From{check}, "index ", index.sym_sizes(), " does not broadcast to src ", src.sym_sizes(), " along ",
              dim);
  index_ = broadcast(compact, src.sym_sizes());
  indexing_.index_axes.assign(src.dim(), kAddedAxis)
      .replace(before, index.dim(), broadcast_axes(compact, src.sym_sizes()), before, index.dim());

  shape_ = shape_of(src);
  if (out.defined()) {
    if (out.dim() == src.dim()) shape_[dim] = out.sym_size(dim);
    TORCH_CHECK(out.sym_sizes() == ShapeRef(shape_) && out.scalar_type() == src.scalar_type(), From{check},
                "out must match src in dtype, and in shape apart from dimension ", dim, ", but they are ",
                dtype_name(out), " ", out.sym_sizes(), " and ", dtype_name(src), " ", src.sym_sizes());
  } else {
    shape_[dim] = dim_size ? *dim_size : size_for(index);
    TORCH_CHECK(TORCH_GUARD_OR_TRUE(shape_[dim].sym_ge(0)), From{check}, "dim_size gives a negative dimension, ",
                shape_[dim]);
  }
}

Groups Groups::with(const CheckConfig& check) const {
  Groups same = *this;
  same.check_ = check;
  return same;
}

Tensor Groups::sum(const Tensor& src, const Tensor& out, ScatterAction action) const {
  if (out.defined()) return apply_in_place(out, update(src, action));
  return linear::accumulate(src, index_, shape_, action, indexing_, check_);
}

Tensor Groups::product(const Tensor& src, const Tensor& out) const {
  const Update products = update(src, ScatterAction::kProduct);
  return out.defined() ? apply_in_place(out, products) : apply_update(constant(1, shape_, src), products);
}

Tensor Groups::mean(const Tensor& src, const Tensor& out) const {
  Update terms = update(src, means::sum_for_mean(src));
  terms.divisor = Divisor::kTerms;
  if (out.defined()) return apply_in_place(out, terms);
  if (!are_untracked({src, index_})) return means::divided_in_place(sum(src, {}, terms.action), counts(), check_);
  const Tensor result = zeros(src, C10_AS_INTARRAYREF_SLOW(shape_));
  kernels::scatter(result, src, index_, terms.action, indexing_, check_, {.divisor = terms.divisor});
  return result;
}

Tensor Groups::counts() const { return means::term_counts(index_, shape_, indexing_, check_); }

Tensor Groups::limit(const Tensor& src, ScatterAction action, const Tensor& start) const {
  const Tensor base =
      start.defined() ? without_derivative(start) : constant(reductions::identity(action, src), shape_, src);
  return apply_update(base, update(without_derivative(src), action));
}

// A group that never gets past where it started keeps `out`, or else 0, and has no position.
std::tuple<Tensor, Tensor> Groups::extreme(const Tensor& src, ScatterAction action, const Tensor& out,
                                           bool wants_args) const {
  if (!out.defined()) {
    const bool is_fused = can_be_fused({src, index_}) && is_real_float(kernels::dtype_of(src));
    return is_fused ? extreme_in_one_pass(src, action, wants_args) : extreme_in_steps(src, action, {}, wants_args);
  }
  if (!are_untracked({out, src, index_})) {
    const auto [result, args] = extreme_in_steps(src, action, out, wants_args);
    refuse_overlap(check_, out, src);
    return {write_back_named(out, result, update(src, action)), args};
  }
  if (!wants_args) return {apply_in_place(out, update(src, action)), {}};
  const Tensor args = std::get<1>(extreme_in_steps(src, action, out, true));
  return {apply_in_place(out, with(check_.silent()).update(src, action)), args};
}

std::tuple<Tensor, Tensor> Groups::extreme_of_segments(const Tensor& src, ScatterAction action, bool wants_args) const {
  return extreme_in_steps(src, action, {}, wants_args, ~means::is_reached(index_, shape_, indexing_, check_));
}

std::tuple<Tensor, Tensor> Groups::extreme_in_one_pass(const Tensor& src, ScatterAction action, bool wants_args) const {
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(shape_);
  const bool is_tracked = need_grad(src), is_max = action == ScatterAction::kMax;
  const Tensor result = full(src, shape, reductions::identity(action, src));
  const Tensor args = wants_args || is_tracked ? full(src, shape, src.size(indexing_.dim), at::kLong) : Tensor();
  const Tensor terms = without_derivative(src);
  kernels::scatter(result, args.defined() ? terms.contiguous() : terms, index_, action, indexing_, check_,
                   {.args = args});
  result.nan_to_num_(NAN, is_max ? INFINITY : 0, is_max ? 0 : -INFINITY);
  return {is_tracked ? linear::as_gathered(result, src, args, true, {indexing_.dim}, check_.silent()) : result, args};
}

std::tuple<Tensor, Tensor> Groups::extreme_in_steps(const Tensor& src, ScatterAction action, const Tensor& start,
                                                    bool wants_args, Tensor is_unmoved) const {
  const Tensor limits = limit(src, action, start);
  if (!is_unmoved.defined())
    is_unmoved = start.defined() ? limits == start : limits == reductions::identity(action, src);
  const bool is_tracked = !are_untracked(src);
  Tensor result = limits, args;
  if (wants_args || is_tracked) {
    args = reductions::first_winners(without_derivative(src), index_, limits, indexing_, check_)
               .masked_fill(is_unmoved, src.sym_size(indexing_.dim));
  }
  if (is_tracked) {
    const Tensor chosen = linear::gather(src, args, {indexing_.dim}, check_.silent());
    result = at::where(limits.isnan(), limits, chosen);  // nothing equals a NaN
  }
  return {start.defined() ? at::where(is_unmoved, start, result) : result.masked_fill(is_unmoved, 0), args};
}

std::pair<Tensor, Tensor> Groups::centred(const Tensor& src, const Tensor& counts) const {
  if (!need_grad(src) || !can_be_fused({src, index_})) return centre(src, index_, counts, shape_, indexing_, check_);
  const auto [offsets, centres] = centre(src.detach(), index_, counts, shape_, indexing_, check_);
  return {kCentring.differentiate({{src, index_, counts}, {}, indexing_, check_}, [known = offsets] { return known; }),
          centres};
}

Tensor Groups::softmax(const Tensor& src, std::optional<double> eps_of_log) const {
  return softmax::softmax(src, index_, shape_[indexing_.dim], eps_of_log, indexing_, check_);
}

Tensor Groups::logsumexp(const Tensor& src, double eps) const {
  return softmax::logsumexp(src, index_, shape_[indexing_.dim], eps, indexing_, check_);
}

}  // namespace safeops::ops
