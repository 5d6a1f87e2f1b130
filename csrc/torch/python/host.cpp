// The way up: the runtime's questions and faults, put to safeops/_faults/host.py.
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>

#include "runtime/slots.h"
#include "torch/python/bindings.h"
#include "torch/running_call.h"
#include "torch/spec.h"

namespace safeops::python {
namespace {

// Throws Python's current exception as the type that autograd's engine carries from one thread to another.
[[noreturn]] void throw_current_exception() {
  python_error error;
  error.persist();
  throw std::move(error);
}

template <class Body>
auto with_gil(const Body& body) {
  const WithGil gil;
  try {
    return parking_at_exit(body);
  } catch (py::error_already_set& error) {
    error.restore();
  }
  throw_current_exception();
}

py::tuple report_to_python(const runtime::Report& report) {
  return py::make_tuple(to_python(report.fault), to_python(report.destination), py::bytes(report.site),
                        py::bytes(report.operands));
}

py::module_ seen_by_python() { return py::module_::import("safeops._guard.seen_by_python"); }

class PythonHost final : public runtime::Host {
 public:
  explicit PythonHost(const py::object& module) : module_(module), module_call_(module.attr("MODULE_CALL")) {}

  runtime::Deferral prepare_to_defer() override {
    if (const int known = deferral_; known != kUnknown) return static_cast<runtime::Deferral>(known);
    return with_gil([&] {
      const auto [deferral, is_final] = module_.attr("prepare_to_defer")().cast<std::pair<int, bool>>();
      if (is_final) deferral_ = deferral;
      return static_cast<runtime::Deferral>(deferral);
    });
  }

  void forget_deferral() { deferral_ = kUnknown; }

  Text locate(const Text& traced, std::optional<int64_t> table_size) override {
    return with_gil([&] {
      if (table_size) return locate_with_cache(locate_, module_call_, traced, *table_size);
      return to_text(py::tuple(locate_(py::bytes(traced.view())))[0]);
    });
  }

  runtime::ScopePtr current_scope() override { return python::current_scope(); }

  // Python returns the exception and does not raise it, which keeps its own frames out of the traceback.
  void deliver(const runtime::Report& report) override {
    with_gil([&] {
      const py::object error = module_.attr("deliver")(report_to_python(report), ops::RunningCall::tensors());
      if (error.is_none()) return;
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      throw_current_exception();
    });
  }

  void collect_flagged() override {
    with_gil([&] { module_.attr("collect_flagged")(); });
  }

 private:
  static constexpr int kUnknown = -1;

  py::object module_, module_call_;
  py::object locate_ = module_.attr("locate");
  std::atomic<int> deferral_{kUnknown};
};

// The faults go into the caller's list: they exist nowhere else, and a result is dropped if a KeyboardInterrupt is
// due or a later device fails.
bool drain(bool only_flagged, py::list into) {
  std::vector<runtime::Report> reports;
  std::exception_ptr failure;
  bool is_done = false;
  {
    const WithoutGil released;
    try {
      is_done = runtime::drain(only_flagged, reports);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  for (const runtime::Report& report : reports) into.append(report_to_python(report));
  if (failure) std::rethrow_exception(failure);
  return is_done;
}

// Selective checkpointing, for one, needs both of its runs to make the same calls. Python's own guards would not do:
// an interrupt can leave one alive, and it then restores this call's dispatch keys at some later time.
py::object call_unseen_by_modes(const py::function& function) {
  using Key = c10::DispatchKey;
  using TorchFunction = at::impl::PythonTorchFunctionTLS;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(
      c10::python_ks | c10::DispatchKeySet({Key::FuncTorchDynamicLayerFrontMode, Key::FuncTorchDynamicLayerBackMode,
                                            Key::FuncTorchVmapMode, Key::Functionalize, Key::PreDispatch}));
  const auto restore =
      c10::make_scope_exit([state = TorchFunction::get_disabled_state()] { TorchFunction::set_disabled_state(state); });
  TorchFunction::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  return function();
}

}  // namespace

py::tuple to_python(const Fault& fault) {
  const FaultRecord& tally = fault.tally;
  const py::bytes value(reinterpret_cast<const char*>(&tally.first.value), sizeof(Bits));
  return py::make_tuple(static_cast<int>(fault.kind), tally.first.position, tally.first.index, value, tally.count,
                        tally.lowest, tally.highest, fault.sequence_number, fault.repeats);
}

py::object to_python(const runtime::Destination& destination) {
  constexpr const char* kNames[] = {"defer", "warn", "collect", "raise"};
  return py::make_tuple(kNames[destination.kind], destination.collect_depth, destination.scope);
}

void bind_host(py::module_& module) {
  module.def("use_host", [](const py::object& host) { runtime::use_host(*new PythonHost(host)); });
  module.def("forget_deferral", [] { static_cast<PythonHost&>(runtime::host()).forget_deferral(); });
  module.def("drain", &drain, py::arg("only_flagged"), py::arg("into"));
  module.def("is_any_device_flagged", &runtime::is_any_device_flagged);
  module.def("sequence_number", &runtime::sequence_number);
  module.def("call_unseen_by_modes", &call_unseen_by_modes);
  module.def("has_graphs", &runtime::has_graphs);
  module.def("may_hold_deferred_faults", &runtime::may_hold_deferred_faults);
  module.def("set_may_hold_deferred_faults", &runtime::set_may_hold_deferred_faults);
  module.def("remembered_contexts", &runtime::remembered_contexts);
  module.def("remembered_scopes", &runtime::remembered_scopes);
  const runtime::SlotLimits limits;
  module.def(
      "reset_slots",
      [](int slots, size_t contexts) { runtime::reset_slots({std::min(slots, kDeferredSlots), contexts}); },
      py::arg("slots") = limits.slots, py::arg("contexts") = limits.contexts);

  module.attr("BAD_OFFSET") = int{kBadOffset};
  module.attr("BAD_INDEX") = int{kBadIndex};
  module.attr("BAD_VALUE") = int{kBadValue};
  module.attr("BAD_SCALE") = int{kBadScale};
  module.attr("DEFER_NEVER") = static_cast<int>(runtime::Deferral::kNever);
  module.attr("DEFER_TO_BLOCKS") = static_cast<int>(runtime::Deferral::kToBlocks);
  module.attr("DEFER_ALLOWED") = static_cast<int>(runtime::Deferral::kAllowed);
}

}  // namespace safeops::python

namespace safeops::ops::interpreter {

Spec parse_spec(const std::string& text) {
  namespace py = pybind11;
  return python::with_gil([&] {
    const py::module_ json = py::module_::import("json");
    const py::list parts = json.attr("loads")(py::bytes(text));
    const py::dict indexing = parts[0], check = parts[1];
    const auto integer = [&](const char* name) { return indexing[name].cast<int64_t>(); };
    const auto axes = [&](const char* name) { return indexing[name].cast<std::string>(); };
    const auto option = [&](const char* name) { return check[name].cast<std::optional<std::string>>(); };
    const py::object location = check["place"];
    return Spec{
        {integer("dim"), integer("batch_dims"), integer("skipped"), axes("index_axes"), axes("table_axes"),
         axes("dense_axes"), indexing["wraps"].cast<bool>(), integer("span")},
        {python::to_text(check["op"]), python::to_text(check["index_name"]), python::to_text(check["value_name"]),
         parse_options(option("on_fault"), option("finite")), option("phase") == "backward",
         location.is_none()
             ? runtime::Location{}
             : runtime::Location{python::to_text(json.attr("dumps")(location)), py::list(location)[3].cast<bool>()}}};
  });
}

Tensor without_transforms(const Tensor& tensor) {
  return python::with_gil([&] { return python::seen_by_python().attr("without_transforms")(tensor).cast<Tensor>(); });
}

Tensor index_into_shards(const Tensor& index, const Tensor& table, int64_t dim) {
  return python::with_gil([&] {
    const auto local = python::seen_by_python().attr("index_into_shards")(index, table, dim);
    return local.cast<std::optional<Tensor>>().value_or(Tensor());
  });
}

std::pair<Text, Tensor> running_lookup(const Tensor& ids) {
  return python::with_gil([&] {
    const pybind11::tuple answer = python::seen_by_python().attr("running_lookup")(ids);
    return std::pair(python::to_text(answer[0]), answer[1].cast<Tensor>());
  });
}

void quoting_stock(const std::string& op, c10::function_ref<void()> intercept, c10::function_ref<void()> stock) {
  namespace py = pybind11;
  try {
    intercept();
  } catch (python_error& thrown) {
    python::with_gil([&] {
      thrown.restore();
      const py::error_already_set caught;
      if (caught.trace()) PyException_SetTraceback(caught.value().ptr(), caught.trace().ptr());
      const py::cpp_function run_stock([&] { stock(); }, py::call_guard<python::WithoutGil>());
      const py::object quoted = py::module_::import("safeops._guard.stock_errors").attr("quoted");
      const py::object error = quoted(caught.value(), op, run_stock);
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      python::throw_current_exception();
    });
  }
}

void throw_assertion_error(const std::string& message) {
  const python::WithGil gil;
  PyErr_SetString(PyExc_AssertionError, message.c_str());
  python::throw_current_exception();
}

}  // namespace safeops::ops::interpreter
