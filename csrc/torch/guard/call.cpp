#include "torch/guard/call.h"

#include "torch/ops/destination.h"

namespace safeops::guard {
namespace {

std::vector<Rule>& added_rules() {
  static auto& all = *new std::vector<Rule>;  // never freed: a daemon thread may be inside an op during exit
  return all;
}

bool has_replaced_kernel(const c10::OperatorHandle& op) {
  const std::string state = op.dumpState();
  return state.find("\nCPU (inactive)") != state.npos || state.find("\nCUDA (inactive)") != state.npos;
}

const DefinedOp* find_own(const std::string& name) {
  const auto found = public_ops().find(name);
  return found == public_ops().end() ? nullptr : &found->second;
}

}  // namespace

bool add_rules(std::initializer_list<Rule> rules) {
  added_rules().insert(added_rules().end(), rules);
  return true;
}

const std::vector<Rule>& rules() { return added_rules(); }

Overload::Overload(const Rule& its_rule, const c10::OperatorHandle& handle)
    : rule(its_rule),
      op(handle),
      argument_count(op.schema().arguments().size()),
      is_in_place(op.schema().name().ends_with('_')),
      is_composite(op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)),
      has_out(op.schema().arguments().back().is_out()),
      is_overridden(has_replaced_kernel(op)),
      own(find_own(c10::str(rule.op.view(), is_in_place ? "_" : ""))) {}

GuardedCall::GuardedCall(const Overload& of, torch::jit::Stack& stack, std::optional<c10::DispatchKeySet> next)
    : overload(of),
      check(of.own ? of.own->names : CheckConfig{of.rule.op}),
      stack_(stack),
      first_(stack.size() - of.argument_count),
      next_(next) {}

IValue& GuardedCall::operator[](const char* name) {
  const std::optional<int> position = overload.op.schema().argumentIndexWithName(name);
  return position ? (*this)[*position] : absent_ = IValue();
}

void GuardedCall::run_stock() {
  is_finished_ = true;
  next_ ? overload.op.redispatchBoxed(*next_, &stack_) : overload.op.callBoxed(stack_);
}

void GuardedCall::run_own(torch::jit::Stack arguments) {
  const DefinedOp& own = *overload.own;
  if (own.takes_out) arguments.push_back(overload.has_out ? stack_.back() : IValue());
  own.body(check, arguments);
  finish({arguments.back().toTensor()});
}

void GuardedCall::finish(std::initializer_list<Tensor> results) {
  runtime::raise_if_faulted();
  c10::SmallVector<Tensor, 4> kept(results);
  if (overload.has_out && !kept[0].is_same(stack_.back().toTensor())) {
    const Tensor& out = stack_.back().toTensor();
    prepare_out(check, out, kept[0].sym_sizes(), kept[0], {});
    kept[0] = write_back(out, kept[0]);
  }
  is_finished_ = true;
  stack_.resize(first_);
  for (Tensor& result : kept) stack_.emplace_back(std::move(result));
}

}  // namespace safeops::guard
