#include "torch/guard/state.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/slots.h"

namespace safeops::guard {
namespace {

std::atomic<int64_t> live_marks{0};

class GoneOn final : public torch::autograd::FunctionPostHook {
 public:
  using Variables = torch::autograd::variable_list;

  explicit GoneOn(std::function<at::Tensor()> is_bad) : is_bad_(std::move(is_bad)) { ++live_marks; }
  ~GoneOn() override { --live_marks; }

  Variables operator()(const Variables& gradients, const Variables&) override {
    if (!is_bad_ || gradients.size() < 2 || !gradients[1].defined()) return gradients;
    return {gradients[0], gradients[1].masked_fill(is_bad_(), 0)};
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

 private:
  std::function<at::Tensor()> is_bad_;
};

bool is_in_marked_node() {
  const auto node = torch::autograd::get_current_node();
  const auto is_mark = [](const auto& hook) { return dynamic_cast<const GoneOn*>(hook.get()) != nullptr; };
  return node && std::any_of(node->post_hooks().begin(), node->post_hooks().end(), is_mark);
}

}  // namespace

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool is_in_node(std::string_view name) {
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == name;
}

bool saved_tensors_are_hooked() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

bool is_recomputing() {
  return c10::GradMode::is_enabled() && (saved_tensors_are_hooked() || is_in_node("CheckpointFunctionBackward"));
}

void mark_as_gone_on(const at::Tensor& result, std::function<at::Tensor()> is_bad) {
  // A write to a view is recorded on its base.
  if (const auto& node = (result.is_view() ? result._base() : result).grad_fn()) {
    node->add_post_hook(std::make_unique<GoneOn>(std::move(is_bad)));
  }
}

Rerun rerun(bool would_raise) {
  if (!(state & kHasGoneOn) || !in_backward()) return Rerun::kNo;
  // A call that needs no gradient has no node to mark, and the first run of a reentrant checkpoint has none at all.
  const bool may_hold_bad_index =
      live_marks > 0 || (!would_raise && (state & kHasSurvived || runtime::may_hold_deferred_faults()));
  if (may_hold_bad_index && is_recomputing()) return Rerun::kRecomputation;
  return live_marks > 0 && is_in_marked_node() ? Rerun::kDerivative : Rerun::kNo;
}

}  // namespace safeops::guard
