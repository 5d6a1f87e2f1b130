#include "torch/guard/intercept.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "torch/guard/state.h"
#include "torch/kernels.h"
#include "torch/running_call.h"
#include "torch/spec.h"
#include "torch/tracking.h"

namespace safeops::guard {
namespace {

using Key = c10::DispatchKey;

template <class Predicate>
bool any_tensor(const GuardedCall& call, const Predicate& holds) {
  const auto holds_for = [&](const IValue& value) {
    return value.isTensor() && value.toTensor().defined() && holds(value.toTensor());
  };
  const auto arguments = call.arguments();
  return std::any_of(arguments.begin(), arguments.end(), [&](const IValue& value) {
    if (!value.isList()) return holds_for(value);
    return std::any_of(value.toListRef().begin(), value.toListRef().end(), holds_for);
  });
}

bool is_capturing(const GuardedCall& call) {
  const auto arguments = call.arguments();
  const auto first = std::find_if(arguments.begin(), arguments.end(), std::mem_fn(&IValue::isTensor));
  return first != arguments.end() && first->toTensor().defined() &&
         runtime::is_capturing(kernels::device_number(first->toTensor()));
}

bool is_unreal(const Tensor& tensor) {
  const bool is_wrapped =
      tensor.key_set().has(Key::FuncTorchGradWrapper) || tensor.key_set().has(Key::FuncTorchBatched);
  return !has_plain_keys(is_wrapped ? interpreter::without_transforms(tensor).key_set() : tensor.key_set());
}

// The ops inside a composite one would resolve a conjugated or negated view, but report under their own names.
bool is_unreal_for_composite(const Tensor& tensor) {
  return is_unreal(tensor) && !has_plain_keys(tensor.key_set() - c10::DispatchKeySet({Key::Conjugate, Key::Negative}));
}

bool is_traced() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Mode = c10::impl::TorchDispatchModeKey;
  return c10::impl::tls_is_dispatch_key_included(Key::PreDispatch) ||
         c10::impl::tls_is_dispatch_key_included(Key::Functionalize) || Modes::get_mode(Mode::FAKE) ||
         Modes::get_mode(Mode::PROXY) || Modes::get_mode(Mode::FUNCTIONAL);
}

// Only a GPU's allocator has a type of its own for this.
bool is_out_of_memory(const c10::Error& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
         error.msg().find("DefaultCPUAllocator") != std::string::npos;
}

// Stock has the last word on arguments, so where ours are refused the call is left unfinished.
bool accepts(Step step, GuardedCall& call) {
  try {
    const RunningCall running(call.overload.op.schema(), call.arguments());
    runtime::with_one_wait([&] { step(call); });
    return true;
  } catch (const c10::Error& error) {
    if (call.is_finished() || is_out_of_memory(error)) throw;  // or stock would run unchecked
  } catch (const std::runtime_error&) {
    if (call.is_finished()) throw;
  }
  return false;
}

void run_hidden(Step step, GuardedCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  accepts(step, call);
}

bool replace_stock(GuardedCall& call) {
  const Rule& rule = call.overload.rule;
  if (rule.compute) return accepts(rule.compute, call);
  if (!rule.sanitize) return false;
  scan(call);
  return !call.may_be_bad || accepts(rule.sanitize, call);
}

void check_and_run(GuardedCall& call, bool replaces_stock) {
  const Intercepting intercepting;
  if (!replaces_stock || !replace_stock(call)) {
    runtime::interception().must_raise = true;  // stock cannot go on past a fault
    call.check.is_rerun = false;
    scan(call);
  }
  if (!call.is_finished()) call.run_stock();
  if (call.scan_result) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    runtime::with_one_wait([&] { call.scan_result(call.result()); });
  }
}

bool is_exact(GuardedCall& call) {
  const auto is_exact = call.overload.rule.is_exact;
  return is_exact && !call.overload.has_out && !call.overload.is_overridden && is_exact(call);
}

// What will tell backward which terms were bad, if stock's derivative needs that.
std::function<Tensor()> note_bad_terms(GuardedCall& call) {
  const Rule& rule = call.overload.rule;
  if (const Tensor index = rule.index_of_terms ? rule.index_of_terms(call) : Tensor(); index.defined()) {
    const SymInt size = size_of(call.tensor(0), c10::maybe_wrap_dim(call[1].toInt(), call.tensor(0).dim()));
    return [=] { return is_outside(index, size); };
  }
  // Selective checkpointing needs both of its runs to make the same calls, whatever the options are.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(any_tensor(call, is_unreal) ? c10::DispatchKeySet()
                                                                                : c10::python_ks);
  if (const Tensor is_bad = rule.bad_terms ? rule.bad_terms(call) : Tensor(); is_bad.defined()) {
    return [=] { return is_bad; };
  }
  return nullptr;
}

// The entry beneath autograd will check the real tensors.
void leave_to_stock_autograd(GuardedCall& call, const Policy& policy) {
  const Rule& rule = call.overload.rule;
  if (rule.scan_hidden) run_hidden(rule.scan_hidden, call);
  const bool marks = policy.goes_on && !call.overload.is_composite && c10::GradMode::is_enabled();
  std::function<Tensor()> is_bad = marks && (rule.index_of_terms || rule.bad_terms) ? note_bad_terms(call) : nullptr;
  call.run_stock();
  if (marks && !call.arguments().empty()) mark_as_gone_on(call.result(), std::move(is_bad));
}

}  // namespace

Policy::Policy(const Rule& rule, bool is_capturing) : options(runtime::options_in_force()) {
  const bool is_on = guard::is_on();
  const bool would_raise =
      is_on && !is_capturing && runtime::destination_for(*options.on_fault).kind == runtime::Destination::kRaise;
  const Rerun run = rerun(would_raise);
  is_rerun = run != Rerun::kNo;
  applies = is_on || is_rerun;
  if (!applies) return;
  goes_on = is_rerun || !would_raise;
  if (goes_on) set_state(kHasGoneOn, true);
  is_backward = in_backward() && !c10::GradMode::is_enabled();
  if (!is_on || run == Rerun::kRecomputation) options.finite = FiniteMode::kOff;
  options.finite = finite_for(rule, *options.finite, is_backward);
  checks_values = options.finite == FiniteMode::kAll || options.finite == FiniteMode::kNan;
}

FiniteMode finite_for(const Rule& rule, FiniteMode in_force, bool is_backward) {
  const bool is_checked =
      in_force == FiniteMode::kAll || (!is_backward && (in_force == FiniteMode::kNan || rule.is_lookup));
  return is_checked ? in_force : FiniteMode::kOff;
}

void Policy::apply_to(GuardedCall& call) const {
  call.check.options = options;
  call.check.is_backward = is_backward;
  call.check.is_rerun = is_rerun;
  if (is_rerun) call.check.index_name = {};
}

void scan(GuardedCall& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  run_hidden(call.overload.rule.scan, call);
}

void intercept_above_autograd(GuardedCall& call) {
  if (is_traced()) return call.run_stock();
  const bool are_real = !any_tensor(call, call.overload.is_composite ? is_unreal_for_composite : is_unreal);
  const Rule& rule = call.overload.rule;
  const Policy policy(rule, are_real && is_capturing(call));
  if (!policy.applies) return call.run_stock();
  policy.apply_to(call);
  const bool in_transform = c10::impl::tls_is_dispatch_key_included(Key::FuncTorchDynamicLayerBackMode) ||
                            c10::impl::tls_is_dispatch_key_included(Key::FuncTorchDynamicLayerFrontMode);
  if (are_real && rule.is_transparent)
    return check_and_run(call, in_transform || policy.replaces_stock() || is_exact(call));
  if (!are_real || in_transform) return leave_to_stock_autograd(call, policy);
  if (!policy.replaces_stock()) return call.overload.is_composite ? check_and_run(call, false) : call.run_stock();
  // A recomputation must save what the first run did, whatever the options are by then.
  saved_tensors_are_hooked() ? leave_to_stock_autograd(call, policy) : check_and_run(call, true);
}

void intercept_beneath_autograd(GuardedCall& call) {
  const Policy policy(call.overload.rule, is_capturing(call));
  if (!policy.applies) return call.run_stock();
  policy.apply_to(call);
  const auto is_special = [](const Tensor& tensor) { return !has_plain_keys(tensor.key_set()); };
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto is_not_dense = [](const Tensor& tensor) { return tensor.is_sparse() || tensor.is_quantized(); };
  if (!policy.replaces_stock()) return check_and_run(call, is_exact(call) && !any_tensor(call, is_special));
  check_and_run(call, !call.overload.rule.scans_any_table || !any_tensor(call, is_not_dense));
}

void intercept_above_vmap(GuardedCall& call) {
  const Rule& rule = call.overload.rule;
  if (!rule.before_vmap) return intercept_above_autograd(call);
  if (const Policy policy(rule, false); policy.applies && !is_traced() && !any_tensor(call, is_unreal)) {
    policy.apply_to(call);
    accepts(rule.before_vmap, call);
  }
  if (!call.is_finished()) call.run_stock();
}

}  // namespace safeops::guard
