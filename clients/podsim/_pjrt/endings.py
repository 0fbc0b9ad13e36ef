"""Tells, as Python exits, whether the script has failed."""

import dis
import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, NoReturn

from podsim._pjrt import lines


class Failure(NamedTuple):
    description: str
    status: int = 1


_last_exit: tuple[Failure, FrameType] | None = None  # With the outermost frame of its call.


def noting(original: Callable[[object], NoReturn]) -> Callable[[object], NoReturn]:
    """For `sys.exit`, whose status Python shows to no handler of `atexit`."""

    @functools.wraps(original)
    def exit_(status: object = None, /) -> NoReturn:
        global _last_exit
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        description = f"{lines.describe(SystemExit(status))} at {lines.here().line}"
        noted = Failure(description, status if isinstance(status, int) else 1)
        _last_exit = None if status in (None, 0) else (noted, outermost)
        original(status)

    return exit_


def failure() -> Failure | None:
    if error := getattr(sys, "last_value", None):
        return Failure(lines.describe(error))
    return _last_exit[0] if _last_exit and not _has_returned(_last_exit[1]) else None


def _has_returned(frame: FrameType) -> bool:
    """Then something caught the exit."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
