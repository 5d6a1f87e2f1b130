#include "torch/python/gil.h"

#include <thread>

namespace safeops::python {
namespace {

std::thread::id finalizing_thread;
std::terminate_handler earlier_handler = nullptr;

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing();
#else
  return _Py_IsFinalizing();
#endif
}

// Torch takes the GIL back in a destructor, so the unwinding gets no further, and nothing has been destroyed yet.
// A thread that gets here never runs again in any case, so no exit handler can be waiting for it.
void park_or_terminate() {
  while (is_finalizing() && std::this_thread::get_id() != finalizing_thread && !std::current_exception()) pause();
  earlier_handler();  // any other call of std::terminate ends as it would without safeops
}

}  // namespace

void park_threads_that_python_ends() {
  finalizing_thread = std::this_thread::get_id();
  if (const std::terminate_handler earlier = std::set_terminate(park_or_terminate); earlier != park_or_terminate) {
    earlier_handler = earlier;
  }
}

}  // namespace safeops::python
