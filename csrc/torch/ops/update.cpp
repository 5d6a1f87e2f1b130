#include "torch/ops/update.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros_like.h>

#include "torch/allocation.h"
#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/reductions.h"
#include "torch/primitive.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

// A source that is larger than its index is cut down to it.
Tensor fitted_source(const Update& update) {
  const Tensor& index = update.index;
  Tensor fitted = update.source;
  for (int64_t dim = 0; fitted.defined() && update.indexing.is_by_element() && dim < index.dim(); ++dim) {
    if (TORCH_GUARD_OR_TRUE(fitted.sym_size(dim).sym_ne(index.sym_size(dim)))) {
      fitted = fitted.slice_symint(dim, 0, index.sym_size(dim));
    }
  }
  return fitted;
}

bool is_one_scatter(const Update& update) {
  return is_linear(update.action) && update.include_self && update.divisor == Divisor::kNone;
}

void run_kernel(const Tensor& table, const Tensor& source, const Update& update, bool is_in_place) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (update.value)
    return kernels::fill(table, *update.value, update.index, update.indexing, update.check, is_in_place);
  kernels::scatter(table, source, update.index, update.action, update.indexing, update.check,
                   {update.alpha, is_in_place, update.is_scanned, update.include_self, update.divisor});
}

Tensor updated_copy(const Tensor& table, const Update& update) {
  const Tensor& index = update.index;
  const Indexing& indexing = update.indexing;
  Tensor source = fitted_source(update);
  if (are_untracked(table) && are_untracked(update.inputs())) {
    const Tensor out = copy_of(table);
    run_kernel(out, source, update, false);
    return out;
  }
  if (update.value) source = constant(*update.value, indexing.dense_shape(table.sym_sizes(), index.sym_sizes()), table);
  const Tensor combined =
      is_linear(update.action) && update.include_self
          ? linear::scatter(table, index, source, update.action, update.alpha, indexing, update.check)
          : reductions::combine(table, index, source, update.action, update.include_self, indexing, update.check);
  if (update.divisor == Divisor::kNone) return combined;
  const Tensor counts = means::term_counts(index, table.sym_sizes(), indexing, update.check);
  return means::divided_in_place(combined, counts, update.check, update.divisor);
}

// The elements of `table` that the index names, and their way back. Neither reports a fault again.
Tensor named_in(const Tensor& table, const Update& update) {
  return linear::gather(without_derivative(table), update.index, update.indexing, update.check.silent());
}

void assign_named(const Tensor& table, const Tensor& named, const Update& update) {
  kernels::scatter(table, named, update.index, ScatterAction::kAssign, update.indexing, update.check.silent());
}

// The sum of a mean can overflow where the mean would not, and then the destination is put back.
class Undo {
 public:
  Undo(const Tensor& table, const Tensor& source, const Update& update, bool is_in_place)
      : table_(table), update_(update) {
    const auto on_fault = update.check.options.on_fault;
    const bool may_raise = update.check.checks_values() && on_fault != OnFault::kDefer && on_fault != OnFault::kWarn;
    if (!is_in_place || update.divisor == Divisor::kNone || !may_raise) return;
    is_whole_ = table.numel() < source.numel();
    before_ = is_whole_ ? copy_of(table) : named_in(table, update);
  }

  // False if it kept nothing.
  bool operator()() const {
    if (!before_.defined()) return false;
    assign_named(table_, is_whole_ ? named_in(before_, update_) : before_, update_);
    return true;
  }

 private:
  const Tensor& table_;
  const Update& update_;
  Tensor before_;
  bool is_whole_ = false;
};

void mutate(const Tensor& table, const Tensor& source, const Update& update, bool is_in_place) {
  const Undo undo(table, source, update, is_in_place);
  try {
    run_kernel(table, source, update, is_in_place);
    if (update.is_last) runtime::raise_if_faulted();
  } catch (...) {
    if (runtime::threw_after_writing() && !undo()) table.unsafeGetTensorImpl()->bump_version();
    throw;
  }
  table.unsafeGetTensorImpl()->bump_version();
}

// The derivative of `copy_`, for a result that differs from its destination only where the index names it.
class CopyBack final : public Primitive {
 public:
  CopyBack() : Primitive("SafeopsCopyBackBackward") {}

  Tensors save(const Arguments&, const Tensor&, bool) const override { return {}; }

  // Zeros, since for a view autograd takes no gradient to mean none for the rest of its base either.
  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved&) const override {
    return {needed[0] ? at::zeros_like(grad) : Tensor(), grad};
  }
};

const Primitive& kCopyBack = *new CopyBack;

Tensor write_in_place(const Tensor& input, const Update& update) {
  if (input.dim() > 0 && is_writable_by_kernel({input, update.index, update.inputs()[1]})) {
    const Tensor source = fitted_source(update);
    const Tensor& differentiated = source.defined() ? source : update.index;
    const auto write = [&] { mutate(input, source, update, true); };
    if (!need_grad({input, differentiated})) return write(), input;
    if (is_one_scatter(update)) {
      linear::differentiate_scatter_in_place(input, update.index, differentiated, update.action, update.alpha,
                                             update.indexing, update.check, write);
      return input;
    }
  }
  // A nonlinear reduction saves its input for backward, so that must not be what is overwritten.
  const Tensor result = apply_update(is_linear(update.action) ? input : input.clone(), update);
  return write_back_named(input, result, update);
}

}  // namespace

Tensor apply_update(const Tensor& input, const Update& update, const Tensor& out) {
  if (!out.defined()) {
    return input.dim() > 0 ? updated_copy(input, update) : updated_copy(input.unsqueeze(0), update).squeeze(0).clone();
  }
  const auto inputs = update.inputs();
  const bool may_overlap = prepare_out(update.check, out, input.sym_sizes(), input, inputs);
  if (out.is_same(input)) return apply_in_place(out, update);
  if (may_overlap || input.dim() == 0 || !is_writable_by_kernel({out, input, inputs[0], inputs[1]})) {
    return write_back(out, apply_update(input, update));
  }
  mutate(out.copy_(input), fitted_source(update), update, false);
  return out;
}

Tensor write_back_named(const Tensor& input, const Tensor& result, const Update& update) {
  if (input.dim() == 0 || !is_writable_by_kernel({input, update.index, result}) || !need_grad(result))
    return write_back(input, result);
  runtime::raise_if_faulted();
  const CheckConfig silent = update.check.silent();
  const Tensor tensors[] = {input, result};
  kCopyBack.differentiate_in_place({tensors, {}, update.indexing, silent}, [&] {
    const Tensor named = named_in(result, update);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    assign_named(input, named, update);
    input.unsafeGetTensorImpl()->bump_version();
  });
  return input;
}

Tensor apply_in_place(const Tensor& input, const Update& update) {
  if (const auto [index, source] = update.inputs(); index.is_neg() || source.is_neg() || source.is_conj()) {
    Update resolved = update;  // which the kernels can then take
    resolved.index = index.resolve_neg();
    if (update.source.defined()) resolved.source = source.resolve_conj().resolve_neg();
    return apply_in_place(input, resolved);
  }
  if (!refuse_overlap(update.check, input, update.inputs())) return write_in_place(input, update);
  Update apart = update;
  apart.index = apart_from(input, update.index);
  if (update.source.defined()) apart.source = apart_from(input, update.source);
  return write_in_place(input, apart);
}

}  // namespace safeops::ops
