#include "torch/ops/reductions.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/ops/arguments.h"
#include "torch/ops/linear.h"
#include "torch/tracking.h"

namespace safeops::ops::reductions {
namespace {

// Ones to scatter, and the smallest table that then stands for one of `shape`.
struct Ones {
  Ones(const Tensor& whole_index, ShapeRef shape, at::ScalarType dtype, const Indexing& indexing)
      : index(whole_index), table_shape(shape) {
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (axis == indexing.dim) continue;
      if (!indexing.is_by_element()) {
        if (axis >= indexing.batch_dims) table_shape[axis] = 1;
      } else if (index.sym_stride(axis) == 0 && index.sym_size(axis) > 0 && index.sym_size(axis) == shape[axis]) {
        index = narrowed_for_reading(index, axis, 1);
        table_shape[axis] = 1;
      }
    }
    values = constant(1, indexing.dense_shape<SymInt>(table_shape, index.sym_sizes()), index, dtype);
  }

  Tensor index, values;
  Shape table_shape;
};

Tensor scatter_ones(const Tensor& index, ShapeRef shape, at::ScalarType dtype, ScatterAction action,
                    const Indexing& indexing, const CheckConfig& check) {
  const Ones ones(index, shape, dtype, indexing);
  return linear::accumulate(ones.values, ones.index, ones.table_shape, action, indexing, check.silent());
}

// `term_counts(...) > 0`, at less cost.
Tensor is_reached(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check) {
  return scatter_ones(index, shape, at::kBool, ScatterAction::kAssign, indexing, check);
}

// The identity where `base` is reached, and `base` elsewhere.
Tensor start_afresh(const Tensor& base, const Tensor& reached, ScatterAction action, const Indexing& indexing,
                    const CheckConfig& check) {
  constexpr int64_t kLeastElementsToMove = 4096;
  const Scalar start = identity(action, base);
  const int64_t rows = base.size(0);
  const bool by_rows = indexing.dim == 0 && rows > 1 && reached.numel() == rows && rows < base.numel() / 4;
  if (!by_rows || base.numel() < kLeastElementsToMove) return copy_of(base).masked_fill_(reached, start);
  // Whole rows: stock's elementwise selects are several times slower than moving them.
  const Tensor kept = at::arange(rows, base.options().dtype(at::kLong)).masked_fill_(reached.view(-1), -1);
  Tensor out = empty(base, base.sizes()).fill_(start);
  kernels::scatter(out, base, kept, ScatterAction::kAssign, kRows, check.silent());
  return out;
}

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

  bool suits_shares_in_place(const Tensor& grad) const {
    if (action == ScatterAction::kProduct || c10::GradMode::is_enabled()) return false;
    if (!are_untracked({grad, base, source}) || source.scalar_type() == at::kHalf) return false;  // which cannot count
    // A NaN result makes its shares NaN, which a check would take for a bad gradient.
    return !check.value_name || (result.is_cpu() && !result.sum().isnan().item<bool>());
  }

  // The gradient of an extreme, as `partials` gives it, with two tensors of the source's size and not eight.
  Tensors shares_in_place(const Tensor& grad, c10::ArrayRef<bool> needed) const {
    const Tensor wins = spread(result).eq_(source), base_wins = copy_of(result).eq_(base);
    const Tensor winners = copy_of(base_wins);
    kernels::scatter(winners, wins, index, ScatterAction::kOrderedSum, indexing, silent);
    // Clamped to [1, 1], the result is 1, or NaN if it is NaN.
    const Tensor shares = grad / winners.clamp_min_(1).mul_(result.clamp(1, 1));
    Tensor grad_base, grad_source;
    if (needed[2]) grad_source = linear::gather(shares, index, indexing, check).mul_(wins);
    if (needed[0]) grad_base = shares * base_wins;
    if (needed[0] && !include_self) grad_base.masked_fill_(is_reached(index, base.sym_sizes(), indexing, check), 0);
    return {grad_base, Tensor(), grad_source};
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
    const Tensor &base = tensors[0], &index = tensors[1];
    const ScatterAction action = action_in(extras[0]);
    Tensor out = extras[1].toBool() ? copy_of(base)
                                    : start_afresh(base, is_reached(index, base.sym_sizes(), indexing, check), action,
                                                   indexing, check);
    kernels::scatter(out, tensors[2], index, action, indexing, check);
    return out;
  }

  Tensors save(const Arguments& arguments, const Tensor& output, bool) const override {
    return {arguments.tensors[0], arguments.tensors[1], arguments.tensors[2], output};
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    const Combined call(saved);
    if (call.suits_shares_in_place(grad)) return call.shares_in_place(grad, needed);
    // As in stock, a base that ties takes a share of the gradient even when it was left out.
    const auto [by_base, by_source] = call.partials(true);
    return {needed[0] ? grad * by_base.conj() : Tensor(), Tensor(),
            needed[2] ? linear::gather(grad, call.index, saved.indexing, saved.check) * by_source.conj() : Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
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

Tensor term_counts(const Tensor& index, ShapeRef shape, const Indexing& indexing, const CheckConfig& check) {
  return scatter_ones(index, shape, at::kLong, ScatterAction::kSum, indexing, check);
}

Tensor counts_with_self(const Tensor& index, const Tensor& table, const Indexing& indexing, const CheckConfig& check) {
  // While float32 counts exactly, the division needs no conversion, and the counts can start from one.
  constexpr int64_t kMostExactCount = (1 << 24) - 1;
  if (!is_on_host(index) || !is_on_host(table) || table.scalar_type() != at::kFloat ||
      index.numel() > kMostExactCount) {
    return term_counts(index, table.sym_sizes(), indexing, check) + 1;
  }
  const Ones ones(index, table.sym_sizes(), at::kFloat, indexing);
  Tensor counts = empty(index, C10_AS_INTARRAYREF_SLOW(ones.table_shape), at::kFloat);
  std::fill_n(counts.mutable_data_ptr<float>(), counts.numel(), 1);
  kernels::scatter(counts, ones.values, ones.index, ScatterAction::kSum, indexing, check.silent());
  return counts;
}

Tensor first_winners(const Tensor& source, const Tensor& index, const Tensor& extremes, const Indexing& indexing,
                     const CheckConfig& check) {
  const CheckConfig silent = check.silent();
  const SymInt length = source.sym_size(indexing.dim);
  const at::TensorOptions options = source.options().dtype(length <= INT32_MAX ? at::kInt : at::kLong);
  at::DimVector along_dim(source.dim() - indexing.dim, 1);
  along_dim[0] = -1;
  const Tensor places = at::arange(length, options).view(along_dim);
  const Tensor wins = source == linear::gather(without_derivative(extremes), index, indexing, silent);
  const Tensor none = at::full_like(extremes, length, options);
  return combine(none, index, at::where(wins, places, length), ScatterAction::kMin, true, indexing, silent)
      .to(at::kLong);
}

Tensor at_least_float32(const Tensor& tensor) {
  const at::ScalarType wide = c10::promoteTypes(tensor.scalar_type(), at::kFloat);
  return wide == tensor.scalar_type() ? tensor : tensor.to(wide);
}

ScatterAction sum_for_mean(const Tensor& terms) {
  const bool is_narrow = terms.scalar_type() == at::kHalf || terms.scalar_type() == at::kBFloat16;
  return is_narrow ? ScatterAction::kOrderedSum : ScatterAction::kSum;
}

Tensor mean_of(const Tensor& sums, const Tensor& counts) { return divided(sums, counts.clamp_min(1)); }

Tensor divided(const Tensor& sums, const Tensor& divisors) {
  const bool is_integral = c10::isIntegralType(sums.scalar_type(), true);
  // float16 cannot hold a large count.
  return (is_integral ? sums.div(divisors, "floor") : at_least_float32(sums) / divisors).to(sums.scalar_type());
}

Tensor divide_in_place(const Tensor& sums, const Tensor& divisors) {
  constexpr int64_t kMostForOneThread = 4096;  // up to here, stock takes longer to set up than to divide
  constexpr int64_t kLanes = 8;
  const auto is_simple = [](const Tensor& tensor) {
    return is_on_host(tensor) && tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
  };
  const int64_t rows = sums.size(0), width = rows > 0 ? sums.numel() / rows : 0;
  const bool is_one_a_row = divisors.numel() == rows && divisors.size(0) == rows && width % kLanes == 0;
  if (!is_simple(sums) || !is_simple(divisors) || !is_one_a_row || sums.numel() > kMostForOneThread) {
    return sums.div_(divisors);
  }
  float* values = sums.mutable_data_ptr<float>();
  for (const float divisor : c10::ArrayRef(divisors.const_data_ptr<float>(), rows)) {
    for (const float* const end = values + width; values != end; values += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) values[lane] /= divisor;
    }
  }
  return sums;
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
