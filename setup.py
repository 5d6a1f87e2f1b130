import os
import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support.toolkit import ToolkitError, chosen_toolkit, variant
from build_support.versions import require_torch, version

if "sdist" in sys.argv and "bdist_wheel" not in sys.argv:  # needs neither torch nor a toolkit
    setup(version=version())
else:
    require_torch()
    try:
        toolkit = chosen_toolkit()
        architectures = toolkit.architectures(os.environ.get("TORCH_CUDA_ARCH_LIST")) if toolkit else []
    except ToolkitError as error:
        sys.exit(f"safeops: {error}. SAFEOPS_CUDA=0 builds for the CPU alone.")

    import torch

    if toolkit is None and not os.environ.get("SAFEOPS_CUDA") and torch.cuda.is_available():
        # pip hides a build's output unless it fails.
        sys.exit(
            "safeops: this torch sees a GPU, but no CUDA toolkit was found. Install one or set CUDA_HOME; "
            "SAFEOPS_CUDA=0 builds for the CPU alone."
        )

    from build_support.extension import Build, Native

    setup(
        version=version(variant(toolkit)),
        ext_modules=[Native(toolkit, architectures)],
        cmdclass={"build_ext": Build},
    )
