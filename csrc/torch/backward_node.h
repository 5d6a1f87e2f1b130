// The autograd node of every primitive.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "torch/primitive.h"

namespace safeops::ops {

// A shared_ptr or an intrusive_ptr, depending on torch's version.
using NodePointer = decltype(torch::autograd::Edge::function);

// Runs the hooks of torch.autograd.graph.node_creation_hook, which torch leaves to whoever attaches a node.
void announce_node(const NodePointer& node);

class BackwardNode final : public torch::autograd::Node {
 public:
  using Variables = torch::autograd::variable_list;

  static NodePointer make(const Primitive& primitive, const Arguments& arguments);
  BackwardNode(const Primitive& primitive, const Arguments& arguments);

  // Once `output` has its history and its tangent.
  void keep(at::TensorList tensors, const Tensor& output);

  std::string name() const override { return derivative_.primitive->node_name(); }
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  Variables apply_with_saved(const Variables& grads, torch::dynamo::autograd::SwapSavedVariables& swap) override;

 private:
  using Needed = c10::SmallVector<bool, 4>;

  // Everything but tensors and sizes, which compiled autograd makes the inputs of its graph.
  struct Derivative {
    const Primitive* primitive;
    c10::SmallVector<IValue, 5> extras;
    Indexing indexing;
    CheckConfig check;

    Variables operator()(const Tensor& grad, const Needed& needed, at::TensorList saved, ShapeRef shape) const;
  };

  Variables apply(Variables&& grads) override;
  Needed needed() const;
  Tensors unpack();

  Derivative derivative_;
  runtime::ScopePtr scope_ = runtime::owned_scope();
  Shape shape_;
  std::vector<torch::autograd::SavedVariable> saved_;
  std::optional<size_t> output_among_saved_;
};

}  // namespace safeops::ops
