// Python's handle on the options, which the runtime owns.
#include "torch/python/bindings.h"
#include "torch/spec.h"

namespace safeops::python {
namespace {

using Choice = std::optional<std::string_view>;

// Dynamo can guard on an attribute, and not on a call.
void publish_options(py::handle module) {
  const runtime::Options options = runtime::options_in_force();
  module.attr("on_fault") = runtime::kOnFaultNames[static_cast<int>(*options.on_fault)];
  module.attr("finite") = runtime::kFiniteNames[static_cast<int>(*options.finite)];
}

py::object destination_of(std::string_view on_fault, runtime::Finder finder) {
  return to_python(runtime::destination_for(*ops::parse_options(on_fault, {}).on_fault, finder));
}

template <bool runtime::Interception::* kField>
void bind_field(py::class_<runtime::Interception>& interception, const char* name) {
  interception.def_property(
      name, [](py::handle) { return runtime::interception().*kField; },
      [](py::handle, bool value) { runtime::interception().*kField = value; });
}

}  // namespace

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
  module.def("destination_of_call", [](std::string_view mode) { return destination_of(mode, runtime::Finder::kCall); });
  module.def("destination_of_watch",
             [](std::string_view mode) { return destination_of(mode, runtime::Finder::kWatch); });

  // The one instance stands for the state of whichever thread asks.
  py::class_<runtime::Interception> interception(module, "Interception", py::module_local());
  bind_field<&runtime::Interception::is_on>(interception, "is_on");
  bind_field<&runtime::Interception::is_backward>(interception, "is_backward");
  bind_field<&runtime::Interception::must_raise>(interception, "must_raise");
  module.attr("interception") = runtime::Interception{};
}

}  // namespace safeops::python
