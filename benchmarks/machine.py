"""What a run was measured on."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

import safeops


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    pages = _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "none"
    switches = "".join(
        f", {name}={os.environ[name]}" for name in ("THP_MEM_ALLOC_ENABLE", "SAFEOPS_HUGE_PAGES") if name in os.environ
    )
    return f"{model}, {torch.get_num_threads()} threads, transparent huge pages: {pages}{switches}"


def versions() -> dict[str, str]:
    found = {"safeops": safeops.__version__, "torch": str(torch.__version__), "Python": platform.python_version()}
    for package in ("torch-scatter", "torch-geometric", "fbgemm-gpu", "fbgemm-gpu-cpu", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return 1024 * float(_find("/proc/meminfo", r"MemAvailable:\s*(\d+) kB") or "inf")


def _find(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else None
