#include "torch/running_call.h"

#include "torch/tracking.h"

namespace safeops::ops {
namespace {

thread_local const RunningCall* innermost_call = nullptr;

}  // namespace

RunningCall::RunningCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments)
    : schema_(schema), outer_(std::exchange(innermost_call, this)) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& argument = arguments[position];
    if (argument.isTensor() || argument.isList()) arguments_.emplace_back(position, argument);
  }
}

RunningCall::~RunningCall() { innermost_call = outer_; }

std::vector<RunningCall::NamedTensors> RunningCall::tensors() {
  std::vector<NamedTensors> calls;
  for (const RunningCall* call = innermost_call; call; call = call->outer_) {
    NamedTensors& named = calls.emplace_back();
    const auto add = [&](std::string name, const c10::IValue& value) {
      if (value.isTensor() && value.toTensor().defined() && has_plain_keys(value.toTensor().key_set())) {
        named.emplace_back(std::move(name), value.toTensor());
      }
    };
    for (const auto& [position, value] : call->arguments_) {
      if (position >= call->schema_.arguments().size()) continue;
      const std::string& name = call->schema_.arguments()[position].name();
      add(name == "self" ? "input" : name, value);
      for (size_t i = 0; value.isList() && i < value.toListRef().size(); ++i) {
        add(c10::str(name, "[", i, "]"), value.toListRef()[i]);
      }
    }
  }
  return calls;
}

}  // namespace safeops::ops
