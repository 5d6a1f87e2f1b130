// Where Python keeps the current scope. See Note [Scopes].
#include <c10/util/ThreadLocalDebugInfo.h>

#include "runtime/slots.h"
#include "torch/guard/entries.h"
#include "torch/guard/state.h"
#include "torch/python/bindings.h"
#include "torch/spec.h"

namespace safeops::python {
namespace {

using runtime::Scope;
using runtime::ScopePtr;

PyObject* scope_variable = nullptr;
int guarding_scopes = 0;  // under the GIL

// The variable's value, kept so that an op needs no GIL. Python counts each switch of context on a thread.
struct KnownScope {
  uint64_t thread = 0, switches = 0;
  ScopePtr scope;
};
thread_local KnownScope known_scope;

ScopePtr scope_in_context() {
  const PyThreadState* const thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (thread == nullptr || thread->context == nullptr) return nullptr;
  if (known_scope.thread != thread->id || known_scope.switches != thread->context_ver) {
    const WithGil gil;
    PyObject* found = nullptr;
    if (PyContextVar_Get(scope_variable, Py_None, &found) < 0) throw py::error_already_set();
    const auto value = py::reinterpret_steal<py::object>(found);
    known_scope = {thread->id, thread->context_ver, value.is_none() ? nullptr : value.cast<std::shared_ptr<Scope>>()};
  }
  return known_scope.scope;
}

void make_current(const py::object& scope) {
  known_scope = {};
  if (!py::reinterpret_steal<py::object>(PyContextVar_Set(scope_variable, scope.ptr()))) throw py::error_already_set();
}

// Autograd's threads run under the debug info of whoever called backward.
struct CarriedScope final : c10::DebugInfoBase {
  explicit CarriedScope(ScopePtr its_scope) : scope(std::move(its_scope)) {}

  ScopePtr scope;
};

// An enum in older releases of torch, and the address of a name in newer ones.
template <class Kind = c10::DebugInfoKind>
Kind carried_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>(0xA5);
  } else {
    static constexpr std::string_view kName = "SAFEOPS_SCOPE";
    return Kind(&kName);
  }
}

py::object call_carrying_scope(const py::function& function) {
  ScopePtr scope = runtime::current_scope();
  if (!scope) return function();
  const c10::DebugInfoGuard carrying(carried_kind(), std::make_shared<CarriedScope>(std::move(scope)));
  return function();
}

// Each thread and each task runs in an object of its own, which Python has no way to name.
py::object running_context() {
  if (!py::reinterpret_steal<py::object>(PyContext_CopyCurrent())) throw py::error_already_set();  // makes the first
  return py::reinterpret_borrow<py::object>(PyThreadState_Get()->context);
}

std::shared_ptr<Scope> new_scope(std::optional<std::shared_ptr<Scope>> parent, uint64_t id, uint64_t owner,
                                 uint64_t task, std::optional<std::string_view> on_fault,
                                 std::optional<std::string_view> finite, bool guards, bool watches, bool collects) {
  return std::shared_ptr<Scope>(new Scope{runtime::open_scopes_from(parent.value_or(nullptr)), id, owner, task,
                                          ops::parse_options(on_fault, finite), guards, watches, collects});
}

void set_open(Scope& scope, bool is_open) {
  if (scope.is_open == is_open) return;
  if (scope.guards && is_open) guard::install();
  is_open ? runtime::open(scope) : runtime::close(scope);
  if (scope.guards) guard::set_state(guard::kOnInSomeScope, (guarding_scopes += is_open ? 1 : -1) > 0);
}

}  // namespace

ScopePtr current_scope() {
  if (ScopePtr scope = runtime::innermost_open(scope_in_context())) return scope;
  const auto* carried = static_cast<const CarriedScope*>(c10::ThreadLocalDebugInfo::get(carried_kind()));
  return carried ? runtime::innermost_open(carried->scope) : nullptr;
}

void bind_scopes(py::module_& module) {
  const py::handle self = module;
  scope_variable = PyContextVar_New("safeops.scope", nullptr);
  if (scope_variable == nullptr) throw py::error_already_set();
  py::class_<Scope, std::shared_ptr<Scope>>(module, "Scope", py::module_local())
      .def(py::init(&new_scope), py::arg("parent"), py::arg("id"), py::arg("owner"), py::arg("task"),
           py::arg("on_fault") = py::none(), py::arg("finite") = py::none(), py::arg("guards") = false,
           py::arg("watches") = false, py::arg("collects") = false)
      .def("stop_collecting", [](Scope& scope) { scope.collects = false; })
      .def("set_open", [self](Scope& scope, bool is_open) {
        const bool was_any_owned = runtime::is_any_scope_owned();
        set_open(scope, is_open);
        if (was_any_owned != runtime::is_any_scope_owned()) publish_options(self);
      });
  module.def("make_current", &make_current);
  module.def("current_scope", [] {
    const ScopePtr scope = runtime::current_scope();
    return scope ? scope->id : 0;
  });
  module.def("running_context", &running_context);
  module.def("call_carrying_scope", &call_carrying_scope);
  module.def("release_slots", &runtime::release_slots);
}

}  // namespace safeops::python
