"""Builds the simulator: `python -m tests.simulator.build`."""

import os
from pathlib import Path

from build_support.kernels import CSRC, WARNINGS, sources
from build_support.ninja import Plan
from build_support.toolkit import find_toolkit
from tests.simulator import FOLDER, MODULE, program

HERE = Path(__file__).resolve().parent
CXX = os.environ.get("CXX", "g++")

_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_RACE_HOOKS = ["-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"]
# Flags for every file, and more for the files with kernels.
_VARIANTS = {
    "module": (["-O1", "-fPIC"], ["-fsanitize=alignment"]),
    "memory": (["-Og", "-g1", *_SANITIZERS], []),
    "races": (["-O1", "-DSIM_DETECTS_RACES"], _RACE_HOOKS),
}


def build():
    toolkit = find_toolkit()
    if toolkit is None:
        raise SystemExit("the simulator needs a CUDA toolkit's headers; `make test` installs one")
    common = [CXX, "-std=c++17", "-fvisibility=hidden", "-fno-strict-aliasing", *WARNINGS, "-Werror"]
    common += ["-Wno-unknown-pragmas", f"-I{CSRC}", f"-I{HERE}", f"-isystem{toolkit.include}"]
    plan = Plan(FOLDER)

    def objects(variant, paths):
        flags, kernel_flags = _VARIANTS[variant]
        built = []
        for path in paths:
            as_cuda = ["-x", "c++", "-include", HERE / "intrinsics.h"] if path.suffix == ".cu" else []
            # These hold the host's own atomics and locks, and no kernel with a plain access.
            has_kernels = as_cuda and path.name not in ("error_buffer.cu", "run.cu", "stream_events.cu", "tuning.cu")
            command = [*common, *flags, *as_cuda, *(kernel_flags if has_kernels else [])]
            built.append(plan.compile(command, path, f"{variant}/{path.name}.o"))
        return built

    shared = [path for path in sources("core/*.cpp", "cuda/*.cu") if path.name != "sort.cu"]
    shared += [HERE / name for name in ("runtime.cpp", "scheduler.cpp", "races.cpp", "sort.cpp", "profile.cpp")]
    programs = {"kernel_test": sources("kernel_test/*.cpp", csrc=HERE), "planted_bugs": [HERE / "planted_bugs.cu"]}
    for variant, libraries in (("memory", _SANITIZERS), ("races", [])):
        base = objects(variant, shared)
        for name, paths in programs.items():
            plan.link([CXX], [*base, *objects(variant, paths)], libraries, program(name, variant).name)

    module = objects("module", [*shared, HERE / "accelerator.cpp"])
    plan.link([CXX, "-shared", "-Wl,-Bsymbolic"], module, [], MODULE.name)
    plan.run()


if __name__ == "__main__":
    build()
