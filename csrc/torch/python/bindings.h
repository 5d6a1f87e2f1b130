// The parts of the module `safeops._C`.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/launch.h"
#include "torch/python/gil.h"

namespace safeops::python {

namespace py = pybind11;

void bind_entries(py::module_& module);
void bind_host(py::module_& module);
void bind_options(py::module_& module);
void bind_scopes(py::module_& module);
void bind_guard(py::module_& module);
void bind_scans(py::module_& module);
void bind_watch(py::module_& module);
void bind_torch_state(py::module_& module);

// Dynamo can guard on an attribute, and not on a call.
void publish_options(py::handle module);

runtime::ScopePtr current_scope();

// Python's strings may hold lone surrogates, as those from os.fsdecode do.
inline std::string to_utf8(py::handle text) {
  PyObject* const bytes = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass");
  if (bytes == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(bytes);
}

inline Text to_text(py::handle text) { return text.is_none() ? Text() : Text(to_utf8(text)); }

// In the order of RawFault's fields.
py::tuple to_python(const Fault& fault);
py::object to_python(const runtime::Destination& destination);

// Asks `locate(traced)` about the running call, unless it has answered for this stack before. Needs the GIL.
// No table has the size -1, which is watch()'s.
Text locate_with_cache(py::handle locate, py::handle module_call, const Text& traced, int64_t table_size);

}  // namespace safeops::python
