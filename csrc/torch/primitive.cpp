#include "torch/primitive.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "torch/backward_node.h"
#include "torch/kernels.h"
#include "torch/registration.h"
#include "torch/running_call.h"
#include "torch/spec.h"
#include "torch/tracking.h"

namespace safeops::ops {

// Serves the primitive at the backend's dispatch key, or at autograd's.
class Primitive::Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const Primitive& primitive, bool is_autograd) : primitive_(primitive), is_autograd_(is_autograd) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size(), tensor_count = primitive_.tensor_count_;
    torch::jit::Stack values = torch::jit::pop(*stack, count);
    Tensors tensors;
    for (size_t i = 0; i < tensor_count; ++i) tensors.push_back(values[i].toTensor());
    const Spec spec = decode(values.back().toStringRef());
    const Arguments arguments{tensors, c10::ArrayRef(values).slice(tensor_count, count - tensor_count - 1),
                              spec.indexing, spec.check};
    Tensor output;
    if (is_autograd_) {
      output = primitive_.differentiate(arguments, [&] {
        torch::jit::Stack below = values;
        op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &below);
        return std::move(below.back()).toTensor();
      });
    } else {
      for (const Tensor& tensor : tensors) kernels::require_dense(tensor);
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const RunningCall running(op.schema(), values);
      runtime::with_one_wait([&] { output = primitive_.compute(arguments); });
    }
    stack->emplace_back(std::move(output));
  }

 private:
  const Primitive& primitive_;
  bool is_autograd_;
};

Primitive::Primitive(const char* name, const char* node_name, const char* schema) : node_name_(node_name) {
  op_ = define_op(c10::str(name, "(", schema, ", str spec) -> Tensor"));
  for (const c10::Argument& argument : op_->schema().arguments()) {
    tensor_count_ += argument.type()->kind() == c10::TypeKind::TensorType;
  }
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Autograd}) {
    auto kernel = std::make_unique<Kernel>(*this, key == c10::DispatchKey::Autograd);
    implement_op(*op_, key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

Tensor Primitive::operator()(const Arguments& arguments) const {
  const runtime::Options& options = arguments.check.options;
  if (are_plain(arguments.tensors) && options.on_fault && options.finite) {
    return differentiate(arguments, [&] { return compute(arguments); });
  }
  torch::jit::Stack stack(arguments.tensors.begin(), arguments.tensors.end());
  stack.insert(stack.end(), arguments.extras.begin(), arguments.extras.end());
  stack.emplace_back(encode(arguments.indexing, arguments.check));
  op_->callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

Tensor Primitive::differentiate(const Arguments& arguments, c10::function_ref<Tensor()> run) const {
  Tensor output;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    output = run();
  }
  if (!torch::autograd::isDifferentiableType(output.scalar_type())) return output;
  const NodePointer node = need_grad(arguments.tensors) ? BackwardNode::make(*this, arguments) : NodePointer();
  if (node) torch::autograd::set_history(output, node);
  if (have_tangents(arguments.tensors)) {
    Tensors tangents, primals;
    for (const Tensor& tensor : arguments.tensors) {
      const bool is_dual = has_tangent(tensor), is_index = !torch::autograd::isDifferentiableType(tensor.scalar_type());
      primals.push_back(is_dual ? tensor._fw_primal(0) : tensor);
      tangents.push_back(is_dual ? tensor._fw_grad(0) : is_index ? Tensor() : at::zeros_like(tensor));
    }
    const CheckConfig silent = arguments.check.silent();
    const Tensors saved = save({primals, arguments.extras, arguments.indexing, silent}, output, true);
    const Saved from{{saved, arguments.extras, arguments.indexing, silent}, arguments.tensors[0].sym_sizes()};
    output._set_fw_grad(tangent(tangents, from), 0, false);
  }
  if (!node) return output;
  static_cast<BackwardNode&>(*node).keep(save(arguments, output, false), output);
  announce_node(node);
  return output;
}

void Primitive::differentiate_in_place(const Arguments& arguments, c10::function_ref<void()> mutate) const {
  const Tensor& target = arguments.tensors[0];
  torch::autograd::check_inplace(target, true);
  const NodePointer node = BackwardNode::make(*this, arguments);
  static_cast<BackwardNode&>(*node).keep(save(arguments, {}, false), {});  // first, since saving can fail
  mutate();
  torch::autograd::rebase_history(target, node);
  announce_node((target.is_view() ? target._base() : target).grad_fn());  // a write to a view is recorded on its base
}

Tensors Primitive::save(const Arguments& arguments, const Tensor&, bool) const {
  return arguments.tensors.size() > 1 ? Tensors{arguments.tensors[1]} : Tensors{};
}

Tensor Primitive::compute(const Arguments&) const { refuse("kernel"); }

Tensors Primitive::backward(const Tensor&, c10::ArrayRef<bool>, const Saved&) const { refuse("gradient"); }

Tensor Primitive::tangent(at::TensorList, const Saved&) const { refuse("tangent"); }

void Primitive::refuse(const char* what) const {
  C10_THROW_ERROR(NotImplementedError, c10::str(op_ ? op_->schema().name() : node_name_, " has no ", what));
}

}  // namespace safeops::ops
