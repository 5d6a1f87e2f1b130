// The tensors of the calls that this thread is in, so that a fault that is found before they return can be looked at.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

namespace safeops::ops {

class RunningCall {
 public:
  // It holds the tensors itself: a call has dropped its arguments by the time that it waits for a GPU.
  RunningCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
  ~RunningCall();

  using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
  // Those of each call, innermost first, without any that a subclass or a transform wraps.
  static std::vector<NamedTensors> tensors();

 private:
  const c10::FunctionSchema& schema_;
  c10::SmallVector<std::pair<size_t, c10::IValue>, 4> arguments_;
  const RunningCall* outer_;
};

}  // namespace safeops::ops
