// One stock call under the guard, and what the guard knows about its op.
#pragma once

#include "torch/registration.h"

namespace safeops::guard {

using namespace ops;
using c10::IValue;

class GuardedCall;

// A step that leaves the call unfinished leaves it to stock.
using Step = void (*)(GuardedCall&);

struct Rule {
  Text op;  // as the user knows it
  // Each is a name, for all its overloads, or "name.overload". Those that this torch lacks are left out.
  std::vector<std::string> aten_ops;
  // Reports what is wrong with the arguments, and changes none.
  Step scan;
  // After `scan`, makes the arguments safe for stock. It must be traceable, and must not wait.
  Step sanitize = nullptr;
  // Or else safeops' own op checks as it computes. A rule with neither always raises.
  Step compute = nullptr;
  // Whether `compute` gives stock's bits and strides, so that a call that raises needs no scan either.
  bool (*is_exact)(GuardedCall&) = nullptr;
  // Where stock's autograd gets the call: reports what the ops beneath will not see.
  Step scan_hidden = nullptr;
  // Comes before stock's vmap rule.
  Step before_vmap = nullptr;
  // For a derivative that divides by what it gathers: the index, shaped to broadcast to the source.
  Tensor (*index_of_terms)(GuardedCall&) = nullptr;
  // For a derivative of the second input that no guarded op computes: where the data is bad, if that is needed.
  Tensor (*bad_terms)(GuardedCall&) = nullptr;
  bool is_lookup = false;        // `finite="auto"` checks its values
  bool is_transparent = false;   // its steps save for backward what stock does, and work inside transforms
  bool is_for_sparse = false;    // dense calls are none of its business
  bool scans_any_table = false;  // a sparse or quantized one too, whose fault is always raised
  // The floating-point arguments whose values or strides `scan` reads. Compiled code gives it only the others' shapes.
  std::vector<std::string> reads{};
  // Stock's CPU kernel refuses bad data before it touches memory, so it may be run for its error. Backward never is.
  bool is_checked_by_stock = false;
};

// Returns a value, so that a file can add its rules as it loads.
bool add_rules(std::initializer_list<Rule> rules);
const std::vector<Rule>& rules();

// One overload of a rule's.
struct Overload {
  Overload(const Rule& rule, const c10::OperatorHandle& op);

  const Rule& rule;
  c10::OperatorHandle op;
  size_t argument_count;
  bool is_in_place;
  bool is_composite;
  bool has_out;
  bool is_overridden;    // by another library, whose kernel must then run
  const DefinedOp* own;  // safeops' op of the same name, if there is one
};

class GuardedCall {
 public:
  // With no `next`, stock's op is dispatched from the top.
  GuardedCall(const Overload& overload, torch::jit::Stack& stack, std::optional<c10::DispatchKeySet> next);

  IValue& operator[](int position) { return stack_[first_ + position]; }
  // None if this overload has no such argument.
  IValue& operator[](const char* name);
  // Undefined for an argument that is no tensor.
  template <class Key>
  const Tensor& tensor(Key key) {
    static const Tensor undefined;
    const IValue& value = (*this)[key];
    return value.isTensor() ? value.toTensor() : undefined;
  }
  c10::ArrayRef<IValue> arguments() const { return c10::ArrayRef(stack_).slice(first_); }

  // Each of these three finishes the call: its results then take the place of its arguments.
  void run_stock();
  // Takes the arguments of safeops' op, but for the options and `out`.
  void run_own(torch::jit::Stack arguments);
  void finish(std::initializer_list<Tensor> results);
  bool is_finished() const { return is_finished_; }
  const Tensor& result() { return tensor(0); }

  const Overload& overload;
  CheckConfig check;
  // False for as long as the host has seen for itself that all is well.
  bool may_be_bad = false;
  // What `scan` left until stock has a result.
  std::function<void(const Tensor& result)> scan_result;

 private:
  torch::jit::Stack& stack_;
  size_t first_;
  std::optional<c10::DispatchKeySet> next_;
  bool is_finished_ = false;
  IValue absent_;
};

}  // namespace safeops::guard
