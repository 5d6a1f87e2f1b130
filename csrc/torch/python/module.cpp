#include <cstdlib>

#include "core/layout.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace safeops;

  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const pybind11::builtin_exception& own) {
      own.set_error();
    } catch (const std::exception&) {
      torch::translate_exception_to_python(error);
    }
  });
  ops::connect_devices();
  python::bind_entries(module);
  python::bind_host(module);
  python::bind_options(module);
  python::bind_scopes(module);
  python::bind_guard(module);
  python::bind_scans(module);
  python::bind_watch(module);
  python::bind_torch_state(module);
  module.attr("BY_ELEMENT") = kByElement;

  // An exit handler in Python cannot set the status without skipping the other handlers.
  module.def("fail_after_exit_handlers", [] { return Py_AtExit([] { std::exit(EXIT_FAILURE); }) == 0; });
  module.def("park_threads_that_python_ends", &python::park_threads_that_python_ends);
  // The tests put a simulated GPU here. Both addresses are of a runtime::Accelerator.
  module.def("exchange_accelerator", [](uintptr_t address) {
    const auto* accelerator = reinterpret_cast<const runtime::Accelerator*>(address);
    return reinterpret_cast<uintptr_t>(runtime::exchange_accelerator(accelerator));
  });
  module.def("is_simulating", &runtime::is_simulating);

  const runtime::BuildInfo build = runtime::build_info();
  module.def("instruction_set", [build] { return build.instruction_set; });
  module.def("finds_current_stream", [build] { return *build.cuda_version != '\0' && ops::finds_current_stream(); });
  module.attr("COMPILER_VERSION") = build.compiler_version;
  module.attr("CUDA_VERSION") = build.cuda_version;
  module.attr("CUDA_ARCHITECTURES") = build.cuda_architectures;
}
