"""What the pool and its workers share on disk."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from tests.gpu_check import Result


class Journal:
    """One line of JSON for each test, written as it ends, so that a kill loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, test: str, outcome: str, seconds: float = 0, text: str = "") -> None:
        line = json.dumps({"test": test, "outcome": outcome, "seconds": round(seconds, 2), "text": text[-8000:]})
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())  # one append, so that workers' lines never mix

    def read(self) -> dict[str, Result]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []  # the last may be half written
        return {entry["test"]: entry for entry in map(json.loads, lines)}


class Board:
    """Which tests there are, which are taken, and which one each worker is in. It lasts for one run of the pool."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def claim(self, test: str) -> bool:
        """True for exactly one caller."""
        try:
            (self.folder / hashlib.sha256(test.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def post(self, name: str, value: object) -> None:
        draft = self.folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / f"{name}.json")

    def get(self, name: str) -> list | None:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None
