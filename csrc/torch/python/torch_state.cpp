// What the binding already knows of tensors, schemas and autograd, and the Python needs too.
#include "torch/guard/state.h"
#include "torch/python/bindings.h"

namespace safeops::python {
namespace {

// Not a transform's wrapper, nor a zero that forward mode made, nor a parameter that FSDP has freed.
bool has_memory(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().nbytes() > 0 && tensor.storage().data() != nullptr;
}

// As Schema in safeops/_ops/schemas.py, or None for an op that only TorchScript has.
py::object schema_of(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op) return py::none();
  py::list parameters;
  for (const c10::Argument& argument : op->schema().arguments()) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    const std::string type = (optional ? optional->getElementType() : argument.type())->annotation_str();
    parameters.append(py::make_tuple(argument.name(), type, optional != nullptr, argument.is_out()));
  }
  return py::make_tuple(c10::toString(op->schema()), parameters);
}

}  // namespace

void bind_torch_state(py::module_& module) {
  module.def("in_backward", &guard::in_backward);
  module.def("has_memory", &has_memory);
  module.def("schema_of", &schema_of);
}

}  // namespace safeops::python
