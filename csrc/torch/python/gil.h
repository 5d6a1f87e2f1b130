// Taking and releasing the GIL, on a thread that may outlive the interpreter.
//
// Before 3.14, Python ends a daemon thread that wants the GIL during exit by unwinding its stack. That aborts the
// process at the first destructor which wants the GIL too. These park the thread instead, as later Pythons do.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>
#include <optional>

namespace safeops::python {

template <class Body>
auto parking_at_exit(const Body& body) {
  try {
    return body();
  } catch (...) {
    while (!std::current_exception()) pause();  // the end of a thread is no C++ exception
    throw;
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    parking_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* const thread_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    parking_at_exit([&] { gil_.emplace(); });
  }

 private:
  std::optional<pybind11::gil_scoped_acquire> gil_;
};

// The same for a thread that ends in torch's bindings, as one does that explains a fault or returns from a guarded op.
// The thread that is about to finalize the interpreter calls this.
void park_threads_that_python_ends();

}  // namespace safeops::python
