// The scan of values, for parallel.gather, which names its own faults.
#include "torch/kernels.h"
#include "torch/python/bindings.h"
#include "torch/spec.h"

// From safeops._faults.settings.CheckConfig.
template <>
struct pybind11::detail::type_caster<safeops::ops::CheckConfig> {
  PYBIND11_TYPE_CASTER(safeops::ops::CheckConfig, const_name("CheckConfig"));

  bool load(handle source, bool) {
    using safeops::python::to_text;
    const auto fields = reinterpret_borrow<tuple>(source);
    const auto option = [&](int at) { return fields[at].cast<std::optional<std::string>>(); };
    value = {to_text(fields[0]), to_text(fields[1]), to_text(fields[2]),
             safeops::ops::parse_options(option(3), option(4)).over(safeops::runtime::options_in_force())};
    return true;
  }
};

namespace safeops::python {
namespace {

using at::Tensor;
using ops::CheckConfig;

// Binds a function that launches kernels.
template <class Result, class... Parameters>
void def_call(py::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, [function](Parameters... arguments) {
    const WithoutGil released;
    if constexpr (std::is_void_v<Result>) {
      runtime::with_one_wait([&] { function(arguments...); });
    } else {
      Result result;
      runtime::with_one_wait([&] { result = function(arguments...); });
      return result;
    }
  });
}

// The kernels read memory as it is.
Tensor materialized(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  // A transform that is running would wrap the copy.
  const c10::impl::ExcludeDispatchKeyGuard unwrapped(
      c10::DispatchKeySet({Key::FuncTorchDynamicLayerFrontMode, Key::FuncTorchDynamicLayerBackMode}));
  return tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
}

void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands) {
  ops::kernels::scan_values(materialized(values), check, operands);
}

}  // namespace

void bind_scans(py::module_& module) { def_call(module, "scan_values", scan_values); }

}  // namespace safeops::python
