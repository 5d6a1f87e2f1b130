#include "torch/ops/embedding_bag.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include "torch/allocation.h"
#include "torch/bag_kernels.h"
#include "torch/ops/arguments.h"
#include "torch/ops/embedding.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/reductions.h"
#include "torch/registration.h"
#include "torch/tracking.h"

namespace safeops::ops::bags {
namespace {

class Numbers final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    return kernels::bag_numbers(tensors[1], tensors[0], extras[1].toBool(), {extras[0].toInt(), indexing.skipped},
                                check);
  }
};

const Primitive& kNumbers =
    *new Numbers("bag_numbers", nullptr, "Tensor ids, Tensor offsets, SymInt rows, bool include_last_offset");

// Each id's bag, or -1 if it is in none. `ids` is flat.
Tensor bag_numbers(const Tensor& ids, const Tensor& offsets, bool include_last_offset, const SymInt& rows,
                   const Indexing& indexing, const CheckConfig& silent) {
  return kNumbers({{ids, offsets}, {rows, include_last_offset}, indexing, silent});
}

// A finished call, and what its derivatives share.
struct Bagged {
  explicit Bagged(const Saved& saved)
      : ids(saved.tensors[0].reshape(-1)),
        scales(saved.tensors[2]),
        table(saved.tensors[3]),
        mode(choice_from_extra<BagMode>(kBagModeNames, saved.extras[0])),
        is_scaled(saved.extras[1].toBool()),
        out_shape{saved.tensors[1].sym_numel() - saved.extras[2].toBool(), saved.shape.at(1)},
        silent(saved.check.silent()),
        bags(bag_numbers(ids, saved.tensors[1], saved.extras[2].toBool(), saved.shape[0], saved.indexing, silent)) {}

  // Zeros for an id that is in no bag, whatever its row holds.
  Tensor rows_of(const Tensor& matrix) const {
    return linear::gather(matrix, ids.masked_fill(bags < 0, -1), kRows, silent);
  }

  // `rows`, one for each id, times its scale.
  Tensor scaled(const Tensor& rows) const {
    return is_scaled ? rows * scales.reshape(-1).masked_fill(bags < 0, 0).unsqueeze(1) : rows;
  }

  // `rows`, one for each bag, over its size.
  Tensor averaged(const Tensor& rows) const {
    return mode == BagMode::kMean ? means::divided(rows, means::term_counts(bags, out_shape, kRows, silent), silent)
                                  : rows;
  }

  // With scratch for each id, but not for each element of its row.
  Tensor gradient_of_table(const Tensor& grad, ShapeRef shape, bool by_frequency, const CheckConfig& check) const {
    // In float16, the sum for a frequent row could overflow before it is divided.
    const auto widened = [&](const Tensor& tensor) { return by_frequency ? at_least_float32(tensor) : tensor; };
    const Tensor terms = widened(grad).contiguous(), sums = zeros(terms, C10_AS_INTARRAYREF_SLOW(shape));
    kernels::add_shared_rows(sums, ids.contiguous(), terms, bags, is_scaled ? widened(scales).contiguous() : Tensor(),
                             check);
    if (!by_frequency) return sums;
    return means::divided_in_place(sums, means::term_counts(ids, shape, kRows, silent), silent).to(grad.scalar_type());
  }

  Tensor ids, scales, table;  // the table only if `scales` has a derivative
  BagMode mode;
  bool is_scaled;
  Shape out_shape;
  CheckConfig silent;
  Tensor bags;
};

// With `args`, each maximum's row is put there too.
Tensor reduced(Tensor table, const Tensor& ids, const Tensor& offsets, const Tensor& scales, BagMode mode,
               bool include_last_offset, int64_t padding_row, const CheckConfig& check, Tensor* args = nullptr) {
  require(table.dim() == 2, "the table has the wrong rank");
  const int64_t width = table.size(1), count = offsets.numel() - include_last_offset;
  if (width == 0) {  // the kernel checks as it goes along a row, so it needs one
    table = zeros(table, {table.size(0), 1});
  } else if (table.stride(1) == 0 && width > 1) {
    table = copy_of(table);
  }
  const Tensor out = empty(table, {count, table.size(1)});
  if (args) *args = empty(table, {count, width}, at::kLong);
  kernels::reduce_bags(out, args && width > 0 ? *args : Tensor(), table, ids, offsets.contiguous(),
                       scales.defined() ? scales.contiguous() : scales, mode, padding_row, check);
  return width > 0 ? out : empty(table, {count, 0});
}

// Differentiable as a sum or a mean. A maximum is given a table with no gradient.
class Bag final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    return reduced(tensors[0], tensors[1], tensors[2], extras[1].toBool() ? tensors[3] : Tensor(),
                   choice_from_extra<BagMode>(kBagModeNames, extras[0]), extras[2].toBool(), indexing.skipped, check);
  }

  Tensors save(const Arguments& arguments, const Tensor&, bool is_for_tangent) const override {
    const Tensor &table = arguments.tensors[0], &ids = arguments.tensors[1], &scales = arguments.tensors[3];
    return {ids, arguments.tensors[2], scales, scales.requires_grad() || is_for_tangent ? table : ids};
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    const Bagged call(saved);
    const bool by_frequency = saved.extras[3].toBool(), sparse = saved.extras[4].toBool();
    const Tensor of_bags = call.averaged(grad);
    Tensors grads(4);
    if (!sparse && needed[0] && are_untracked(grad) && are_untracked(saved.tensors)) {
      grads[0] = call.gradient_of_table(of_bags, saved.shape, by_frequency, saved.check);
      if (needed[3] && call.is_scaled) {
        grads[3] =
            kernels::dot_shared_rows(call.table, call.ids.contiguous(), grad.contiguous(), call.bags, call.silent)
                .view(call.scales.sizes());
      }
      return grads;
    }
    const Tensor rows = linear::gather(of_bags, call.bags, kRows, saved.check);
    if (needed[0]) {
      grads[0] = embedding::table_gradient(call.scaled(rows), call.ids, saved.shape, by_frequency, sparse,
                                           saved.indexing, saved.check);
    }
    if (needed[3] && call.is_scaled) {
      grads[3] = (rows * call.rows_of(call.table)).sum(-1).view_symint(call.scales.sym_sizes());
    }
    return grads;
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    const Bagged call(saved);
    Tensor terms = call.scaled(call.rows_of(tangents[0]));
    if (call.is_scaled) terms = terms + call.rows_of(call.table) * tangents[3].reshape({-1, 1});
    return call.averaged(
        linear::accumulate(terms, call.bags, call.out_shape, ScatterAction::kOrderedSum, kRows, saved.check));
  }
};

const Primitive& kBag = *new Bag("embedding_bag", "SafeopsEmbeddingBagBackward",
                                 "Tensor table, Tensor ids, Tensor offsets, Tensor scales, str mode, bool is_scaled, "
                                 "bool include_last_offset, bool by_frequency, bool sparse");

// The same values, gathered from the first row that holds each: that row takes the gradient. For a tracer or a tangent.
Tensor as_a_gather(const Tensor& maxima, const Tensor& table, Tensor ids, const Tensor& offsets,
                   bool include_last_offset, const Indexing& indexing, const CheckConfig& silent) {
  ids = ids.reshape(-1).to(table.device());  // a meta table takes real ids
  const Tensor bags =
      bag_numbers(ids, offsets.to(table.device()), include_last_offset, table.sym_size(0), indexing, silent);
  const Tensor terms = linear::gather(table.detach(), ids, kRows, silent);
  const Tensor args = reductions::first_winners(terms, bags, maxima, kRows, silent);
  const Tensor rows =
      linear::gather(at::cat({ids.to(at::kLong), constant(-1, {1}, ids, at::kLong)}), args, kRows, silent);
  return at::where(maxima.isnan(), maxima, linear::gather(table, rows, {}, silent));
}

BagMode checked_mode(const Tensor& weight, const Options& options, const CheckConfig& check) {
  TORCH_CHECK_VALUE(weight.dim() == 2, From{check}, "weight has to be a 2D Tensor, but has shape ", weight.sym_sizes());
  const auto found = std::find(std::begin(kBagModeNames), std::end(kBagModeNames), options.mode);
  TORCH_CHECK_VALUE(found != std::end(kBagModeNames) && options.mode != "min", From{check},
                    "mode has to be one of sum, mean or max, but is '", options.mode, "'");
  const auto mode = static_cast<BagMode>(found - kBagModeNames);
  TORCH_CHECK_VALUE(mode != BagMode::kMax || !(options.by_frequency || options.sparse), From{check},
                    "max mode does not support scale_grad_by_freq or sparse");
  TORCH_CHECK(weight.is_floating_point() && weight.element_size() > 1, From{check},
              "weight must be floating point, but is ", dtype_name(weight));
  return mode;
}

void require_scales(const Tensor& scales, const Tensor& ids, const Tensor& weight, std::string_view mode,
                    const CheckConfig& check) {
  TORCH_CHECK_VALUE(scales.sym_sizes() == ids.sym_sizes(), From{check}, "per_sample_weights ", scales.sym_sizes(),
                    " must have the same shape as the input ", ids.sym_sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(mode == "sum", From{check}, "per_sample_weights is only supported for mode='sum', not '",
                              mode, "'");
  TORCH_CHECK(scales.scalar_type() == weight.scalar_type(), From{check}, "per_sample_weights is ", dtype_name(scales),
              ", but weight is ", dtype_name(weight));
}

Tensor checked_offsets(const Tensor& ids, const Tensor& offsets, bool include_last_offset, const CheckConfig& check) {
  if (ids.dim() == 2) {
    TORCH_CHECK_VALUE(!offsets.defined(), From{check},
                      "if input is 2D, then offsets has to be None: each row is a bag");
    return at::arange(0, ids.sym_numel(), ids.sym_size(1), ids.options().dtype(at::kLong));
  }
  TORCH_CHECK_VALUE(ids.dim() == 1, From{check}, "input has to be 1D or 2D Tensor, but has shape ", ids.sym_sizes());
  TORCH_CHECK_VALUE(offsets.defined() && offsets.dim() == 1, From{check},
                    "offsets has to be a 1D Tensor when input is 1D");
  TORCH_CHECK(!include_last_offset || !is_empty(offsets), From{check},
              "with include_last_offset, the number of offsets should be at least 1");
  return offsets;
}

// Stock promotes the two to one dtype, so either may be narrow if the other is not.
void widen_to_indices(Tensor& ids, Tensor& offsets, const CheckConfig& check) {
  const at::ScalarType common = c10::promoteTypes(ids.scalar_type(), offsets.scalar_type());
  TORCH_CHECK(common == at::kLong || common == at::kInt, From{check},
              "Expected int32 or int64 input and offsets, but got ", dtype_name(ids), " and ", dtype_name(offsets));
  for (Tensor* tensor : {&ids, &offsets}) {
    if (!has_index_dtype(*tensor)) *tensor = tensor->to(at::kInt);
  }
}

void refuse_padding(const std::string& why) { C10_THROW_ERROR(Error, "embedding_bag(): " + why); }

Tensor embedding_bag(const CheckConfig& check, const Tensor& ids, const Tensor& weight, const Tensor& offsets,
                     std::optional<double> max_norm, double norm_type, bool by_frequency, std::string_view mode,
                     bool sparse, const Tensor& scales, bool include_last_offset, std::optional<int64_t> padding_idx) {
  const Options options{max_norm, norm_type, by_frequency, mode, sparse, include_last_offset, padding_idx};
  return reduce(ids, weight, offsets, scales, options, check);
}

const bool kDefined = define_public(
    {"embedding_bag",
     "Tensor input, Tensor weight, Tensor? offsets, float? max_norm, float norm_type, bool scale_grad_by_freq, "
     "str mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, int? padding_idx",
     {"embedding_bag", "input", "weight"}},
    embedding_bag);

}  // namespace

Tensor reduce(Tensor ids, const Tensor& weight, Tensor offsets, Tensor scales, const Options& options,
              const CheckConfig& check) {
  require_tensors(check, {{"weight", weight}, {"input", ids}, {"offsets", offsets}, {"per_sample_weights", scales}});
  const BagMode mode = checked_mode(weight, options, check);
  const bool is_scaled = scales.defined(), include_last_offset = options.include_last_offset && ids.dim() != 2;
  if (is_scaled) require_scales(scales, ids, weight, options.mode, check);
  offsets = checked_offsets(ids, offsets, include_last_offset, check);
  widen_to_indices(ids, offsets, check);
  if (options.reported_shape) ids = ids.view_symint(*options.reported_shape);
  if (options.reported_shape && is_scaled) scales = scales.view_symint(*options.reported_shape);
  const Indexing indexing{0, 0, embedding::padding_row(options.padding_idx, weight, refuse_padding)};

  // The schema has no optional tensor, and one with no derivative serves for none.
  const Tensor& unscaled = offsets;
  const auto maxima = [&](const CheckConfig& of_maxima) {
    const IValue extras[] = {choice_as_extra(kBagModeNames, BagMode::kMax), false, include_last_offset, false, false};
    return kBag({{without_derivative(weight), ids, offsets, unscaled}, extras, indexing, of_maxima});
  };
  if (options.max_norm) {
    maxima(check);  // checks the arguments before any row is rewritten, and cannot overflow
    embedding::renorm_(weight, ids, *options.max_norm, options.norm_type, check.silent());
  }
  const CheckConfig rest = options.max_norm ? check.named({}, "weight") : check;
  if (mode == BagMode::kMax) {
    if (are_untracked({weight, ids})) return maxima(rest);
    if (!can_be_fused({weight, ids, offsets}))
      return as_a_gather(maxima(rest), weight, ids, offsets, include_last_offset, indexing, check.silent());
    Tensor rows;
    const Tensor result =
        reduced(weight.detach(), ids, offsets, {}, mode, include_last_offset, indexing.skipped, rest, &rows);
    return linear::as_gathered(result, weight, rows, false, {}, check.silent());
  }
  const IValue extras[] = {choice_as_extra(kBagModeNames, mode), is_scaled, include_last_offset, options.by_frequency,
                           options.sparse};
  return kBag({{weight, ids, offsets, is_scaled ? scales : unscaled}, extras, indexing, rest});
}

}  // namespace safeops::ops::bags
