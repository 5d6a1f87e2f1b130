#include "torch/ops/update.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "torch/ops/destination.h"
#include "torch/ops/linear.h"
#include "torch/ops/reductions.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

Tensor updated_copy(const Tensor& table, const Update& update) {
  const auto& [index, whole_source, action, indexing, check, alpha, is_last] = update;
  if (is_linear(action)) return linear::scatter(table, index, update.fitted_source(), action, alpha, indexing, check);
  return reductions::combine(table, index, update.fitted_source(), action, true, indexing, check);
}

void mutate(const Tensor& table, const Tensor& source, const Update& update, bool is_in_place) {
  try {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    kernels::scatter(table, source, update.index, update.action, update.indexing, update.check, update.alpha,
                     is_in_place);
    if (update.is_last) runtime::raise_if_faulted();
  } catch (...) {
    if (runtime::threw_after_writing()) table.unsafeGetTensorImpl()->bump_version();
    throw;
  }
  table.unsafeGetTensorImpl()->bump_version();
}

Tensor write_in_place(const Tensor& input, const Update& update) {
  const bool can_flatten = update.indexing.span == 1 || input.is_contiguous();
  if (input.dim() > 0 && is_writable_by_kernel({input, update.index, update.source}) && can_flatten) {
    const Tensor source = update.fitted_source();
    const auto write = [&] { mutate(input, source, update, true); };
    if (!need_grad({input, source})) return write(), input;
    if (is_linear(update.action)) {
      linear::differentiate_scatter_in_place(input, update.index, source, update.action, update.alpha, update.indexing,
                                             update.check, write);
      return input;
    }
  }
  // A nonlinear reduction saves its input for backward, so that must not be what is overwritten.
  return write_back(input, apply_update(is_linear(update.action) ? input : input.clone(), update));
}

}  // namespace

Tensor Update::fitted_source() const {
  Tensor fitted = source;
  for (int64_t dim = 0; indexing.is_by_element() && dim < index.dim(); ++dim) {
    if (TORCH_GUARD_OR_TRUE(source.sym_size(dim).sym_ne(index.sym_size(dim)))) {
      fitted = fitted.slice_symint(dim, 0, index.sym_size(dim));
    }
  }
  return fitted;
}

Tensor apply_update(const Tensor& input, const Update& update, const Tensor& out) {
  if (!out.defined()) {
    return input.dim() > 0 ? updated_copy(input, update) : updated_copy(input.unsqueeze(0), update).squeeze(0).clone();
  }
  const bool may_overlap = prepare_out(update.check, out, input.sym_sizes(), input, {update.index, update.source});
  if (out.is_same(input)) return apply_in_place(out, update);
  if (may_overlap || input.dim() == 0 || !is_writable_by_kernel({out, input, update.index, update.source})) {
    return write_back(out, apply_update(input, update));
  }
  mutate(out.copy_(input), update.fitted_source(), update, false);
  return out;
}

Tensor apply_in_place(const Tensor& input, const Update& update) {
  if (!refuse_overlap(update.check, input, {update.index, update.source})) return write_in_place(input, update);
  Update apart = update;
  apart.index = apart_from(input, update.index);
  apart.source = apart_from(input, update.source);
  return write_in_place(input, apart);
}

}  // namespace safeops::ops
