#include "torch/backward_node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/headeronly/version.h>

#include "torch/spec.h"

namespace safeops::ops {

void announce_node([[maybe_unused]] const NodePointer& node) {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  torch::autograd::fire_node_creation_hooks(node);
#endif
}

NodePointer BackwardNode::make(const Primitive& primitive, const Arguments& arguments) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return NodePointer(new BackwardNode(primitive, arguments), torch::autograd::deleteNode);
#else
  return c10::make_intrusive<BackwardNode>(primitive, arguments);
#endif
}

BackwardNode::BackwardNode(const Primitive& primitive, const Arguments& arguments)
    : Node(torch::autograd::collect_next_edges(arguments.tensors)),
      derivative_{&primitive, decltype(Derivative::extras)(arguments.extras), arguments.indexing,
                  arguments.check.backward()},
      shape_(shape_of(arguments.tensors[0])) {
  CheckConfig& check = derivative_.check;
  if (check.value_name && !check.location.json) {  // backward can fault, and by then the stack will say nothing
    check.location.json = runtime::host().locate({}, shape_.empty() ? 0 : shape_[0].maybe_as_int());
  }
}

void BackwardNode::keep(at::TensorList tensors, const Tensor& output) {
  saved_.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.is_same(output)) output_among_saved_ = saved_.size();
    saved_.emplace_back(tensor, tensor.is_same(output));
  }
}

void BackwardNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
}

BackwardNode::Needed BackwardNode::needed() const {
  Needed needed;
  for (size_t i = 0; i < num_outputs(); ++i) needed.push_back(task_should_compute_output(i));
  return needed;
}

Tensors BackwardNode::unpack() {
  Tensors tensors;
  for (const torch::autograd::SavedVariable& variable : saved_) tensors.push_back(variable.unpack(getptr()));
  return tensors;
}

BackwardNode::Variables BackwardNode::Derivative::operator()(const Tensor& grad, const Needed& needed,
                                                             at::TensorList saved, ShapeRef shape) const {
  Tensors grads(needed.size());
  if (grad.defined()) {
    runtime::with_one_wait(
        [&] { grads = primitive->backward(grad, needed, {{saved, extras, indexing, check}, shape}); });
  }
  return {std::make_move_iterator(grads.begin()), std::make_move_iterator(grads.end())};
}

BackwardNode::Variables BackwardNode::apply(Variables&& grads) {
  const runtime::InScopeOfForward in_scope(scope_);
  const std::lock_guard lock(mutex_);
  return derivative_(grads[0], needed(), unpack(), shape_);
}

void BackwardNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  args.collect(name() + encode(derivative_.indexing, derivative_.check));
  for (const IValue& extra : derivative_.extras) args.collect(c10::str(extra));
  args.collect(ShapeRef(shape_));
  for (size_t i = 0; i < saved_.size(); ++i) args.collect(saved_[i], i == output_among_saved_);
}

BackwardNode::Variables BackwardNode::apply_with_saved(const Variables& grads,
                                                       torch::dynamo::autograd::SwapSavedVariables& swap) {
  namespace compiled = torch::dynamo::autograd;
  swap.before(shape_);
  swap.before(saved_);
  const Tensors tensors = unpack();
  std::vector<IValue> inputs(tensors.begin(), tensors.end());
  inputs.insert(inputs.end(), shape_.begin(), shape_.end());
  std::vector<at::TypePtr> types(tensors.size(), at::TensorType::get());
  types.resize(inputs.size(), at::SymIntType::get());

  const auto function = [derivative = derivative_, needed = needed(), count = tensors.size()](
                            const Variables& traced_grads, const std::vector<IValue>& values) {
    Tensors saved;
    Shape shape;
    for (const IValue& value : values) {
      saved.size() < count ? saved.push_back(value.toTensor()) : shape.push_back(value.toSymInt());
    }
    return derivative(traced_grads[0], needed, saved, shape);
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string bound = compiler->bind_function(swap.get_py_compiler(), name(), function, std::move(types),
                                                    /*is_custom_function=*/true, /*is_traceable=*/true);
  using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
  Variables results =
      compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads, inputs,
                              compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
  swap.after(shape_);
  swap.after(saved_);
  return results;
}

}  // namespace safeops::ops
