// The Python module: fault records, the raw ops' constants, and facts about the build.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "bindings/device.h"
#include "bindings/protocol.h"
#include "core/layout.h"
#include "cpu/api.h"

namespace py = pybind11;

namespace safeops::bindings {
namespace {

// In the order of RawFault's fields.
py::tuple to_tuple(const Fault& fault) {
  const Tally& tally = fault.tally;
  const py::bytes value(reinterpret_cast<const char*>(&tally.first.value), sizeof(Bits));
  return py::make_tuple(static_cast<int>(fault.offence), tally.first.position, tally.first.index, value, tally.count,
                        tally.lowest, tally.highest, fault.ticket, fault.context, fault.repeats);
}

bool is_capturing() {
  bool is_any = false;
  for (const int device : cuda::deferring_devices(false)) {
    on_device(device, [&](const cuda::Queue& queue) { is_any |= cuda::is_capturing(queue); });
  }
  return is_any;
}

// False during a capture, which a wait would break. The faults go into the caller's list: they exist
// nowhere else, and a result is dropped if a KeyboardInterrupt is due or a later device fails.
bool drain(bool only_rung, py::list into) {
  if (is_capturing()) return false;
  for (const int device : cuda::deferring_devices(only_rung)) {
    std::vector<Fault> faults;
    {
      const py::gil_scoped_release released;
      on_device(device, [&](const cuda::Queue& queue) { faults = cuda::drain(queue); });
    }
    for (const Fault& fault : faults) into.append(to_tuple(fault));
  }
  return true;
}

void add_constants(py::module_& module) {
  const auto action = [](Action value) { return static_cast<int64_t>(value) << kActionShift; };
  const std::pair<const char*, int64_t> constants[] = {
      {"REPORTS_INDICES", kReportsIndices},
      {"REJECTS_NAN", kRejectsNan},
      {"REJECTS_INFINITY", kRejectsInfinity},
      {"SCANS_FIRST", kScansFirst},
      {"ORDERED", kOrdered},
      {"CAPTURED", kCaptured},
      {"WRAPS", kWraps},
      {"EXCUSES_SKIPPED", kExcusesSkipped},
      {"MEAN", kMean},
      {"SCAN", action(Action::kScan)},
      {"ASSIGN", action(Action::kAssign)},
      {"SUM", action(Action::kSum)},
      {"PRODUCT", action(Action::kProduct)},
      {"MAX", action(Action::kMax)},
      {"MIN", action(Action::kMin)},
      {"FAULTED", kFaulted},
      {"CAPTURING", kCapturing},
      {"BAD_OFFSET", kBadOffset},
      {"BAD_SCALE", kBadScale},
      {"BAD_INDEX", kBadIndex},
      {"BAD_VALUE", kBadValue},
      {"BY_ELEMENT", kByElement},
      {"CONTEXT_SHIFT", kContextShift},
      {"DEFERRED_RECORDS", cuda::kDeferredRecords},
  };
  for (const auto& [name, value] : constants) module.attr(name) = value;
}

}  // namespace
}  // namespace safeops::bindings

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace safeops;
  using namespace safeops::bindings;

  add_constants(module);
  module.def("last_fault", [] { return to_tuple(last_fault().value()); });
  module.def("has_rung", [] { return !cuda::deferring_devices(true).empty(); });
  module.def("drain", &drain, py::arg("only_rung"), py::arg("into"));
  module.def("advise_huge_pages", &cpu::advise_huge_pages);
  // An exit handler in Python cannot set the status without skipping the other handlers.
  module.def("fail_after_exit_handlers", [] { return Py_AtExit([] { std::exit(EXIT_FAILURE); }) == 0; });

  module.def("instruction_set", &cpu::instruction_set);
  module.def("finds_current_stream", &finds_current_stream);
  module.attr("COMPILER_VERSION") = __VERSION__;
  module.attr("CUDA_VERSION") = SAFEOPS_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = SAFEOPS_CUDA_ARCHITECTURES;
}
