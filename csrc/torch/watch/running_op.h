// One op, from its start to its end: what it read and what it wrote go on the tape.
#pragma once

#include "torch/watch/signatures.h"
#include "torch/watch/tape.h"

namespace safeops::watch {

// A torch.autograd.Function, forward or backward. Its kernels may be any that torch does not know.
struct RunningFunction {
  Text name;
  std::vector<Tensor> inputs;
};

// With the running call's location, and its node if it is part of a derivative.
std::shared_ptr<WatchedCall> call_here(Text op, WatchedCall::Kind kind);

class RunningOp {
 public:
  RunningOp(const Signature& signature, c10::ArrayRef<const c10::IValue> arguments, const RunningFunction* function);

  // A subclass or a transform turns it into other ops, and those are the ones to watch.
  bool is_rewritten() const { return is_rewritten_; }
  bool saves_for_backward() const { return saves_for_backward_; }
  // Before the op runs.
  void look_at_what_it_will_write();
  // Of an op that this one called. Autograd may save it, and backward would not know where it came from.
  void note_intermediate(const c10::IValue& result);
  void finish(c10::ArrayRef<c10::IValue> results);

 private:
  struct Argument {
    size_t position;
    int64_t element;  // in a list, or -1
    Signature::Role role;
    Tensor tensor;
    Tensor floats;
    std::optional<ValuePtr> value{};
  };

  const WatchedCallPtr& call();
  const ValuePtr& value_of(Argument& argument);
  void add_inputs(Value& value, int64_t element);
  bool plan_operands(const Tensor& floats, c10::SmallVectorImpl<Operand>& operands,
                     c10::SmallVectorImpl<Tensor>& sampled);
  void record_result(const Tensor& floats, int64_t element);
  Argument* argument_at(size_t position);
  bool is_argument(const c10::StorageImpl* storage) const;

  const Signature& signature_;
  const RunningFunction* function_;
  const uint64_t first_node_;
  c10::SmallVector<Argument, 4> arguments_;
  c10::SmallVector<std::pair<size_t, double>, 2> numbers_;  // by position
  c10::SmallVector<std::pair<WeakStorage, at::ScalarType>, 4> intermediates_;
  WatchedCallPtr call_;
  bool is_rewritten_ = false, saves_for_backward_ = false, distrusts_host_ = false;
};

}  // namespace safeops::watch
