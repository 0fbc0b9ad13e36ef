"""Runs a loop on the vector unit, one tile at a time through the scratchpad.

A `vector_loop` op's region holds elementwise ops of one shape, and reductions of their results.
The compiler's plan for it is in its attributes:

- `shape` and `tile`: the space to cover, and how much of it is covered at once;
- `offsets`: where in VMEM each of the region's values lives, in the order of `kernel_values`;
- `vmem_bytes`: all that the plan takes, double buffers included.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Shape, Value
from chip_worker.native import Loop
from chip_worker.ops import arithmetic, elementwise, fusing
from chip_worker.ops.combiners import COMBINERS, Combiner
from chip_worker.scratchpad import Scratchpad

Window = tuple[slice, ...]


def kernel_values(body: Block) -> list[Value]:
    return [*body.parameters, *(op.result for op in body.ops)]


def tile_counts(shape: Shape, tile: Shape) -> list[int]:
    return [-(-side // max(step, 1)) for side, step in zip(shape, tile, strict=True)]


class Kernel:
    def __init__(self, op: Op, scratchpad: Scratchpad) -> None:
        (body,) = op.regions
        self._shape: Shape = op["shape"]
        self._tile: Shape = op["tile"]
        self._tiles = math.prod(tile_counts(self._shape, self._tile))
        scratchpad.admit(op["vmem_bytes"], self._tiles, op.source)

        values = kernel_values(body)
        register = {value: number for number, value in enumerate(values)}
        reducing = [inner for inner in body.ops if inner.name == "reduce"]
        read = {value for inner in body.ops for value in inner.operands}
        stages = list(fusing.stages(body))
        self._stages = [_Stage(stage, register, read, set(body.results)) for stage in stages]
        self._reductions = [_Reduction(inner, register, self._tile) for inner in reducing]
        self._outputs = [
            (register[value], value.dtype)
            for stage in stages
            for value in stage.writes
            if value in body.results
        ]
        self._results = [register[value] for value in body.results]
        # A reduction's initial value is the one kind of parameter that is not tiled.
        self._inputs = [register[value] for value in body.parameters if value.shape == self._shape]
        offsets = op["offsets"]

        @functools.cache
        def buffers(tile: Shape) -> list[Any]:
            return [
                scratchpad.buffer(offset, dtypes.compute_dtype(value.dtype), tile)
                if value.shape == self._shape
                else None
                for value, offset in zip(values, offsets, strict=True)
            ]

        self._buffers = buffers

    def __call__(self, *operands: Array) -> list[Array]:
        whole = {number: np.empty(self._shape, dtype) for number, dtype in self._outputs}
        for reduction in self._reductions:
            whole[reduction.result] = reduction.start(operands)
        if self._tiles == 1:
            self._run_tile(operands, whole, None, self._shape)
        else:
            sides = zip(self._shape, self._tile, strict=True)
            spans = [
                [slice(at, min(at + step, side)) for at in range(0, side, max(step, 1))]
                for side, step in sides
            ]
            for window in itertools.product(*spans):
                tile = tuple(span.stop - span.start for span in window)
                self._run_tile(operands, whole, window, tile)
        for reduction in self._reductions:
            whole[reduction.result] = reduction.finish(whole[reduction.result])
        return [whole[number] for number in self._results]

    def _run_tile(
        self,
        operands: tuple[Array, ...],
        whole: dict[int, Array],
        window: Window | None,
        tile: Shape,
    ) -> None:
        # Operands and results in the vector unit's own types are used where they lie: copying them
        # through their buffers, as the hardware's DMA does, would change nothing but speed.
        buffers, outputs = self._buffers(tile), whole
        registers = [*map(np.asarray, operands), *buffers[len(operands) :]]
        if window:
            for number in self._inputs:
                registers[number] = operands[number][window]
            outputs = {number: whole[number][window] for number, _ in self._outputs}
        for stage in self._stages:
            if not stage.run_natively(registers, outputs, tile):
                stage.run(registers, outputs, buffers)
        for reduction in self._reductions:
            piece = _widened(registers[reduction.operand], buffers[reduction.operand])
            reduction.add(whole[reduction.result], piece, window)


class _Stage:
    """A register may hold a value in its narrow type, until NumPy needs it widened."""

    def __init__(
        self, stage: fusing.Stage, register: dict[Value, int], read: set[Value], results: set[Value]
    ) -> None:
        self._loop = Loop(stage.recipe) if stage.recipe else None
        self._reads = [register[value] for value in stage.reads]
        self._writes = [(register[x], dtypes.compute_dtype(x.dtype)) for x in stage.writes]
        leaving = [value for value in stage.writes if value in results]
        self._wide_outputs = [register[x] for x in leaving if not dtypes.is_narrow(x.dtype)]
        self._narrow_outputs = [register[x] for x in leaving if dtypes.is_narrow(x.dtype)]
        # The compiler has widened the values that need not be rounded.
        self._steps: list[tuple[elementwise.Function, list[int], int]] = [
            (
                arithmetic.flush
                if _is_plain_copy(op, op.result not in read)
                else _writing_to_out(elementwise.prepare(op, is_observed=op.result in read)),
                [register[value] for value in op.operands],
                register[op.result],
            )
            for op in stage.ops
        ]

    def run(self, registers: list[Array], outputs: dict[int, Array], buffers: list[Array]) -> None:
        for number in self._reads:
            registers[number] = _widened(registers[number], buffers[number])
        for number in self._wide_outputs:
            registers[number] = outputs[number]
        for function, arguments, result in self._steps:
            function(*[registers[number] for number in arguments], out=registers[result])
        for number in self._narrow_outputs:
            dtypes.assign(outputs[number], registers[number])

    def run_natively(self, registers: list[Array], outputs: dict[int, Array], tile: Shape) -> bool:
        """It writes to no buffer, since the plan lets one overlap those that are still read."""
        if not self._loop:
            return False
        results = {
            number: outputs[number] if number in outputs else np.empty(tile, dtype)
            for number, dtype in self._writes
        }
        if not self._loop(*[registers[number] for number in self._reads], *results.values()):
            return False
        for number, result in results.items():
            registers[number] = result
        return True


class _Reduction:
    """Folds tiles into a total, which keeps the reduced axes with length 1 until the end."""

    def __init__(self, op: Op, register: dict[Value, int], tile: Shape) -> None:
        self.operand, self._initial = (register[value] for value in op.operands)
        self.result = register[op.result]
        self._type = op.result
        self._axes: Shape = op["dimensions"]
        self._combine = COMBINERS[op["combiner"]]
        counts = tile_counts(op.operands[0].shape, tile)
        self._accumulator = self._combine.accumulator(
            dtypes.compute_dtype(op.result.dtype), math.prod(counts[axis] for axis in self._axes)
        )
        sides = enumerate(op.operands[0].shape)
        self._total_shape = tuple(1 if axis in self._axes else side for axis, side in sides)

    def start(self, operands: tuple[Array, ...]) -> Array:
        total = np.empty(self._total_shape, self._accumulator)
        total[...] = dtypes.widen(operands[self._initial])
        return total

    def add(self, total: Array, piece: Array, window: Window | None) -> None:
        if window:
            spans = enumerate(window)
            total = total[tuple(slice(None) if at in self._axes else span for at, span in spans)]
        self._combine(total, self._combine.reduce(piece, self._axes), out=total)

    def finish(self, total: Array) -> Array:
        return dtypes.narrow(total.reshape(self._type.shape), self._type.dtype)


def _widened(piece: Array, buffer: Array) -> Array:
    if piece.dtype == buffer.dtype:
        return piece
    if 0 not in piece.strides:
        return dtypes.assign(buffer, piece)
    # A broadcast operand has few distinct elements, and only they need converting.
    distinct = piece[tuple(slice(None if stride else 1) for stride in piece.strides)]
    wide = distinct.astype(buffer.dtype, order="C")
    strides = [
        step if stride else 0 for stride, step in zip(piece.strides, wide.strides, strict=True)
    ]
    return np.ndarray(piece.shape, wide.dtype, wide, 0, strides)


def _is_plain_copy(op: Op, only_leaves: bool) -> bool:
    """A value is rounded as it leaves the kernel, so a convert just before need not do it too."""
    if op.name != "convert" or op.operands[0].dtype != np.float32:
        return False
    return only_leaves and dtypes.compute_dtype(op.result.dtype) == np.float32


def _writing_to_out(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, np.ufunc | Combiner | arithmetic.Flushing):
        return function

    def write(*operands: Array, out: Array) -> None:
        out[...] = function(*operands)

    return write
