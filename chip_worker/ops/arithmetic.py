"""Where a TPU's floats are not IEEE 754's: it has no subnormals, and NaN saturates in a cast.

A pass over every result would slow every op. Instead the thread that computes puts its processor
in the mode that reads and writes subnormals as zeros. That covers what floating-point instructions
do. What NumPy, ml_dtypes or libm do to a number's bits needs a `flush` as well.
"""

import contextlib
import contextvars
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from chip_worker.errors import Code, PodError
from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.native import Instruction, Loop, Recipe
from pod_proto.settings import IEEE_ADVICE

_FTZ_AND_DAZ = 0x8040  # Of x86's MXCSR: flush results to zero, and take denormal inputs as zero.
_FZ = 1 << 24  # Of Arm's FPCR. It does both.

# Which 32-bit word of C's `fenv_t` is the control register, and the bits to set in it.
_CONTROLS = {
    ("Linux", "x86_64"): (7, _FTZ_AND_DAZ),
    ("Linux", "aarch64"): (0, _FZ),
    ("Darwin", "x86_64"): (1, _FTZ_AND_DAZ),
    ("Darwin", "arm64"): (2, _FZ),
}
_HOST = os.uname().sysname, os.uname().machine

_Environment = ctypes.c_uint32 * 16  # Room for any of those.
_libm = ctypes.PyDLL(None)  # Python has loaded it. Unlike CDLL's, these calls keep the GIL.

_is_ieee = contextvars.ContextVar("is_ieee", default=False)

_ONE = np.ones((), np.float32)
_ROUNDING = Loop(
    Recipe(1, (Instruction("flush", (0,), "f"), Instruction("round", (1,), "f")), (2,))
)


@contextlib.contextmanager
def computing(*, is_ieee: bool) -> Iterator[None]:
    """The arithmetic of the ops that this thread runs in the block, which must not await."""
    with contextlib.nullcontext() if is_ieee else _without_subnormals():
        earlier = _is_ieee.set(is_ieee)
        try:
            with np.errstate(all="ignore"):  # Overflow and NaN are values on a TPU, not events.
                yield
        finally:
            _is_ieee.reset(earlier)


@contextlib.contextmanager
def _without_subnormals() -> Iterator[None]:
    if _HOST not in _CONTROLS:
        message = f"podsim cannot flush subnormals as a TPU does on {' '.join(_HOST)}."
        raise PodError(Code.UNIMPLEMENTED, f"{message} {IEEE_ADVICE}")
    word, bits = _CONTROLS[_HOST]
    earlier = _Environment()
    _libm.fegetenv(earlier)
    flushing = _Environment.from_buffer_copy(earlier)
    flushing[word] |= bits
    _libm.fesetenv(flushing)
    try:
        yield
    finally:
        _libm.fesetenv(earlier)


def nan_as_number() -> float:
    """What NaN counts as on its way to an integer. IEEE 754 leaves it open, and a CPU takes 0."""
    return 0.0 if _is_ieee.get() else np.inf


def flush(x: Array, out: Array | None = None) -> Any:
    """Real floats as the processor reads them: in a TPU's arithmetic, subnormals are zeros."""
    return np.multiply(x, _ONE, out=out)


def round_to_bfloat16(x: Array) -> Array:
    """Real floats, flushed and then rounded, or the largest subnormals would become normal.

    They stay widened.
    """
    x = np.asarray(x)
    out = np.empty_like(x, _ONE.dtype)
    if not (x.dtype == out.dtype and _ROUNDING(x, out)):
        dtypes.assign(out, dtypes.narrow(flush(x), dtypes.BFLOAT16))
    return out


class Flushing:
    """A function of real floats that works on their bits. Like a ufunc, it takes `out`."""

    def __init__(self, function: Callable[..., Any], *, operands: bool = False) -> None:
        """It flushes the result, and the `operands` too if asked."""
        self._function = function
        self._flushes_operands = operands

    def __call__(self, *operands: Array, out: Array | None = None) -> Any:
        if self._flushes_operands:
            operands = tuple(map(flush, operands))
        if isinstance(self._function, np.ufunc):
            return flush(self._function(*operands, out=out), out)
        return flush(self._function(*operands), out)
