// Python's handle on the tape of watch(). safeops/_watch/tape.py names the fields of what it returns.
#include <torch/csrc/DynamicTypes.h>

#include "torch/python/bindings.h"
#include "torch/spec.h"
#include "torch/watch/observer.h"
#include "torch/watch/running_op.h"

namespace safeops::python {
namespace {

using namespace watch;

using Values = std::vector<std::optional<ValuePtr>>;  // pybind11 is slow to take None for a pointer

py::handle watched_location, watched_module_call;

py::object as_python(const WatchedCallPtr& call) {
  if (!call) return py::none();
  constexpr const char* kKinds[] = {"op", "function", "unwritten", "collective"};
  return py::make_tuple(call->op.view(), kKinds[call->kind], py::bytes(call->location.view()),
                        call->node ? py::object(py::str(call->node_name)) : py::none(),
                        py::tuple(py::cast(at::IntArrayRef(call->input_shape).vec())), call->sequence_number);
}

py::tuple as_python(const Description& tensor) {
  return py::make_tuple(py::tuple(py::cast(at::IntArrayRef(tensor.shape).vec())),
                        py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(tensor.dtype))), tensor.device,
                        reinterpret_cast<uintptr_t>(tensor.region.storage), tensor.region.begin, tensor.region.end);
}

py::object as_python(const BirthPtr& birth) {
  if (!birth) return py::none();
  return py::make_tuple(as_python(birth->call), birth->is_foreign, birth->is_constant(), static_cast<int>(birth->kind),
                        as_python(birth->tensor), birth->count, birth->position, py::tuple(py::cast(birth->operands)),
                        as_python(birth->infinity), as_python(birth->forward), birth->is_second_derivative);
}

// For each kind that it holds: that kind, the count, the first position, the element's parts if complex, the birth
// and its rival.
py::list records_of(const Value& value) {
  py::list records;
  for (int kind = 0; value.is_resolved && kind < kNonFiniteKinds; ++kind) {
    const Census::Kind& found = value.census.kinds[kind];
    if (found.count == 0) continue;
    const bool is_complex = at::isComplexType(value.tensor.dtype);
    records.append(
        py::make_tuple(kind, found.count, found.first(),
                       is_complex ? py::object(py::make_tuple(found.operand(0), found.operand(1))) : py::none(),
                       as_python(value.births[kind]), as_python(kind == kNan ? value.rival : nullptr)));
  }
  return records;
}

ValuePtr look_at(const Tensor& tensor, bool distrusts_host) {
  const Unobserved unobserved;
  const Tensor floats = floats_of(tensor);
  return floats.defined() ? look(floats, {true, distrusts_host}, [] { return call_here({}, WatchedCall::kOp); })
                          : nullptr;
}

// Null unless the tape says that it may be bad, so that memory which nothing writes to is not read again and again.
ValuePtr look_if_written(const Tensor& tensor) {
  const Unobserved unobserved;
  const Tensor floats = floats_of(tensor);
  if (!floats.defined()) return nullptr;
  const auto writers = writers_of(floats);
  return std::all_of(writers.begin(), writers.end(), std::logical_not()) ? nullptr : look_at(tensor, false);
}

// Each of `written` has been updated from its own in each list of `inputs`.
std::vector<ValuePtr> record_step(const std::string& op, const std::vector<Tensor>& written,
                                  const std::vector<Values>& inputs) {
  const Unobserved unobserved;
  std::vector<ValuePtr> values;
  WatchedCallPtr call;
  for (size_t i = 0; i < written.size(); ++i) {
    const Tensor floats = floats_of(written[i]);
    values.push_back(!floats.defined() ? nullptr : record(floats, {}, [&](Value& value) {
      value.call = call = call ? call : call_here(Text(op), WatchedCall::kOp);
      for (const Values& each : inputs) value.inputs.push_back(each.at(i).value_or(nullptr));
    }));
  }
  return values;
}

}  // namespace

void bind_watch(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  py::class_<Value, ValuePtr>(module, "Value", py::module_local())
      .def("is_clean", &Value::is_clean)
      .def("is_resolved", [](const Value& value) { return value.is_resolved.load(); })
      .def("tensor", [](const Value& value) { return as_python(value.tensor); })
      .def("records", &records_of);
  module.def("start_observing", [](py::object location, py::object module_call) {
    if (!watched_location) watched_location = location.release(), watched_module_call = module_call.release();
    start_observing();
  });
  module.def(
      "stop_observing", [](bool is_forked) { stop_observing(is_forked), clear_tape(is_forked); },
      py::arg("is_forked") = false);
  module.def("set_observes_everywhere", &set_observes_everywhere);
  module.def("take_leaves", &take_leaves);
  module.def("take_last_tested", [](uint64_t owner) { return exchange_last_tested(owner, nullptr); }, without_gil);
  module.def("region_of", [](const Tensor& tensor) {
    const Region region(tensor);
    return std::tuple(reinterpret_cast<uintptr_t>(region.storage), region.begin, region.end);
  });
  module.def("is_in_function", &is_in_function);
  module.def("look", &look_at, py::arg("tensor"), py::arg("distrusts_host") = false, without_gil);
  module.def(
      "look_at_each",
      [](const std::vector<std::optional<Tensor>>& tensors) {
        std::vector<ValuePtr> values;
        for (const auto& tensor : tensors) values.push_back(tensor ? look_at(*tensor, false) : nullptr);
        return values;
      },
      without_gil);
  module.def("look_if_written", &look_if_written, without_gil);
  module.def("record_step", &record_step, without_gil);
  module.def("exchange_stepping", &exchange_stepping);
  module.def("take_gradients", [](uint64_t owner) {
    py::list taken;
    for (const Gradient& gradient : take_gradients(owner))
      taken.append(py::make_tuple(gradient.value, as_python(gradient.leaf)));
    return taken;
  });
  module.def("settle_tape", &settle, without_gil);
  module.def("set_census_slots", &set_census_slots, py::arg("slots") = kCensusSlots);
}

}  // namespace safeops::python

namespace safeops::ops::interpreter {

bool knows_this_thread() { return Py_IsInitialized() && PyGILState_GetThisThreadState() != nullptr; }

// Torch drops what a RecordFunction callback throws, so an interrupt is made to arrive again.
Text location_of_watched_call() {
  namespace py = pybind11;
  if (!knows_this_thread()) return {};
  const python::WithGil gil;
  if (PyEval_GetFrame() == nullptr) return {};
  try {
    return python::parking_at_exit(
        [] { return python::locate_with_cache(python::watched_location, python::watched_module_call, {}, -1); });
  } catch (py::error_already_set& error) {
    error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt() : error.discard_as_unraisable("safeops.watch");
  }
  return {};
}

}  // namespace safeops::ops::interpreter
