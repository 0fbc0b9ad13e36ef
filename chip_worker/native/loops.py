"""Binds a recipe to arrays, and compiles it once NumPy has spent about as long as that takes."""

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chip_worker.native.recipes import Recipe, Spacing, Variant

# Work is counted in elements, of which NumPy does about two in a nanosecond.
_WORK_OF_A_CALL, _WORK_OF_LOADING, _WORK_OF_COMPILING = 5000, 500_000, 24_000_000

Form = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # A type, a shape and strides.
_form = operator.attrgetter("dtype", "shape", "strides")

_shared_folder: Path | None = None
_hot_work: float = _WORK_OF_LOADING + _WORK_OF_COMPILING


def share_code_in(folder: Path, processes: int) -> None:
    """Then one of the processes that name it compiles each loop. Only they may write there."""
    global _shared_folder, _hot_work
    _shared_folder, _hot_work = folder, _WORK_OF_LOADING + _WORK_OF_COMPILING / processes


class Loop:
    def __init__(self, recipe: Recipe) -> None:
        self._bind = _binder(recipe)

    def __call__(self, *arrays: NDArray[Any]) -> bool:
        """Takes the inputs and then the outputs, which overlap none of them, all of one shape.

        If it is false, NumPy must do the work: the loop is not compiled, or it met a NaN, whose
        bits depend on the order of operands.
        """
        if not (binding := self._bind(*map(_form, arrays))):
            return False
        code, table, work = binding
        function = code.function or code.warm(work)
        return function is not None and not function((table, *arrays))


class _Code:
    def __init__(self, variant: Variant) -> None:
        self.function: Callable[..., int] | None = None
        self._variant = variant
        self._work = 0.0

    def warm(self, work: int) -> Callable[..., int] | None:
        self._work += work
        if self._work >= _hot_work:
            self._work = -math.inf  # For good, if the host lacks LLVM or forbids new code.
            with contextlib.suppress(ImportError, OSError):
                self._load()
        return self.function

    def _load(self) -> None:
        from chip_worker.native import emitting, machine  # Most scripts never need LLVM.

        def compile_() -> bytes:
            return machine.compile_module(emitting.module(self._variant, name))

        name = "loop_" + hashlib.sha256(repr(self._variant).encode()).hexdigest()
        code = _once_for_all(_shared_folder / name, compile_) if _shared_folder else compile_()
        if code:
            self.function = machine.load(code, name)
        else:
            self._work = 0.75 * _hot_work  # It looks again soon.


def _once_for_all(file: Path, compile_: Callable[[], bytes]) -> bytes | None:
    """None while another process is at it. Nobody waits, since that one may be frozen."""
    with contextlib.suppress(FileExistsError), file.with_suffix(".claim").open("x"):
        (partial := file.with_suffix(".partial")).write_bytes(compile_())
        partial.replace(file)
    return file.read_bytes() if file.exists() else None


_code_of = functools.lru_cache(maxsize=4096)(_Code)


class _Binding(NamedTuple):
    code: _Code
    table: NDArray[np.int64]  # As `emitting` reads it.
    work: int


@functools.lru_cache(maxsize=4096)
def _binder(recipe: Recipe) -> Callable[..., _Binding | None]:
    """Equal layers of a model have equal recipes, and so warm each other."""

    @functools.lru_cache(maxsize=256)
    def bind(*forms: Form) -> _Binding | None:
        size = math.prod(forms[-1][1])
        if not size or any(shape != forms[-1][1] for _, shape, _ in forms):
            return None
        nest = _nest(forms)
        arrays = [
            (dtype.name, _spacing(stride, dtype.itemsize))
            for (dtype, _, _), stride in zip(forms, nest[-1][1:], strict=True)
        ]
        table = np.array([1, *(number for level in nest for number in level)], np.int64)
        work = (size + _WORK_OF_A_CALL) * (1 + len(recipe.instructions))
        return _Binding(_code_of(Variant(recipe, len(nest), tuple(arrays))), table, work)

    return bind


def _nest(forms: Sequence[Form]) -> list[list[int]]:
    """Each loop's count and every array's stride, outermost first, as the last output lies."""
    axes = zip(forms[-1][1], *(strides for _, _, strides in forms), strict=True)
    nest: list[list[int]] = []
    for side, *strides in sorted((x for x in axes if x[0] > 1), key=lambda x: -abs(x[-1])):
        if nest and nest[-1][1:] == [side * stride for stride in strides]:
            side *= nest.pop()[0]
        nest.append([side, *strides])
    return nest or [[1] + [0] * len(forms)]


def _spacing(stride: int, itemsize: int) -> Spacing:
    return "dense" if stride == itemsize else "strided" if stride else "repeated"
