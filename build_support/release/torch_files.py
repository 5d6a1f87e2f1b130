"""Run under another Python: prints its version, its torch's, and the files of torch and of all that torch needs."""

import contextlib
import json
import re
import sysconfig
from importlib import metadata


def closure(name: str, found: dict[str, metadata.Distribution]) -> dict[str, metadata.Distribution]:
    with contextlib.suppress(metadata.PackageNotFoundError):  # for another platform, or an extra not taken
        distribution = metadata.distribution(name)
        if distribution.name not in found:
            found[distribution.name] = distribution
            for requirement in distribution.requires or []:
                # torch asks for its NVIDIA libraries as extras of cuda-toolkit.
                if distribution.name == "cuda-toolkit" or not re.search(r"\bextra\s*==", requirement):
                    closure(re.match(r"[\w.-]+", requirement)[0], found)
    return found


if __name__ == "__main__":
    distributions = closure("torch", {})
    entries = {
        str(distribution.locate_file(file.parts[0]))
        for distribution in distributions.values()
        for file in distribution.files or []
        if file.parts[0] not in ("..", "__pycache__")
    }
    torch = distributions["torch"].version if distributions else ""
    print(json.dumps([sysconfig.get_python_version(), torch, sorted(entries)]))
