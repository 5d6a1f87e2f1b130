#include "torch/guard/compiled.h"

#include "torch/allocation.h"
#include "torch/guard/intercept.h"
#include "torch/guard/state.h"

namespace safeops::guard {
namespace {

class CompiledKernel final : public c10::OperatorKernel {
 public:
  CompiledKernel(const Overload& overload, Compiled kind) : overload_(overload), kind_(kind) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    torch::jit::Stack arguments = torch::jit::pop(*stack, overload_.argument_count);
    const bool is_backward = torch::jit::pop(*stack).toBool();
    GuardedCall call(overload_, arguments, std::nullopt);
    call.check.location = {Text(torch::jit::pop(*stack).toStringRef()), true};
    switch (kind_) {
      case Compiled::kCheck: return stack->push_back(check(call, is_backward));
      case Compiled::kGuarded: return intercept_beneath_autograd(call);
      default: trace(call, is_backward);
    }
    stack->insert(stack->end(), arguments.begin(), arguments.end());
  }

 private:
  // The graph sanitizes for itself, so a fault is reported even if the guard has been left since its forward.
  static Tensor check(GuardedCall& call, bool is_backward) {
    call.check.options = {runtime::options_in_force().on_fault, FiniteMode::kOff};
    call.check.is_backward = is_backward;
    const Intercepting intercepting;
    // The partitioner copies an op with side effects into each half that has its arguments.
    const bool is_a_copy = is_backward ? !in_backward()
                                       : in_backward() && (is_in_node("CompiledFunctionBackward") ||
                                                           rerun(/*would_raise=*/false) == Rerun::kRecomputation);
    if (!is_a_copy) scan(call);
    const auto arguments = call.arguments();
    return empty(std::find_if(arguments.begin(), arguments.end(), std::mem_fn(&IValue::isTensor))->toTensor(), 0,
                 at::kBool);
  }

  // Dynamo guards on `finite`. `on_fault` is left for the time when the graph runs.
  void trace(GuardedCall& call, bool is_backward) const {
    call.check.options = {std::nullopt, finite_for(overload_.rule, *runtime::options_in_force().finite, is_backward)};
    call.check.is_backward = is_backward;
    const Intercepting intercepting;
    (kind_ == Compiled::kOwn ? overload_.rule.compute : overload_.rule.sanitize)(call);
    if (!call.is_finished()) call.run_stock();
  }

  const Overload& overload_;
  Compiled kind_;
};

}  // namespace

void implement_compiled(const c10::OperatorHandle& op, const Overload& overload, Compiled kind) {
  using Key = c10::DispatchKey;
  const bool is_opaque = kind == Compiled::kCheck || kind == Compiled::kGuarded;
  for (const Key key : is_opaque ? std::vector{Key::CompositeExplicitAutograd}
                                 : std::vector{Key::CompositeImplicitAutograd, Key::PythonTLSSnapshot}) {
    implement_op(op, key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CompiledKernel>(overload, kind)));
  }
}

}  // namespace safeops::guard
