"""Gives each array the layout that was chosen for it, and copies it where an op needs another.

Afterwards every transpose and reshape is a bitcast, and a `copy` says what it `moves`.
"""

import dataclasses
from collections.abc import Sequence

from chip_worker.ir.layouts import LANES, SUBLANES, Layout
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import is_control_flow, kind
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import graph, relayouts
from pod_controller.compiler.analysis.relayouts import Change
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes import layout_choice


def assign_layouts(main: Block, target: Target) -> Block:
    choice = layout_choice.Choice(main)
    chosen = {
        value: value.in_layout(layout)
        for value, layout in choice.of.items()
        if layout != value.layout
    }
    floating = {chosen.get(value, value) for value in choice.floating}
    laid_out = rewriting.everywhere(main, lambda block: rewriting.substitute(block, chosen))
    block = _Copier(floating).block(laid_out, main.results)
    # What needed no copy may still differ in where it has its dimensions of length 1.
    ends = zip(block.results, main.results, strict=True)
    exact = {new: new.in_layout(old.layout) for new, old in ends if new.layout != old.layout}
    return rewriting.substitute(block, exact)


class _Copier:
    """Rewrites one block."""

    def __init__(self, floating: set[Value]) -> None:
        self._floating = floating
        self._ops: list[Op] = []
        self._copies: dict[tuple[Value, Layout], Value] = {}
        self._sources: dict[Value, str] = {}

    def block(self, block: Block, like: Sequence[Value]) -> Block:
        """Its results are to be laid out `like` these."""
        for op in block.ops:
            if is_control_flow(op):
                self._control_flow(op)
            elif graph.is_bitcast(op):
                self._bitcast(op)
            else:
                self._op(op)
            self._sources |= dict.fromkeys(op.results, op.source)
        results = tuple(
            self._in_layout(value, wanted.layout, self._sources.get(value, ""))
            for value, wanted in zip(block.results, like, strict=True)
        )
        return Block(block.parameters, tuple(self._ops), results, block.borrowed)

    def _is_exempt(self, value: Value) -> bool:
        """What fits in a register is rearranged there, and the host's memory has no tiles."""
        return (
            value in self._floating or value.size <= LANES * SUBLANES or value.space is Space.HOST
        )

    def _in_layout(self, value: Value, layout: Layout, source: str) -> Value:
        change = relayouts.change(value.shape, value.layout, layout)
        if change is Change.NONE or self._is_exempt(value):
            return value
        if (value, layout) not in self._copies:
            self._copies[value, layout] = value.in_layout(layout)
            self._copy(value, self._copies[value, layout], change, source)
        return self._copies[value, layout]

    def _copy(
        self, value: Value, result: Value, change: Change, source: str, *, reshapes: bool = False
    ) -> None:
        copy = Op("copy", (value,), (result,), {"moves": change.value}, (), source)
        if not reshapes and relayouts.turns_tiles(value.shape, value.layout, result.layout):
            copy = copy.with_attributes(turns_tiles=1)
        self._ops.append(copy)

    def _emit(self, op: Op, natural: Layout, least: Change = Change.NONE) -> None:
        """An op whose one result comes out in the `natural` layout."""
        change = relayouts.change(op.result.shape, natural, op.result.layout)
        if change is Change.NONE or least is Change.LANES:
            change = least
        if change is Change.NONE or self._is_exempt(op.result):
            self._ops.append(op)
            return
        made = op.result.in_layout(natural)
        self._ops.append(dataclasses.replace(op, results=(made,)))
        self._copy(made, op.result, change, op.source, reshapes=op.name == "reshape")

    def _bitcast(self, op: Op) -> None:
        (operand,) = op.operands
        if op.name == "reshape":
            self._emit(
                op, *relayouts.through_reshape(operand.shape, operand.layout, op.result.shape)
            )
        else:
            self._emit(op, tuple(op["permutation"].index(axis) for axis in operand.layout))

    def _op(self, op: Op) -> None:
        if op.operands and kind(op) is Kind.VIEW and any(relayouts.linked(op)):
            # It is cheaper to copy a slice than what it is cut from.
            operand = op.operands[0]
            if operand in self._floating:
                self._ops.append(op)
            else:
                self._emit(op, relayouts.completed(op.result.shape, operand.layout))
            return
        operands = list(op.operands)
        for at, result in relayouts.linked(op):
            if operands[at].layout != result.layout and operands[at].space is result.space:
                layout = _like(operands[at], result)
                operands[at] = self._in_layout(operands[at], layout, op.source)
        for at, value in enumerate(operands):
            if (layout := layout_choice.required(op, at, value.layout)) != value.layout:
                operands[at] = self._in_layout(value, layout, op.source)
        if any(new is not old for new, old in zip(operands, op.operands, strict=True)):
            op = dataclasses.replace(op, operands=tuple(operands))
        if kind(op) is Kind.MATMUL:
            self._emit(op, layout_choice.required(op, len(operands), op.result.layout))
        else:
            self._ops.append(op)

    def _control_flow(self, op: Op) -> None:
        entering = op.body.parameters
        skipped = len(op.operands) - len(entering)  # A branch's number.
        given = zip(op.operands[skipped:], entering, strict=True)
        operands = [self._in_layout(value, inside.layout, op.source) for value, inside in given]
        regions = []
        for region in op.regions:
            is_condition = kind(op) is Kind.LOOP and region is op.condition
            like = region.results if is_condition else op.results
            regions.append(_Copier(self._floating).block(region, like))
        operands = [*op.operands[:skipped], *operands]
        self._ops.append(dataclasses.replace(op, operands=tuple(operands), regions=tuple(regions)))


def _like(value: Value, other: Value) -> Layout:
    """Its layout, with the dimensions that matter to both in the order that `other` has them."""
    shared = [
        axis for axis in relayouts.ordered(other.shape, other.layout) if value.shape[axis] != 1
    ]
    in_turn = iter(shared)
    return tuple(next(in_turn) if axis in shared else axis for axis in value.layout)
