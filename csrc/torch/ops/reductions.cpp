#include "torch/ops/reductions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/eq.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/tracking.h"

namespace safeops::ops::reductions {
namespace {

using means::is_reached;

// A finished call of `combine`, and its derivatives.
struct Combined {
  explicit Combined(const Saved& saved)
      : base(saved.tensors[0]),
        index(saved.tensors[1]),
        source(saved.tensors[2]),
        result(saved.tensors[3]),
        action(action_in(saved.extras[0])),
        include_self(saved.extras[1].toBool()),
        indexing(saved.indexing),
        check(saved.check),
        silent(check.silent()) {}

  Tensor spread(const Tensor& table) const { return linear::gather(table, index, indexing, silent); }

  Tensor total(const Tensor& of_base, const Tensor& of_source) const {
    return of_base + linear::accumulate(of_source, index, base.sym_sizes(), ScatterAction::kSum, indexing, silent);
  }

  // The derivative of the result by each element of `base`, and by each of `source`.
  std::pair<Tensor, Tensor> partials(bool base_always_ties) const {
    const Tensor is_left_out = include_self ? Tensor() : is_reached(index, base.sym_sizes(), indexing, check);
    auto [by_base, by_source] = action == ScatterAction::kProduct
                                    ? partials_of_product(include_self ? base : base.masked_fill(is_left_out, 1))
                                    : partials_of_extreme(base_always_ties ? Tensor() : is_left_out);
    return {include_self ? by_base : by_base.masked_fill(is_left_out, 0), by_source};
  }

  std::pair<Tensor, Tensor> partials_of_product(const Tensor& start) const {
    const Tensor is_zero_start = start == 0, is_zero_term = source == 0;
    const Tensor zeros = total(is_zero_start.to(at::kInt), is_zero_term.to(at::kInt));
    const Tensor start_divisor = start.masked_fill(is_zero_start, 1),
                 term_divisor = source.masked_fill(is_zero_term, 1);
    const Tensor of_nonzeros = combine(start_divisor, index, term_divisor, action, true, indexing, silent);
    // Always 0, but through it the product of a zero's fellow terms depends on a second zero.
    const Tensor of_zeros = total(start * is_zero_start, source * is_zero_term);

    const auto others = [&](const Tensor& term, const Tensor& is_zero, const Tensor& divisor, const auto& at_term) {
      const Tensor count = at_term(zeros);
      const Tensor other_zero = at::where(count == 2, at_term(of_zeros) - term, (count == 1).to(term.scalar_type()));
      return at::where(is_zero, at_term(of_nonzeros) * other_zero, at_term(result) / divisor);
    };
    const Tensor by_base = others(start, is_zero_start, start_divisor, [](const Tensor& table) { return table; });
    const Tensor by_source =
        others(source, is_zero_term, term_divisor, [&](const Tensor& table) { return spread(table); });
    // A term with a bad index must get no gradient, even if it is NaN.
    return {by_base, by_source.masked_fill(is_outside(index, base.sym_size(indexing.dim)), 0)};
  }

  std::pair<Tensor, Tensor> partials_of_extreme(const Tensor& cannot_tie) const {
    const Tensor source_wins = source == spread(result.detach());
    const Tensor base_wins = cannot_tie.defined() ? (base == result) & ~cannot_tie : base == result;
    const Tensor winners = total(base_wins.to(at::kInt), source_wins.to(at::kInt)).clamp_min(1);
    const Tensor shares = winners.to(c10::promoteTypes(base.scalar_type(), at::kFloat))
                              .reciprocal()
                              .masked_fill(result.isnan(), NAN)
                              .to(base.scalar_type());
    return {base_wins * shares, source_wins * spread(shares)};
  }

  // Whether the gradient itself needs no derivative, and float masks can count.
  bool suits_lean_gradients(const Tensor& grad) const {
    const at::ScalarType dtype = source.scalar_type();
    return !c10::GradMode::is_enabled() && are_untracked({grad, base, index, source, result}) &&
           (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16);
  }

  // The gradients that `partials` leads to, with half the launches, and far fewer tensors of the source's size.
  Tensors lean_gradients(const Tensor& grad, c10::ArrayRef<bool> needed) const {
    if (needed[2] && check.checks_values() && !kernels::is_known_to_be_finite(grad))
      linear::gather(grad, index, indexing, check);  // only for its check
    auto [grad_base, grad_source] = action == ScatterAction::kProduct
                                        ? gradients_of_product(grad, needed[0], needed[2])
                                        : gradients_of_extreme(grad, needed[0], needed[2]);
    if (needed[0] && !include_self) kernels::fill(grad_base, 0, index, indexing, silent, false);
    return {grad_base, Tensor(), grad_source};
  }

  Tensor counted(const Tensor& of_base, const Tensor& of_source) const {
    const Tensor counts = copy_of(of_base);
    kernels::scatter(counts, of_source, index, means::sum_for_mean(of_source), indexing, silent);
    return counts;
  }

  std::pair<Tensor, Tensor> gradients_of_extreme(const Tensor& grad, bool of_base, bool of_source) const {
    Tensor wins = empty(source, source.sizes()), base_wins = empty(result, result.sizes());
    kernels::spread(wins, Spread::kEquality, source.contiguous(), {}, result, index, indexing, silent);
    at::eq_out(base_wins, result, base);
    // Clamped to [1, 1], the result is 1, or NaN if it is NaN.
    const Tensor shares = grad / counted(base_wins, wins).clamp_min_(1).mul_(result.clamp(1, 1));
    if (of_source) kernels::spread(wins, Spread::kProduct, wins, {}, shares, index, indexing, silent);
    return {of_base ? base_wins.mul_(shares) : Tensor(), of_source ? wins : Tensor()};
  }

  // A term's fellows multiply to the result over it. Those of a lone zero are the product with 1 in its place.
  std::pair<Tensor, Tensor> gradients_of_product(const Tensor& grad, bool of_base, bool of_source) const {
    Tensor start = base;
    if (!include_self) kernels::fill(start = copy_of(base), 1, index, indexing, silent, false);
    const Tensor is_zero_start = start == 0, is_zero_term = source == 0;
    const Tensor start_divisor = start + is_zero_start, term_divisor = source + is_zero_term;
    const Tensor zeros = counted(is_zero_start.to(at::kInt), is_zero_term.to(at::kInt));
    const Tensor of_nonzeros = copy_of(start_divisor);
    kernels::scatter(of_nonzeros, term_divisor, index, action, indexing, silent);
    const Tensor at_zero = of_nonzeros.mul_(zeros == 1);
    Tensor grad_base, grad_source;
    if (of_base) grad_base = at::where(is_zero_start, at_zero, result / start_divisor).mul_(grad);
    if (!of_source) return {grad_base, grad_source};
    grad_source = at::where(is_zero_term, spread(at_zero), spread(result).div_(term_divisor)).contiguous();
    // This also gives a term with a bad index no gradient, even if it is NaN.
    kernels::spread(grad_source, Spread::kProduct, grad_source, {}, grad, index, indexing, silent);
    return {grad_base, grad_source};
  }

  const Tensor &base, &index, &source, &result;
  ScatterAction action;
  bool include_self;
  const Indexing& indexing;
  const CheckConfig& check;
  CheckConfig silent;
};

class Combine final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    Tensor out = copy_of(tensors[0]);
    kernels::scatter(out, tensors[2], tensors[1], action_in(extras[0]), indexing, check,
                     {.include_self = extras[1].toBool()});
    return out;
  }

  static bool is_a_sum(const Arguments& arguments) { return is_sum(action_in(arguments.extras[0])); }

  Tensors save(const Arguments& arguments, const Tensor& output, bool) const override {
    if (is_a_sum(arguments)) return {arguments.tensors[1]};
    return {arguments.tensors[0], arguments.tensors[1], arguments.tensors[2], output};
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    if (is_a_sum(saved)) {
      const Tensor& index = saved.tensors[0];
      const bool is_cleared = needed[0] && !saved.extras[1].toBool();
      return {is_cleared ? linear::cleared(grad, index, saved.indexing, saved.check) : grad, Tensor(),
              needed[2] ? linear::gather(grad, index, saved.indexing, saved.check) : Tensor()};
    }
    const Combined call(saved);
    if (call.suits_lean_gradients(grad)) return call.lean_gradients(grad, needed);
    // As in stock, a base that ties takes a share of the gradient even when it was left out.
    const auto [by_base, by_source] = call.partials(true);
    return {needed[0] ? grad * by_base.conj() : Tensor(), Tensor(),
            needed[2] ? linear::gather(grad, call.index, saved.indexing, saved.check) * by_source.conj() : Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    if (is_a_sum(saved))
      return (*this)({{tangents[0], saved.tensors[0], tangents[2]}, saved.extras, saved.indexing, saved.check});
    const Combined call(saved);
    const auto [by_base, by_source] = call.partials(false);
    return call.total(tangents[0] * by_base, tangents[2] * by_source);
  }
};

const Primitive& kCombine = *new Combine("combine", "SafeopsCombineBackward",
                                         "Tensor base, Tensor index, Tensor source, str action, bool include_self");

}  // namespace

Tensor combine(const Tensor& base, const Tensor& index, const Tensor& source, ScatterAction action, bool include_self,
               const Indexing& indexing, const CheckConfig& check) {
  return kCombine({{base, index, source}, {as_extra(action), include_self}, indexing, check});
}

Tensor first_winners(const Tensor& source, const Tensor& index, const Tensor& extremes, const Indexing& indexing,
                     const CheckConfig& check) {
  const CheckConfig silent = check.silent();
  const SymInt length = source.sym_size(indexing.dim);
  const at::TensorOptions options = source.options().dtype(length <= INT32_MAX ? at::kInt : at::kLong);
  at::DimVector along_dim(source.dim() - indexing.dim, 1);
  along_dim[0] = -1;
  const Tensor args = at::arange(length, options).view(along_dim);
  const Tensor wins = source == linear::gather(without_derivative(extremes), index, indexing, silent);
  const Tensor none = at::full_like(extremes, length, options);
  return combine(none, index, at::where(wins, args, length), ScatterAction::kMin, true, indexing, silent).to(at::kLong);
}

Scalar identity(ScatterAction action, const Tensor& like) {
  const bool is_min = action == ScatterAction::kMin;
  if (action == ScatterAction::kProduct) return 1;
  if (like.scalar_type() == at::kBool) return is_min;
  if (like.is_floating_point()) return is_min ? INFINITY : -INFINITY;
  TORCH_CHECK_TYPE(!like.is_complex(), "safeops: ", dtype_name(like), " has no order");
  const uint64_t all_ones = ~uint64_t{0} >> (64 - 8 * like.element_size());
  if (!c10::isSignedType(like.scalar_type())) return is_min ? all_ones : 0;
  const auto largest = static_cast<int64_t>(all_ones >> 1);
  return is_min ? largest : -largest - 1;
}

}  // namespace safeops::ops::reductions
