"""Runs as Python starts a script under `podsim run`, and then steps aside.

The script is started as `python script.py`, so its tracebacks, exit and `__main__` are its own.
JAX is not imported here: the script may still have environment variables to set for it.
"""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType


class _PatchJaxOnImport(importlib.abc.MetaPathFinder):
    """Some of JAX is called before any backend starts, and so before plugins."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "jax":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                importlib.import_module("podsim._jax.patches").install_early()

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _obey(pipe: int) -> None:
    """The command writes to this pipe when the script has made enough steps.

    It just closes if the command is killed outright, and so cannot end this process itself.
    """
    if not os.read(pipe, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)


def _step_aside() -> None:
    """Restores the import path, and runs the `sitecustomize` that this one hid, if there is one."""
    folder = str(Path(__file__).parent)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if rest := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = rest
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PatchJaxOnImport())
    _pipe = int(os.environ.pop("PODSIM_COMMAND_PIPE"))
    os.set_inheritable(_pipe, False)
    threading.Thread(target=_obey, args=(_pipe,), name="podsim", daemon=True).start()
    _step_aside()
