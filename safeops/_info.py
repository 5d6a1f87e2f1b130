"""`safeops info`: the build, the machine, and a self-test on each device.

It also runs when the package cannot be imported, so it imports torch and the rest only when it uses them.
"""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from safeops import _loading
from safeops._loading.diagnosis import PACKAGE, SEE_INFO

_CPU_FEATURES = ("sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "asimd", "sve", "bf16")


def is_the_command() -> bool:
    """Whether this process was started as `safeops info`, or as `safeops build`, whose failure gets the same report."""
    if sys.argv[1:2] not in (["info"], ["build"]):
        return False
    if sys.argv[0] == "-m":  # as it is until the module's package has been imported
        return bool(re.fullmatch(r"(-\w*m)?safeops", sys.orig_argv[-len(sys.argv)]))
    return Path(sys.argv[0]).name == "safeops"


def main(failure: Exception | None = None) -> int:
    """Returns the exit status: 0 if the extension loads and the self-test passes on every device."""
    torch = sys.modules["torch"] if hasattr(sys.modules.get("torch"), "__version__") else None
    _show("safeops", f"{_version()} in {PACKAGE}")
    _show("extension", "DOES NOT LOAD" if failure else _build())
    if failure is None:
        _show("binding", describe_binding())
    _show("Python", f"{platform.python_version()} at {sys.executable}")
    _show("torch", _torch(torch) if torch else "does not import")
    _show("system", platform.platform())
    _show("CPU", _cpu())
    _show("driver", _driver())
    _show("toolkit", _toolkit())
    _show("compiler", _compiler())
    if settings := [f"{name}={value}" for name, value in sorted(os.environ.items()) if _is_a_setting(name)]:
        _show("settings", " ".join(settings))
    print()
    healthy = failure is None
    for device, description in _devices(torch) if torch else ():
        _show(device, description)
        if failure is None:
            healthy &= _passes_self_test(device)
    if failure:
        print(f"\n{type(failure).__name__}: {str(failure).removesuffix(SEE_INFO)}")
    return 0 if healthy else 1


def describe_binding() -> str:
    binding = _loading.binding()
    return f"{binding.path}\n{binding.why}"


def _show(label: str, text: str) -> None:
    print(f"{label:10} {text}".replace("\n", "\n" + " " * 11), flush=True)  # flushed, in case a later step crashes


def _is_a_setting(name: str) -> bool:
    return name.startswith("SAFEOPS_") or name in ("CUDA_VISIBLE_DEVICES", "ATEN_CPU_CAPABILITY")


def _version() -> str:
    """As pip knows it, with its +cu128, if this copy is the installed one."""
    for folder in PACKAGE.parent.glob("safeops-*.dist-info"):
        return folder.stem.removeprefix("safeops-")
    declared = re.search(r'__version__ = "(.+)"', (PACKAGE / "__init__.py").read_text())
    return declared[1] if declared else "unknown"


def _build() -> str:
    from safeops._native import library

    cuda = f"CUDA {library.CUDA_VERSION}, architectures {library.CUDA_ARCHITECTURES}"
    return (
        f"built for {cuda if library.CUDA_VERSION else 'the CPU only'}\n"
        f"{library.instruction_set()} CPU kernels, compiler {library.COMPILER_VERSION}"
    )


def _torch(torch: ModuleType) -> str:
    kind = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, {kind}, in {Path(str(torch.__file__)).parent}"


def _cpu() -> str:
    facts = ""
    with contextlib.suppress(OSError):  # Linux only
        facts = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)", facts, re.MULTILINE)
    flags = re.search(r"^(?:flags|Features)\s*: (.+)", facts, re.MULTILINE)
    features = " ".join(name for name in _CPU_FEATURES if flags and name in flags[1].split())
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores\nfeatures: {features or 'unknown'}"


def _driver() -> str:
    """Asks the driver itself, so that a GPU that torch does not see still leaves a trace."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, rest = divmod(version.value, 1000)
    return f"NVIDIA, for CUDA {major}.{rest // 10}" if major else "no NVIDIA driver"


def _toolkit() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output([nvcc, "--version"], text=True, timeout=10) if nvcc else ""
        if release := re.search(r"release ([\d.]+)", output):
            return f"CUDA {release[1]} at {nvcc} (needed only to build)"
    return "no nvcc found (needed only to build)"


def _compiler() -> str:
    found = shutil.which(os.environ.get("CXX", "c++")) or "none found"
    return f"{found} (needed only for a torch that has no binding)"


def _devices(torch: ModuleType) -> Iterator[tuple[str, str]]:
    yield "cpu", f"{torch.get_num_threads()} of torch's threads"
    count = torch.cuda.device_count()
    if count == 0:
        _show("cuda", "torch sees no GPU")
    for number in range(count):
        try:
            card = torch.cuda.get_device_properties(number)
            description = f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory >> 20} MiB"
        except Exception as error:  # the report must go on, whatever the driver says
            description = f"torch cannot open it: {error}"
        yield f"cuda:{number}", description


def _passes_self_test(device: str) -> bool:
    from safeops._self_test import self_test

    started = time.perf_counter()
    try:
        self_test(device)
    except Exception as error:  # the other devices still get their turn
        _show("", f"self-test FAILED: {type(error).__name__}: {error}")
        return False
    _show("", f"self-test passed in {time.perf_counter() - started:.2f} s")
    return True
