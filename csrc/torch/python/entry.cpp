// The way in from a public function: its arguments, in the order of its op's schema, go straight to the dispatcher.
//
// This takes only the everyday types, and so costs far less than `torch.ops`. Any other call (a subclass, a proxy,
// a NumPy number, a mistake) goes to a Python function, which is also what Dynamo traces.
#include <torch/csrc/autograd/python_variable.h>

#include "torch/python/bindings.h"
#include "torch/registration.h"

namespace safeops::python {
namespace {

// Dropping the last C++ reference to a tensor takes the GIL. These outlive the part of a call that runs without it.
using HeldTensors = c10::SmallVector<at::Tensor, 8>;

class Parameter {
 public:
  explicit Parameter(const c10::Argument& argument) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    is_optional_ = optional != nullptr;
    kind_ = (optional ? optional->getElementType() : argument.type())->kind();
    if (argument.name() == "on_fault") choices_ = runtime::kOnFaultChoices;
    if (argument.name() == "finite") choices_ = runtime::kFiniteNames;
  }

  // False if the value is not of an everyday type.
  bool push(PyObject* value, torch::jit::Stack& stack, HeldTensors& held) {
    const auto push = [&](auto&& converted) {
      return stack.emplace_back(std::forward<decltype(converted)>(converted)), true;
    };
    if (value == Py_None) return is_optional_ && push(c10::IValue());
    switch (kind_) {
      case c10::TypeKind::TensorType:
        return THPVariable_CheckExact(value) && push(held.emplace_back(THPVariable_Unpack(value)));
      case c10::TypeKind::ListType: return push_indices(value, stack, held);
      case c10::TypeKind::BoolType: return PyBool_Check(value) && push(value == Py_True);
      case c10::TypeKind::StringType: return (value == last_text_.ptr() || remember_text(value)) && push(last_string_);
      default: break;
    }
    if (PyFloat_CheckExact(value)) return kind_ != c10::TypeKind::IntType && push(PyFloat_AS_DOUBLE(value));
    if (PyBool_Check(value)) return kind_ == c10::TypeKind::NumberType && push(value == Py_True);
    if (!PyLong_CheckExact(value)) return false;
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) return kind_ == c10::TypeKind::FloatType ? push(static_cast<double>(integer)) : push(integer);
    if (kind_ != c10::TypeKind::NumberType) return false;
    const uint64_t large = PyLong_AsUnsignedLongLong(value);
    return PyErr_Occurred() ? (PyErr_Clear(), false) : push(c10::Scalar(large));
  }

 private:
  static bool push_indices(PyObject* sequence, torch::jit::Stack& stack, HeldTensors& held) {
    if (!PyTuple_CheckExact(sequence) && !PyList_CheckExact(sequence)) return false;
    c10::List<at::Tensor> indices;
    indices.reserve(PySequence_Fast_GET_SIZE(sequence));
    for (PyObject* index : c10::ArrayRef(PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence))) {
      if (!THPVariable_CheckExact(index)) return false;
      indices.push_back(held.emplace_back(THPVariable_Unpack(index)));
    }
    stack.emplace_back(std::move(indices));
    return true;
  }

  // A loop passes the same string each time.
  bool remember_text(PyObject* value) {
    if (!PyUnicode_CheckExact(value)) return false;
    std::string text = to_utf8(value);
    if (!choices_.empty() && std::find(choices_.begin(), choices_.end(), text) == choices_.end()) return false;
    last_string_ = std::move(text);
    last_text_ = py::reinterpret_borrow<py::object>(value);
    return true;
  }

  c10::TypeKind kind_;
  bool is_optional_;
  c10::ArrayRef<std::string_view> choices_;
  py::object last_text_;
  c10::IValue last_string_;
};

class Entry {
 public:
  Entry(std::string name, py::object otherwise)
      : name_(std::move(name)),
        op_(*c10::Dispatcher::singleton().findSchema({"safeops::" + name_, "checked"})),
        op_with_out_(c10::Dispatcher::singleton().findSchema({"safeops::" + name_, "checked_out"})),
        otherwise_(std::move(otherwise)),
        definition_{name_.c_str(), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&call)), METH_FASTCALL,
                    nullptr} {
    for (const c10::Argument& argument : op_with_out_.value_or(op_).schema().arguments()) {
      if (argument.name() != "call_site") parameters_.emplace_back(argument);
    }
  }

  py::object as_function() {
    return py::reinterpret_steal<py::object>(PyCFunction_New(&definition_, py::capsule(this).ptr()));
  }

 private:
  static PyObject* call(PyObject* capsule, PyObject* const* values, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    return static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr))->run({values, static_cast<size_t>(count)});
    END_HANDLE_TH_ERRORS
  }

  PyObject* run(c10::ArrayRef<PyObject*> values) {
    TORCH_CHECK_TYPE(values.size() == parameters_.size(), name_, "() takes ", parameters_.size(), " arguments");
    const size_t before_out = values.size() - op_with_out_.has_value();
    const bool has_out = op_with_out_ && values.back() != Py_None;
    HeldTensors held;
    torch::jit::Stack stack;
    stack.reserve(values.size() + 1);
    // Under torch.export even a call on constants needs its call site noted.
    bool is_everyday = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
    for (size_t i = 0; is_everyday && i < before_out; ++i) is_everyday = parameters_[i].push(values[i], stack, held);
    stack.emplace_back();  // the call site, which only a compiler has to note
    if (!is_everyday || (has_out && !parameters_.back().push(values.back(), stack, held))) {
      return PyObject_Vectorcall(otherwise_.ptr(), values.data(), values.size(), nullptr);
    }
    {
      const WithoutGil released;
      (has_out ? *op_with_out_ : op_).callBoxed(stack);
    }
    if (stack.empty()) Py_RETURN_NONE;
    if (stack.size() == 1) return THPVariable_Wrap(std::move(stack[0]).toTensor());
    return py::make_tuple(stack[0].toTensor(), stack[1].toTensor()).release().ptr();
  }

  std::string name_;
  c10::OperatorHandle op_;
  std::optional<c10::OperatorHandle> op_with_out_;
  py::object otherwise_;
  PyMethodDef definition_;
  std::vector<Parameter> parameters_;
};

}  // namespace

void bind_entries(py::module_& module) {
  py::list names;
  for (const auto& named : ops::public_ops()) names.append(named.first);
  module.attr("PUBLIC_OPS") = py::tuple(names);
  // Never freed, like the op itself.
  module.def("entry", [](std::string name, py::object otherwise) {
    return (new Entry(std::move(name), std::move(otherwise)))->as_function();
  });
}

}  // namespace safeops::python
