// Python's handle on the options, which the runtime owns.
#include "torch/guard/state.h"
#include "torch/python/bindings.h"
#include "torch/spec.h"

namespace safeops::python {
namespace {

using Choice = std::optional<std::string_view>;

py::object destination_of_watch() {
  return to_python(runtime::destination_for(*runtime::options_in_force().on_fault, runtime::Finder::kWatch));
}

// `on_fault_to_trace` is for a compiled graph, which must tell the default from a keyword. `guard_finite` is all that
// a guarded graph depends on, and is empty while the guard is off.
constexpr const char* kPublished[] = {"on_fault", "on_fault_to_trace", "finite", "guard_finite"};

std::string_view published_option(std::string_view name) {
  const runtime::Options options = runtime::options_in_force();
  const int on_fault = static_cast<int>(*options.on_fault), finite = static_cast<int>(*options.finite);
  if (name == "on_fault") return runtime::kOnFaultChoices[on_fault];
  if (name == "on_fault_to_trace") return runtime::kOnFaultNames[on_fault];
  if (name == "finite") return runtime::kFiniteNames[finite];
  if (name == "guard_finite") return guard::is_on() ? runtime::kFiniteNames[finite] : "";
  throw py::attribute_error(c10::str("module 'safeops._C' has no attribute '", name, "'"));
}

}  // namespace

// While the answer depends on who asks, they are left to the module's `__getattr__`, which is slower.
void publish_options(py::handle module) {
  const py::dict attributes = module.attr("__dict__");
  for (const char* name : kPublished) {
    if (!runtime::is_any_scope_owned()) {
      attributes[name] = published_option(name);
    } else if (attributes.contains(name)) {
      PyDict_DelItemString(attributes.ptr(), name);
    }
  }
}

void bind_options(py::module_& module) {
  const py::handle self = module;
  const auto names = [](const auto& choices) {
    return py::tuple(py::cast(c10::ArrayRef<std::string_view>(choices).vec()));
  };
  module.attr("OPTION_CHOICES") =
      py::dict(py::arg("on_fault") = names(runtime::kOnFaultChoices), py::arg("finite") = names(runtime::kFiniteNames));
  publish_options(module);
  module.def(
      "configure",
      [self](Choice on_fault, Choice finite) {
        runtime::configure(ops::parse_options(on_fault, finite));
        publish_options(self);
      },
      py::arg("on_fault") = py::none(), py::arg("finite") = py::none());
  module.def(
      "enter_block",
      [self](uintptr_t block, Choice on_fault, Choice finite) {
        runtime::enter_block(block, ops::parse_options(on_fault, finite));
        publish_options(self);
      },
      py::arg("block"), py::arg("on_fault") = py::none(), py::arg("finite") = py::none());
  module.def("leave_block", [self](uintptr_t block) {
    runtime::leave_block(block);
    publish_options(self);
  });
  module.def("set_collect_depth", &runtime::set_collect_depth);
  module.def("destination_of_watch", &destination_of_watch);
  // Not by `def`, which would ask the module for an earlier overload.
  module.attr("__getattr__") = py::cpp_function(&published_option);
}

}  // namespace safeops::python
