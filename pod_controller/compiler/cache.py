"""Compiled programs on disk, so that a script's next run need not compile them again.

An entry is named by all that it follows from: the request, podsim's own files and the libraries'
versions. It starts with a digest of the rest. A cache that cannot be used only costs time.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import chip_worker
import pod_controller
import pod_proto
from pod_proto.compiler_pb2 import Compiled, CompileRequest

MOST_BYTES = 1 << 30
_LARGEST_ENTRY = MOST_BYTES // 16
_DIGEST_BYTES = hashlib.sha256().digest_size


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._release = _release()
        self._unchecked_bytes = _LARGEST_ENTRY  # Written since the size was last looked at.

    def is_outdated(self) -> bool:
        """If podsim has changed under a running pod, nobody knows which code its compiler has."""
        return _release() != self._release

    def entry_for(self, request: CompileRequest) -> Path:
        name = hashlib.sha256(self._release + request.SerializeToString(deterministic=True))
        return self._folder / f"{name.hexdigest()}.program"

    def read(self, entry: Path) -> Compiled | None:
        with contextlib.suppress(OSError):
            data = entry.read_bytes()
            if data[:_DIGEST_BYTES] == hashlib.sha256(data[_DIGEST_BYTES:]).digest():
                with contextlib.suppress(OSError):  # The folder may be read-only.
                    entry.touch()
                return Compiled.FromString(data[_DIGEST_BYTES:])
        return None

    def write(self, entry: Path, compiled: Compiled) -> None:
        if len(data := compiled.SerializeToString()) > _LARGEST_ENTRY:
            return
        with contextlib.suppress(OSError):
            # A program holds the arrays that it closes over, which are the user's data.
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".program", dir=self._folder)
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            Path(partial).replace(entry)
            self._unchecked_bytes += len(data)
            if self._unchecked_bytes >= _LARGEST_ENTRY:
                self._unchecked_bytes = 0
                self._drop_the_least_recent()

    def _drop_the_least_recent(self) -> None:
        found = {entry: entry.stat() for entry in self._folder.glob("*.program")}
        size = 0
        for entry in sorted(found, key=lambda each: found[each].st_mtime_ns, reverse=True):
            size += found[entry].st_size
            if size > MOST_BYTES:
                entry.unlink(missing_ok=True)


def _release() -> bytes:
    """A checkout changes without a new version, so its files count."""
    folders = (Path(package.__path__[0]) for package in (chip_worker, pod_controller, pod_proto))
    files = sorted(
        x for folder in folders for x in folder.rglob("*") if x.suffix in (".py", ".toml")
    )
    versions = map(importlib.metadata.version, ("jax", "jaxlib", "ml-dtypes", "numpy"))
    digest = hashlib.sha256(" ".join([sys.version, *versions]).encode())
    for file in files:
        with contextlib.suppress(OSError):  # An editor's lock, say.
            digest.update(file.read_bytes())
    return digest.digest()
