// Python's handle on the options, which the runtime owns.
#include "torch/guard/state.h"
#include "torch/python/bindings.h"
#include "torch/spec.h"

namespace safeops::python {
namespace {

using Choice = std::optional<std::string_view>;

py::object destination_of_watch(std::string_view on_fault) {
  return to_python(runtime::destination_for(*ops::parse_options(on_fault, {}).on_fault, runtime::Finder::kWatch));
}

}  // namespace

void publish_options(py::handle module) {
  const runtime::Options options = runtime::options_in_force();
  module.attr("on_fault") = runtime::kOnFaultNames[static_cast<int>(*options.on_fault)];
  module.attr("finite") = runtime::kFiniteNames[static_cast<int>(*options.finite)];
  // All that a compiled graph depends on. It is empty while the guard is off.
  module.attr("guard_finite") = guard::state & guard::kOn ? py::object(module.attr("finite")) : py::str();
}

void bind_options(py::module_& module) {
  const py::handle self = module;
  const auto names = [](const auto& choices) {
    return py::tuple(py::cast(c10::ArrayRef<std::string_view>(choices).vec()));
  };
  module.attr("OPTION_CHOICES") =
      py::dict(py::arg("on_fault") = names(runtime::kOnFaultNames), py::arg("finite") = names(runtime::kFiniteNames));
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
}

}  // namespace safeops::python
