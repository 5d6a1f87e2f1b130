"""The log from which a long run resumes. Beside it, a file names the case that is running, in case that crashes."""

import hashlib
import json
import os
from pathlib import Path

import safeops


class Journal:
    """With no path it keeps nothing. A chunk counts only for the same options, package and generators."""

    def __init__(self, path, options):
        self._path, self._chunks, self._running = path, {}, None
        if path is None:
            return
        self._key = _digest(options)
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else []:
            chunk = json.loads(line)
            if chunk["key"] == self._key and not chunk["words"].get("failed"):
                self._chunks[range(*chunk["seeds"])] = chunk["words"]
        self._running_path = path.with_suffix(".running")
        if self._running_path.exists():
            print(f"the last run ended during {self._running_path.read_text().strip()}", flush=True)
        self._running = os.open(self._running_path, os.O_WRONLY | os.O_CREAT)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if self._path:
            os.close(self._running)
            if kind is None:
                self._running_path.unlink()

    def words_of(self, seeds):
        return self._chunks.get(seeds)

    def begin(self, case):
        if self._path:
            os.pwrite(self._running, case.as_options().ljust(120).encode(), 0)

    def note(self, seeds, words):
        if self._path:
            with self._path.open("a") as log:
                log.write(json.dumps({"key": self._key, "seeds": [seeds.start, seeds.stop], "words": words}) + "\n")


def _digest(options):
    digest = hashlib.sha256(repr(options).encode())
    for folder in (Path(safeops.__file__).parent, Path(__file__).parent):
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.so")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
