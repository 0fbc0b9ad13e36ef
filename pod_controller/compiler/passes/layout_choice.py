"""Chooses each array's layout, as XLA's layout assignment does: constraints first, and they spread.

A layout spreads over the largest arrays first, so that where two meet, a small array is copied.
"""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator

from chip_worker.ir import layouts
from chip_worker.ir.layouts import Layout
from chip_worker.ir.program import PALLAS_CALL, Block, Op, Shape, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_control_flow, is_offloaded, is_steered, kind, traits
from pod_controller.compiler.analysis import buffers, graph, relayouts
from pod_controller.compiler.analysis.relayouts import Change
from pod_controller.compiler.cost import mxu

# A layout that pads an array this many times as much as its default is not worth keeping.
_MOST_PADDING = 2

# From one array's layout to a neighbour's, if it has one that goes with it.
Carry = Callable[[Layout], Layout | None]


def pads_little(value: Value, layout: Layout) -> bool:
    size = layouts.padded_bytes(value.dtype, value.shape, layout)
    return size <= _MOST_PADDING * layouts.footprint(value.dtype, value.shape)


def required(op: Op, at: int, layout: Layout) -> Layout:
    """The layout that an op needs in place of this one. Its results come after its operands."""
    value = (op.operands + op.results)[at]
    if is_steered(op) and not is_offloaded(op):  # SparseCores read arrays that have no tiles.
        return layouts.row_major(len(value.shape))
    if "layout" in op.attributes:  # The user's constraint.
        return tuple(op["layout"])
    if op.name not in ("convolution", "dot_general") or not mxu.uses_mxu(op):
        return layout
    order = relayouts.ordered(value.shape, layout)
    allowed = [axis for axis in order if axis in relayouts.allowed_minor(op)[at]]
    if set(order[: min(2, len(allowed))]).issubset(allowed):
        return layout
    # The first option keeps the most of the order that there is.
    pairs = itertools.permutations(allowed, min(2, len(allowed)))
    options = [relayouts.completed(value.shape, dict.fromkeys((*pair, *order))) for pair in pairs]
    if order[0] in allowed:  # Moving rows is far cheaper than moving lanes.
        options = [option for option in options if option[0] == order[0]]
    # For a few channels in a small batch, XLA moves parts of the image into the batch instead.
    options = [option for option in options if pads_little(value, option)]
    return min(options, key=lambda x: value.in_layout(x).padded_bytes, default=layout)


class Choice:
    """Attributes:
    of: The layout of every value outside reducers.
    floating: What is made of iotas, broadcasts and constants, and so comes in any layout.
    """

    def __init__(self, main: Block) -> None:
        self.of: dict[Value, Layout] = {}
        self.floating: set[Value] = set()
        self._edges: dict[Value, list[tuple[Value, Carry, float]]] = collections.defaultdict(list)
        self._offers: list[tuple[float, int, Value, Layout]] = []
        self._numbers = itertools.count()
        ops = list(_ops_within(main))
        for op in ops:
            self._link(op)

        for value in main.parameters:
            self._settle(value, value.layout, spreads=False)
        self._constrain(ops)
        for value in list(self.of):
            self._spread(value)
        for value in main.results:
            self._offer(value, value.layout, value.size)
        self._accept_offers()
        for op in sorted(ops, key=lambda op: kind(op) is not Kind.MATMUL):
            self._start_from_default(op)

    def _constrain(self, ops: list[Op]) -> None:
        for op in ops:
            if op.name in ("convolution", PALLAS_CALL) or "layout" in op.attributes:
                for at, value in enumerate(op.operands + op.results):
                    self._offer(value, required(op, at, value.layout), math.inf)
        self._accept_offers()

    def _start_from_default(self, op: Op) -> None:
        for at, value in enumerate(op.results, start=len(op.operands)):
            if value not in self.of and value not in self.floating:
                self._offer(value, required(op, at, value.layout), math.inf)
                self._accept_offers()

    def _offer(self, value: Value, layout: Layout, weight: float) -> None:
        if value not in self.of:
            heapq.heappush(self._offers, (-weight, next(self._numbers), value, layout))

    def _accept_offers(self) -> None:
        while self._offers:
            _, _, value, layout = heapq.heappop(self._offers)
            if value not in self.of:
                self._settle(value, layout, spreads=True)

    def _settle(self, value: Value, layout: Layout, *, spreads: bool) -> None:
        self.of[value] = layout
        if spreads:
            self._spread(value)

    def _spread(self, value: Value) -> None:
        for neighbour, carry, weight in self._edges[value]:
            if neighbour in self.of or (value in self.floating and neighbour not in self.floating):
                continue
            layout = carry(self.of[value])
            if layout is None:
                continue
            if weight == math.inf:  # They are one array, so nothing may come between.
                self._settle(neighbour, layout, spreads=True)
            elif carry is _same or pads_little(neighbour, layout):
                self._offer(neighbour, layout, weight)

    def _link(self, op: Op) -> None:
        if _floats(op, self.floating):
            self.floating.update(op.results)
        if is_control_flow(op):
            self._link_regions(op)
        elif op.name == "transpose":
            (operand,), order = op.operands, op["permutation"]
            forward = functools.partial(
                _mapped, op.result.shape, {x: at for at, x in enumerate(order)}
            )
            backward = functools.partial(_mapped, operand.shape, dict(enumerate(order)))
            self._join(operand, op.result, forward, backward)
        elif op.name == "reshape":
            old, new = op.operands[0], op.result
            there = functools.partial(_reshaped, old.shape, new.shape)
            back = functools.partial(_reshaped, new.shape, old.shape)
            # If it takes a copy anyway, that is the place for two layouts to meet.
            is_free = relayouts.through_reshape(old.shape, old.layout, new.shape)[1] is Change.NONE
            self._join(old, new, there, back, old.size if is_free else old.size / 2)
        elif kind(op) is Kind.REDUCTION:
            operand = op.operands[0]
            kept = [axis for axis in range(len(operand.shape)) if axis not in op["dimensions"]]
            for result in op.results:
                carry = functools.partial(
                    _mapped, result.shape, {x: at for at, x in enumerate(kept)}
                )
                self._edges[operand].append((result, carry, 0))
        for at, result in relayouts.linked(op):
            operand = op.operands[at]
            if at == 0 and "in_place" in op.attributes:
                self._join(operand, result, _same, _same, math.inf)
            elif operand.shape == result.shape:
                self._join(operand, result, _same, _same)
            else:
                forward = functools.partial(_resized, operand.shape, result.shape)
                backward = functools.partial(_resized, result.shape, operand.shape)
                self._join(operand, result, forward, backward)

    def _link_regions(self, op: Op) -> None:
        for first, *others in buffers.passed_through(op):
            for other in others:
                self._join(first, other, _same, _same)
        state: Iterator[tuple[Value, ...]]
        if kind(op) is Kind.LOOP:
            state = zip(op.results, op.condition.parameters, op.body.parameters, strict=True)
        else:
            state = zip(*(branch.parameters for branch in op.regions), strict=True)
        for first, *others in state:
            for other in others:
                self._join(first, other, _same, _same, math.inf)

    def _join(self, a: Value, b: Value, forward: Carry, backward: Carry, weight: float = 0) -> None:
        if len(a.shape) > 1 or len(b.shape) > 1:
            weight = weight or min(a.size, b.size)
            self._edges[a].append((b, forward, weight))
            self._edges[b].append((a, backward, weight))


def _ops_within(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        if is_control_flow(op):
            for region in op.regions:
                yield from _ops_within(region)


def _floats(op: Op, floating: set[Value]) -> bool:
    if kind(op) is Kind.CONSTANT or graph.repeats(op):
        return True
    if traits(op).aliasing is Aliasing.UPDATES:
        return False
    return kind(op) in (Kind.ELEMENTWISE, Kind.MOVE, Kind.VIEW) and floating.issuperset(op.operands)


def _same(layout: Layout) -> Layout:
    return layout


def _mapped(shape: Shape, axes: dict[int, int], layout: Layout) -> Layout:
    return relayouts.completed(shape, [axes[axis] for axis in layout if axis in axes])


def _resized(old: Shape, new: Shape, layout: Layout) -> Layout:
    return relayouts.completed(new, relayouts.ordered(old, layout))


def _reshaped(old: Shape, new: Shape, layout: Layout) -> Layout | None:
    nearest, change = relayouts.through_reshape(old, layout, new)
    return None if change is Change.LANES else nearest
