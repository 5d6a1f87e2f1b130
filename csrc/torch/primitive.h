// Note [Primitives]
//
// Public ops are made of stock ops and of a few primitives, which are what a compiled graph holds. A primitive is
// a functional dispatcher op with a derivative. Its fake and vmap rules are in safeops/_ops/primitives.py.
//
// On plain tensors it skips the dispatcher, and so need not put its Spec into a string. Both ways build the same
// autograd node and set the same tangent, as torch's generated code does: torch.func refuses a
// torch::autograd::Function.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

using c10::IValue;
using Tensors = c10::SmallVector<Tensor, 4>;

// In the order of the schema.
struct Arguments {
  at::TensorList tensors;
  c10::ArrayRef<IValue> extras;
  const Indexing& indexing;
  const CheckConfig& check;
};

// What a derivative works from: the same, with only the tensors that were saved.
struct Saved : Arguments {
  ShapeRef shape;  // of the first argument
};

class Primitive {
 public:
  // `schema` lists the tensors and then the extras.
  Primitive(const char* name, const char* node_name, const char* schema);
  // Only a derivative, for a result that the caller computes. It has no op, and so can never be in a graph.
  explicit Primitive(const char* node_name) : node_name_(node_name) {}
  virtual ~Primitive() = default;

  Tensor operator()(const Arguments& arguments) const;
  // For plain tensors. Gives the history of this op to the fresh tensor that `run` returns, however it was computed.
  Tensor differentiate(const Arguments& arguments, c10::function_ref<Tensor()> run) const;
  // Gives the first tensor the history of this op, which `mutate` applies to it in place. It must not save its output.
  void differentiate_in_place(const Arguments& arguments, c10::function_ref<void()> mutate) const;

  virtual Tensor compute(const Arguments& arguments) const;
  // No more than stock saves: autograd refuses to go on if one of these is changed. By default, the index.
  virtual Tensors save(const Arguments& arguments, const Tensor& output, bool is_for_tangent) const;
  // One gradient for each tensor.
  virtual Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const;
  virtual Tensor tangent(at::TensorList tangents, const Saved& saved) const;

  const char* node_name() const { return node_name_; }

 private:
  class Kernel;

  [[noreturn]] void refuse(const char* what) const;

  const char* node_name_;
  size_t tensor_count_ = 0;
  std::optional<c10::OperatorHandle> op_;
};

// An enum as the string that a schema holds, and back.
template <class Choice, size_t kCount>
const IValue& choice_as_extra(const std::string_view (&names)[kCount], Choice choice) {
  static const auto* const extras = new std::vector<IValue>(names, names + kCount);
  return extras->at(static_cast<size_t>(choice));
}

template <class Choice, size_t kCount>
Choice choice_from_extra(const std::string_view (&names)[kCount], const IValue& extra) {
  const auto found = std::find(names, names + kCount, extra.toStringView());
  require(found != names + kCount, "no such action");
  return static_cast<Choice>(found - names);
}

}  // namespace safeops::ops
