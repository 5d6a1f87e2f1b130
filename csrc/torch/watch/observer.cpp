#include "torch/watch/observer.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "runtime/fork_safe_mutex.h"
#include "torch/guard/state.h"
#include "torch/kernels.h"
#include "torch/spec.h"
#include "torch/watch/nodes.h"
#include "torch/watch/running_op.h"

namespace safeops::watch {
namespace {

struct Thread {
  bool is_busy = false;  // with an op, or with our own work
  RunningOp* op = nullptr;
  const RunningFunction* function = nullptr;
  std::optional<int64_t> skipped_in_step;
};
thread_local Thread thread;

// A boxed call shows its whole stack, where TorchScript keeps the operands of later ops beneath this one's.
c10::ArrayRef<const c10::IValue> inputs_of(const at::RecordFunction& record) {
  const auto stack = record.inputs();
  return stack.slice(stack.size() - std::min(stack.size(), record.num_inputs()));
}

c10::ArrayRef<c10::IValue> outputs_of(const at::RecordFunction& record) {
  const c10::ArrayRef<c10::IValue> stack = record.outputs();
  return stack.slice(stack.size() - std::min(stack.size(), record.num_outputs()));
}

struct Observed : at::ObserverContext {
  virtual void end(const at::RecordFunction&) {}
};

// Torch takes a global lock for this, which a forked child needs for a backward pass or a watch of its own.
void enable_callbacks(bool is_enabled) {
  const std::lock_guard lock(runtime::fork_safe_mutex<at::RecordFunction>());
  at::enableRecordFunction(is_enabled);
}

// Torch would box the arguments of each op that this one calls. A profiler still has to see those.
class Muted final : public Observed {
 public:
  explicit Muted(bool is_worth_it = true) : is_muted_(is_worth_it && !at::hasThreadLocalCallbacks()) {
    if (is_muted_) enable_callbacks(false);
  }

  void end(const at::RecordFunction&) override {
    if (is_muted_) enable_callbacks(true);
  }

 private:
  const bool is_muted_;
};

class ObservedOp final : public Observed {
 public:
  ObservedOp(const Signature& signature, const at::RecordFunction& record)
      : op_(signature, inputs_of(record), thread.function) {
    if (op_.is_rewritten()) return;
    {
      const Unobserved unobserved;
      op_.look_at_what_it_will_write();
    }
    thread.is_busy = true;
    thread.op = &op_;
    muted_.emplace(!signature.is_view && !op_.saves_for_backward());
  }

  void end(const at::RecordFunction& record) override {
    thread.is_busy = false;
    thread.op = nullptr;
    if (muted_) muted_->end(record);
    if (std::uncaught_exceptions() > exceptions_) return;
    const Unobserved unobserved;
    op_.finish(outputs_of(record));
  }

 private:
  RunningOp op_;
  std::optional<Muted> muted_;
  const int exceptions_ = std::uncaught_exceptions();
};

class ObservedFunction final : public Observed {
 public:
  ObservedFunction(std::string name, const at::RecordFunction& record) : function_{Text(std::move(name)), {}} {
    for (const c10::IValue& input : record.inputs()) {
      if (input.isTensor()) function_.inputs.push_back(input.toTensor());
    }
    outer_ = std::exchange(thread.function, &function_);
  }

  void end(const at::RecordFunction&) override { thread.function = outer_; }

 private:
  RunningFunction function_;
  const RunningFunction* outer_;
};

std::atomic<bool> is_observing{false}, observes_everywhere{false};

bool is_observed() {
  return is_observing && (observes_everywhere || runtime::is_in_scope_that(&runtime::Scope::watches));
}

// This and `leaves` are by owner.
auto& gradients = *new std::unordered_map<uint64_t, std::vector<Gradient>>;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
constexpr size_t kMostLeaves = 1 << 14;
auto& leaves = *new std::unordered_map<uint64_t, std::unordered_map<const c10::TensorImpl*, WeakTensor>>;

void note_leaf(uint64_t owner, const Tensor& leaf) {
  const std::lock_guard lock(runtime::fork_safe_mutex<Gradient>());
  auto& own = leaves[owner];
  if (own.size() >= kMostLeaves) own.clear();  // those that are still in use come back
  own.try_emplace(leaf.unsafeGetTensorImpl(), leaf.getIntrusivePtr());
}

template <class ByOwner>
auto take_from(ByOwner& all, uint64_t owner) {
  const std::lock_guard lock(runtime::fork_safe_mutex<Gradient>());
  const auto entry = all.extract(owner);
  return entry ? std::move(entry.mapped()) : typename ByOwner::mapped_type();
}

// It ends before the hooks in which DDP and FSDP mix the gradient with other ranks'.
class ObservedAccumulation final : public Observed {
 public:
  explicit ObservedAccumulation(const Tensor& leaf) : leaf_(leaf) {}

  void end(const at::RecordFunction&) override {
    const Unobserved unobserved;
    const Tensor floats = floats_of(leaf_.grad()), own = floats_of(leaf_);
    if (!floats.defined() || !own.defined()) return;
    const uint64_t owner = runtime::current_owner();
    note_leaf(owner, leaf_);
    ValuePtr value = look(floats, {.needs_positions = true}, [] { return call_here("backward", WatchedCall::kOp); });
    if (!value) return;
    const std::lock_guard lock(runtime::fork_safe_mutex<Gradient>());
    gradients[owner].push_back({std::move(value), Description(own)});
  }

 private:
  const Tensor& leaf_;
};

std::unique_ptr<at::ObserverContext> start_node(const at::RecordFunction& record) {
  const std::string_view name = record.name();
  if (name == "torch::autograd::AccumulateGrad") {
    const auto node = torch::autograd::get_current_node();
    const auto* accumulation = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get());
    if (!accumulation) return nullptr;
    // The leaves of a reentrant checkpoint are activations.
    const bool is_a_leaf_to_keep = !thread.function || thread.function->name.view() != "CheckpointFunctionBackward";
    return is_a_leaf_to_keep ? std::make_unique<ObservedAccumulation>(accumulation->variable) : nullptr;
  }
  // The names of torch's own nodes end in a digit.
  const bool is_function = name.ends_with("Backward") && !name.starts_with("autograd::engine");
  return is_function ? std::make_unique<ObservedFunction>(std::string(name), record) : nullptr;
}

std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& record) {
  if (thread.is_busy || record.scope() == at::RecordScope::USER_SCOPE || !is_observed()) return nullptr;
  if (record.scope() == at::RecordScope::BACKWARD_FUNCTION) return start_node(record);
  if (thread.skipped_in_step && !c10::GradMode::is_enabled() && !guard::in_backward()) {
    ++*thread.skipped_in_step;
    return std::make_unique<Muted>();
  }
  // The threads of a kernel, or of a process group, run the parts of some other op.
  if (at::in_parallel_region() || !ops::interpreter::knows_this_thread()) return nullptr;
  if (const Signature* signature = signature_of(record)) {
    if (signature->changes_only_metadata) return nullptr;
    return std::make_unique<ObservedOp>(*signature, record);
  }
  if (record.seqNr() < 0) return nullptr;
  {
    const Unobserved unobserved;
    note_nodes(record.seqNr(), record.seqNr() + 1, Text(std::string(record.name())), WatchedCall::kFunction);
  }
  return std::make_unique<ObservedFunction>(record.name(), record);
}

void end(const at::RecordFunction& record, at::ObserverContext* context) {
  if (context) return static_cast<Observed*>(context)->end(record);
  if (thread.op) {
    for (const c10::IValue& result : outputs_of(record)) thread.op->note_intermediate(result);
  }
  // Python's hook does not run after a step that raised.
  if (record.scope() == at::RecordScope::USER_SCOPE && std::string_view(record.name()).starts_with("Optimizer.step#")) {
    thread.skipped_in_step.reset();
  }
}

void see_own_kernel(const Text& op, const Tensor& written, at::TensorList read) {
  if (thread.is_busy || thread.skipped_in_step || !is_observed() || !ops::interpreter::knows_this_thread()) return;
  const Unobserved unobserved;
  const Tensor floats = floats_of(written);
  if (!floats.defined()) return;
  record(floats, {}, [&](Value& value) {
    value.call = call_here(op, WatchedCall::kOp);
    for (const Tensor& tensor : read) {
      if (const Tensor its = floats_of(tensor); its.defined()) {
        value.inputs.push_back(look(its, {}, [&] { return value.call; }));
      }
    }
    value.inputs.append(writers_of(floats));
  });
}

at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;

}  // namespace

void start_observing() {
  using Scope = at::RecordScope;
  is_observing = true;
  ops::kernels::write_observer = see_own_kernel;
  if (callback != at::INVALID_CALLBACK_HANDLE) return;
  callback = at::addGlobalCallback(at::RecordFunctionCallback(start, end)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({Scope::FUNCTION, Scope::BACKWARD_FUNCTION, Scope::USER_SCOPE}));
}

void stop_observing(bool is_forked) {
  if (!is_observing.exchange(false)) return;
  // A thread in backward may have held torch's lock on the callbacks at the fork. So a child leaves ours, idle.
  if (!is_forked) at::removeCallback(std::exchange(callback, at::INVALID_CALLBACK_HANDLE));
  ops::kernels::write_observer = nullptr;
  thread.skipped_in_step.reset();
  forget_nodes();
  const std::lock_guard lock(runtime::fork_safe_mutex<Gradient>());
  gradients.clear();
  leaves.clear();
}

void set_observes_everywhere(bool everywhere) { observes_everywhere = everywhere; }

std::optional<int64_t> exchange_stepping(std::optional<int64_t> skipped_ops) {
  return std::exchange(thread.skipped_in_step, skipped_ops);
}

std::vector<Gradient> take_gradients(uint64_t owner) { return take_from(gradients, owner); }

std::vector<Tensor> take_leaves(uint64_t owner) {
  std::vector<Tensor> alive;
  for (const auto& [address, weak] : take_from(leaves, owner)) {
    if (auto leaf = weak.lock()) alive.emplace_back(std::move(leaf));
  }
  return alive;
}

bool is_in_function() { return thread.function != nullptr; }

Unobserved::Unobserved() : was_busy_(std::exchange(thread.is_busy, true)) {}
Unobserved::~Unobserved() { thread.is_busy = was_busy_; }

}  // namespace safeops::watch
