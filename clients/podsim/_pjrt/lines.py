"""Where the script is, for errors that say which line of which host keeps the others waiting."""

import functools
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PODSIM = Path(__file__).parent.parent
_FRAMEWORKS = {"flax", "grpc", "jax", "jaxlib", "optax", "orbax", "torch", "torch_xla"}

_USER, _PACKAGE, _NEITHER = range(3)

_script_thread = threading.main_thread().ident


class Place(NamedTuple):
    line: str = ""  # As in "train.py:12".
    function: str = ""


def here() -> Place:
    """On a framework's own thread, it is the place of the script's, which has handed it work."""
    global _script_thread
    if (place := _innermost(sys._getframe())).line:
        _script_thread = threading.get_ident()
        return place
    return _innermost(sys._current_frames().get(_script_thread or 0))


def describe(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    line = _nearest(frames).line
    summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0][:300]
    return f"{summary!r} at {line}" if line else repr(summary)


def _innermost(frame: FrameType | None) -> Place:
    return _nearest(list(traceback.walk_stack(frame))) if frame else Place()


def _nearest(frames: list[tuple[FrameType, int]]) -> Place:
    """The script itself may be an installed package."""
    owners = [_owner(frame.f_code.co_filename) for frame, _ in frames]
    if (best := min(owners, default=_NEITHER)) == _NEITHER:
        return Place()
    frame, number = frames[owners.index(best)]
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    return Place(f"{file}:{number}", Path(file).stem if function.startswith("<") else function)


@functools.cache
def _owner(file: str) -> int:
    path = Path(file)
    if file.startswith("<") or path.is_relative_to(_PODSIM):
        return _NEITHER
    for at, part in enumerate(path.parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return _NEITHER if path.parts[at + 1] in _FRAMEWORKS else _PACKAGE
    return _NEITHER if path.is_relative_to(sysconfig.get_path("stdlib")) else _USER
