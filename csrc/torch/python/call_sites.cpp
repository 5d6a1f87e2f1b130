// A launch that does not wait must note its call site at once. Python describes each stack only the first time.
#include <unordered_map>

#include "torch/python/bindings.h"

namespace safeops::python {
namespace {

constexpr size_t kMostCallSites = 16384;

using Objects = c10::SmallVector<py::object, 8>;

template <class Object>
py::object stolen(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

PyFrameObject* as_frame(const py::object& frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

int instruction_of(const py::object& frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(as_frame(frame));
#else
  return as_frame(frame)->f_lasti;
#endif
}

py::object self_of(const py::object& frame) {
  static const py::handle self = PyUnicode_InternFromString("self"), locals = PyUnicode_InternFromString("f_locals");
  return frame.attr(locals)[self];
}

struct CachedLocation {
  Text location;
  // The key holds addresses, which would be reused once these were freed. A module may go, and its entry with it.
  std::vector<py::object> codes;
  std::vector<py::weakref> modules;  // innermost first
  py::object path;                   // the attributes that lead from the outermost to the innermost, or None

  bool is_current(const Objects& running) const {
    for (size_t i = 0; i < running.size(); ++i) {
      if (!modules[i]().is(running[i])) return false;
    }
    if (path.is_none()) return true;
    static const py::handle children = PyUnicode_InternFromString("_modules");
    py::object module = running.back();
    for (const py::handle attribute : path) {
      const py::object of_module = module.attr(children);
      if (!of_module.contains(attribute) || (module = of_module[attribute]).is_none()) return false;
    }
    return module.is(running.front());
  }
};

}  // namespace

Text locate_with_cache(py::handle locate, py::handle module_call, const Text& traced, int64_t table_size) {
  static auto& call_sites = *new std::unordered_map<std::string, std::shared_ptr<const CachedLocation>>;
  c10::SmallVector<intptr_t, 128> words{table_size};
  c10::SmallVector<PyObject*, 64> codes;  // their frames keep them alive
  Objects module_frames;
  py::object frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame; frame = stolen(PyFrame_GetBack(as_frame(frame)))) {
    codes.push_back(stolen(PyFrame_GetCode(as_frame(frame))).ptr());
    words.append({reinterpret_cast<intptr_t>(codes.back()), instruction_of(frame)});
    if (codes.back() == module_call.ptr()) module_frames.push_back(frame);
  }
  // Two instances of a module share their code. Around a compiled region, any of the modules can matter.
  if (!traced && module_frames.size() > 2) module_frames.erase(module_frames.begin() + 1, module_frames.end() - 1);
  Objects modules;
  for (const py::object& each : module_frames) {
    words.push_back(reinterpret_cast<intptr_t>(modules.emplace_back(self_of(each)).ptr()));
  }
  std::string key(reinterpret_cast<const char*>(words.data()), words.size_in_bytes());
  key += traced.view();

  // Held, since Python code runs below, and another thread may change the table meanwhile.
  const auto found = call_sites.find(key);
  const std::shared_ptr<const CachedLocation> known = found == call_sites.end() ? nullptr : found->second;
  if (known && known->is_current(modules)) return known->location;

  const py::tuple answer = locate(py::bytes(traced.view()));
  CachedLocation site{to_text(answer[0]), {}, {}, answer[1]};
  if (!answer[2].cast<bool>()) return site.location;
  for (PyObject* code : codes) site.codes.push_back(py::reinterpret_borrow<py::object>(code));
  for (const py::handle module : modules) site.modules.emplace_back(module);
  std::decay_t<decltype(call_sites)> forgotten;
  if (call_sites.size() >= kMostCallSites) forgotten.swap(call_sites);
  const Text location = site.location;
  call_sites[key] = std::make_shared<const CachedLocation>(std::move(site));
  return location;
}

}  // namespace safeops::python
