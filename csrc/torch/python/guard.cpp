// Python's handle on the guard.
#include "torch/guard/compiled.h"
#include "torch/guard/entries.h"
#include "torch/guard/state.h"
#include "torch/python/bindings.h"

namespace safeops::python {
namespace {

using guard::Overload;

const Overload& overload_named(const std::string& name) {
  const auto is_it = [&](const Overload& each) { return c10::toString(each.op.operator_name()) == name; };
  const auto found = std::find_if(guard::overloads().begin(), guard::overloads().end(), is_it);
  TORCH_CHECK(found != guard::overloads().end(), "the guard does not cover ", name);
  return *found;
}

py::list describe_overloads() {
  py::list described;
  for (const Overload& each : guard::overloads()) {
    described.append(py::dict(
        py::arg("name") = c10::toString(each.op.operator_name()), py::arg("op") = each.rule.op.view(),
        py::arg("is_lookup") = each.rule.is_lookup, py::arg("can_sanitize") = each.rule.sanitize != nullptr,
        py::arg("can_compute") = each.rule.compute != nullptr, py::arg("is_for_sparse") = each.rule.is_for_sparse,
        py::arg("reads") = py::tuple(py::cast(each.rule.reads)),
        py::arg("is_checked_by_stock") = each.rule.is_checked_by_stock));
  }
  return described;
}

}  // namespace

void bind_guard(py::module_& module) {
  const py::handle self = module;
  module.def("set_guard", [self](bool is_on) {
    if (is_on) guard::install();
    guard::set_state(guard::kOn, is_on);
    publish_options(self);
  });
  module.def("set_has_survived", [](bool has_survived) { guard::set_state(guard::kHasSurvived, has_survived); });
  module.def("set_quotes_stock", [](bool quotes) { guard::set_state(guard::kQuotesStock, quotes); });
  module.def("guarded_overloads", &describe_overloads);
  py::set names;
  for (const guard::Rule& rule : guard::rules()) {
    for (const std::string& name : rule.aten_ops) names.add(name.substr(0, name.find('.')));
  }
  module.attr("GUARDED_OPS") = py::tuple(py::module_::import("builtins").attr("sorted")(names));
  module.def("implement_compiled", [](const std::string& name, const std::string& aten_name, std::string_view kind) {
    constexpr std::string_view kKinds[] = {"check", "guarded", "sanitized", "own"};
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    const auto found = std::find(std::begin(kKinds), std::end(kKinds), kind);
    TORCH_CHECK(found != std::end(kKinds), "no such kind: ", kind);
    guard::implement_compiled(op, overload_named(aten_name), static_cast<guard::Compiled>(found - kKinds));
  });
}

}  // namespace safeops::python
