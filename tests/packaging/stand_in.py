"""A safeops with the real loader and a few lines of C++, which compile in a second."""

import shutil
from pathlib import Path

import safeops

PACKAGE = Path(safeops.__file__).parent
SOURCES = {
    "core/answer.h": '#pragma once\n__attribute__((visibility("default"))) int kernel();\n',
    "core/answer.cpp": '#include "core/answer.h"\nint kernel() { return 40; }\n',
    "runtime/build_info.cpp": "const char* facts() { return SAFEOPS_CUDA_VERSION SAFEOPS_CUDA_ARCHITECTURES; }\n",
    "cuda/absent.cpp": "",
    "torch/launch.cpp": '#include "core/answer.h"\nint launch() { return kernel() + 1; }\n',
    "torch/ops/op.cpp": "int launch();\nint op() { return launch() + 1; }\n",
    "torch/python/module.cpp": """
        #include <Python.h>
        int op();
        PyMODINIT_FUNC PyInit__C() {
          static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, {}, {}, {}, {}, {}};
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddIntConstant(module, "ANSWER", op());
          return module;
        }
    """,
}
# Enough of a torch to be described, and quick to import.
TORCH = """
from types import SimpleNamespace
__version__, cuda, get_num_threads = {!r}, SimpleNamespace(device_count=int), int
version = SimpleNamespace(cuda=None, debug=False, git_version={!r})
"""


def write_sources(csrc):
    for name, text in SOURCES.items():
        (csrc / name).parent.mkdir(parents=True, exist_ok=True)
        (csrc / name).write_text(text)


def write_package(folder):
    shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("_lib", "*.so", "__pycache__"))
    (folder / "__init__.py").write_text("from safeops import _loading\n_loading.load_extension()\n")
