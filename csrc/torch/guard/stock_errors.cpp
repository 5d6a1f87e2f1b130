#include "torch/guard/stock_errors.h"

#include "torch/guard/intercept.h"
#include "torch/spec.h"

namespace safeops::guard {
namespace {

// On a GPU stock would assert. A subclass's call comes here again with the tensors inside it.
bool can_try_stock(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments) {
  const auto is_fit = [](const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return true;
    return value.toTensor().is_cpu() && !value.toTensor().key_set().has_any(c10::python_ks);
  };
  const std::optional<int> unsafe = schema.argumentIndexWithName("unsafe");
  if (unsafe && arguments[*unsafe].isBool() && arguments[*unsafe].toBool()) return false;
  return std::all_of(arguments.begin(), arguments.end(), [&](const IValue& value) {
    return value.isList() ? std::all_of(value.toListRef().begin(), value.toListRef().end(), is_fit) : is_fit(value);
  });
}

void try_stock(const Overload& overload, torch::jit::Stack arguments, c10::DispatchKeySet next) {
  const Intercepting intercepting;
  for (size_t i = 0; i < arguments.size(); ++i) {  // stock writes until it meets the bad index
    const c10::AliasInfo* const alias = overload.op.schema().arguments()[i].alias_info();
    if (alias && alias->isWrite() && arguments[i].isTensor()) arguments[i] = arguments[i].toTensor().clone();
  }
  GuardedCall(overload, arguments, next).run_stock();
}

}  // namespace

void quoting_stock(const Overload& overload, torch::jit::Stack& stack, c10::DispatchKeySet next,
                   c10::function_ref<void()> intercept) {
  const torch::jit::Stack arguments = torch::jit::last(stack, overload.argument_count).vec();
  if (!can_try_stock(overload.op.schema(), arguments)) return intercept();
  interpreter::quoting_stock(overload.op.schema().name(), intercept, [&] { try_stock(overload, arguments, next); });
}

}  // namespace safeops::guard
