"""The call stack that an op came from, and the user's line in it.

`attribution` chooses better lines, once it can see the whole program.
"""

import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from jax.extend.mlir import ir

_FRAME = re.compile(r'(?:"([^"]*)"\()?"([^"]+)":(\d+)(?::(\d+))?')
_SCAN_INDEXING = re.compile(r"/jit\(dynamic_(update_)?index_in_dim\)")
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")

_FRAMEWORKS = {
    *("chex", "einops", "equinox", "flax", "haiku", "jax", "jaxlib", "jaxtyping", "keras"),
    *("optax", "orbax", "tensorflow", "torch", "torch_xla"),
}


class Owner(enum.IntEnum):
    """Whose a file is. The lower, the likelier it is that the user would edit it."""

    USER = enum.auto()
    PACKAGE = enum.auto()  # The user's own model may be an installed package too.
    FRAMEWORK = enum.auto()
    LAUNCHER = enum.auto()  # Python itself, an installed command, or podsim's client.


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    column: int
    owner: Owner

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    frames: tuple[Frame, ...]  # The innermost is first.

    def nearest(self, most_trusted: Owner = Owner.USER) -> list[Frame]:
        """The frames of the lowest owner. Those up to `most_trusted` count as one."""
        owner = max(most_trusted, min(frame.owner for frame in self.frames))
        return [frame for frame in self.frames if frame.owner <= owner]


class Line(str):
    """A `file.py:line` that remembers where it was taken from."""

    stack: Stack
    primitive: str


def user_line(location: Any) -> str:
    """`file.py:line` of the innermost frame that is the user's, or "" if there are no frames."""
    scope = ""
    if isinstance(location, ir.NameLoc):
        scope, location = location.name_str, location.child_loc
    if not (found := _read(location.attr)):
        return ""
    line = Line(found[0])
    line.stack = found[1]
    line.primitive = _primitive(scope)
    return line


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Printing a deep stack is slow, and many ops share one. A key keeps its whole module alive."""
    try:
        yield
    finally:
        _read.cache_clear()


@functools.lru_cache(maxsize=1 << 16)
def _read(location: Any) -> tuple[str, Stack] | None:
    return _parse(str(location))


def argument_name(location: Any) -> str:
    named = re.fullmatch(r'loc\("([^"]+)"\)', str(location))
    return _unescaped(named[1]) if named else ""


def _primitive(scope: str) -> str:
    """Of a scope such as `jit(step)/jvp()/while/body/dot_general`."""
    if _SCAN_INDEXING.search(scope):
        return "scan"
    name = scope.rpartition("/")[2]
    return "" if "." in name else name  # XLA numbers those that it has added itself.


def _parse(text: str) -> tuple[str, Stack] | None:
    # An op in a loop or a call has the frames of that as well, so the outer ones come twice.
    frames = tuple(_frame(*each) for each in dict.fromkeys(_FRAME.findall(text)))
    if not frames:
        return None
    stack = Stack(frames)
    return str(stack.nearest()[0]), stack


@functools.lru_cache(maxsize=4096)
def _frame(function: str, file: str, line: str, column: str) -> Frame:
    file = _unescaped(file)
    return Frame(_unescaped(function), file, int(line), int(column or 0), _owner(file))


def _unescaped(text: str) -> str:
    """MLIR prints quotes, and each byte beyond ASCII, as a backslash and two hex digits."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return escape[1] if len(escape[1]) == 1 else bytes.fromhex(escape[1].decode())

    return _ESCAPE.sub(byte, text.encode()).decode(errors="replace")


def _owner(file: str) -> Owner:
    path = PurePath(file)
    if path.parts[-3:-1] in [("podsim", part) for part in ("_cli", "_frameworks", "_sdk")]:
        return Owner.LAUNCHER
    for at, part in enumerate(path.parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return Owner.FRAMEWORK if path.parts[at + 1] in _FRAMEWORKS else Owner.PACKAGE
    is_standard = file.startswith("<frozen") or re.search(r"/lib/python3[.\d]*/", file)
    is_command = path.parent.name == "bin" and not path.suffix
    return Owner.LAUNCHER if is_standard or is_command else Owner.USER
