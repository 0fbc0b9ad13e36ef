"""Gives each op the line that the user would edit, which is not always the one that made it.

- What a thin wrapper does belongs to the line that calls it.
- What `scan`, `grad` and the like add belongs to the lines that make or read those arrays.
- A resharding belongs to the constraint that asks for it.
- An installed package that holds the whole model is the user's code.

Only call stacks are read, never the files, which may be on another machine.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir

from chip_worker.ir.program import Block, Op
from chip_worker.ir.traits import Kind
from chip_worker.ops import OPS, is_control_flow, kind
from pod_controller.compiler.analysis import origins
from pod_controller.compiler.frontend import modules
from pod_controller.compiler.frontend.sources import Frame, Line, Owner, Stack, user_line

# These three sets are of JAX's primitives, with "" for an op of XLA's own.
# The first only say where or how an array is kept.
_ANNOTATIONS = {"device_put", "layout_constraint", "name", "reshard", "sharding_constraint"}
# These come with a matmul or its gradient, and make a wrapper no thicker.
_INCIDENTAL = {
    *("add_any", "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", ""),
}
# With these a transformation slices, stacks and adds up, around the function that it calls.
_PLUMBING = {
    *("add_any", "broadcast_in_dim", "closed_call", "concatenate", "cond", "dynamic_slice"),
    *("dynamic_update_slice", "empty", "remat2", "shard_map", "slice", "squeeze", "stack"),
    *("unstack", "while", ""),
}

_RESHARDING = {"all_gather", "all_to_all", "collective_permute"}
_WRITTEN_COLLECTIVES = {"all_gather", "all_gather_invariant", "all_to_all", "ppermute"}
_REARRANGING = {"reshape", "transpose"}

# A package with matmuls in so many places, all under one line of the user's, is a model.
_LEAST_MODEL_MATMULS = 4

_Function = tuple[str, str, int]


def credit_constraints(module: Any) -> None:
    """XLA gives a resharding the location of an op beside it. The constraint is now a copy."""
    for copy in modules.find_ops(module.operation, ["mhlo.copy"]):
        if _primitive(copy) in _ANNOTATIONS:
            for collective in _reshardings_before(copy):
                collective.location = copy.location


def _reshardings_before(copy: Any) -> Iterator[Any]:
    """Those that serve it alone. It spreads back through ops that need no other device."""
    waiting = list(copy.operands)
    while waiting:
        value = waiting.pop()
        if isinstance(value.owner, ir.Block) or len(list(value.uses)) > 1:
            continue
        op = value.owner.operation
        name = op.name.partition(".")[2]
        if name in _RESHARDING:
            if _primitive(op) not in _WRITTEN_COLLECTIVES:
                yield op
                waiting += op.operands
        elif name in _REARRANGING or (name in OPS and OPS[name].kind is Kind.ELEMENTWISE):
            waiting += op.operands


def _primitive(operation: Any) -> str:
    line = user_line(operation.location)
    return line.primitive if isinstance(line, Line) else ""


def attribute(main: Block, name: str) -> Block:
    """`name` is the program's, as `jit_step`."""
    return _attribute(main, _Calls(list(main.walk()), name.partition("_")[2]))


class _Calls:
    """Which of the user's functions call which, and what each of them does."""

    def __init__(self, ops: Sequence[Op], entry: str) -> None:
        made = {(x.source.stack, x.source.primitive) for x in ops if isinstance(x.source, Line)}
        trusted = Owner.PACKAGE if _is_model_installed(ops) else Owner.USER
        stacks = {stack for stack, _ in made}
        self._frames = {stack: _inside(stack.nearest(trusted), entry) for stack in stacks}
        self._calling = {frame for frames in self._frames.values() for frame in frames[1:]}
        self._transforming = {self._frames[x[0]][0] for x in made if self.is_plumbing(*x)}
        wrappers = self._wrappers(made)
        self.lines = {stack: self._line(frames, wrappers) for stack, frames in self._frames.items()}

    def is_plumbing(self, stack: Stack, primitive: str) -> bool:
        """Whether it was made by a call that also runs other code of the user's."""
        if primitive == "scan":  # JAX caches these, with the frames of the first scan that it saw.
            return True
        frame = self._frames[stack][0]
        # The user's own `f(x).T` starts where `f(x)` does, so there a transpose is no sign.
        is_rearranged_for_it = frame != stack.frames[0] and primitive in _INCIDENTAL
        return frame in self._calling and (primitive in _PLUMBING or is_rearranged_for_it)

    def _wrappers(self, made: Iterable[tuple[Stack, str]]) -> set[_Function]:
        """Functions that only annotate, and those that do one thing for several lines."""
        work: dict[_Function, dict[str, set[tuple[Frame, str]]]] = collections.defaultdict(dict)
        annotating: set[_Function] = set()
        working: set[_Function] = set()
        for stack, primitive in made:
            frames = self._frames[stack]
            for frame, caller in itertools.pairwise(frames):
                function, done = _function(frame), set()
                if primitive in _ANNOTATIONS:
                    annotating.add(function)
                elif primitive not in _INCIDENTAL:
                    working.add(function)
                    # Passing its arguments on is one thing, whatever the callee does.
                    done.add((frame, primitive if frame == stack.frames[0] else ""))
                if caller not in self._transforming:
                    work[function].setdefault(str(caller), set()).update(done)
        return (annotating - working) | {
            function
            for function, by_caller in work.items()
            if len(by_caller) > 1 and all(len(done) <= 1 for done in by_caller.values())
        }

    def _line(self, frames: Sequence[Frame], wrappers: set[_Function]) -> str:
        for frame, caller in itertools.pairwise(frames):
            if _function(frame) not in wrappers or caller in self._transforming:
                return str(frame)
        return str(frames[-1])


def _function(frame: Frame) -> _Function:
    """Lambdas share their name, so their line tells them apart."""
    return frame.file, frame.function, frame.line if frame.function.endswith("<lambda>") else 0


def _inside(frames: list[Frame], entry: str) -> list[Frame]:
    """Without the callers of the jitted function, which would be the same for every op."""
    for at in reversed(range(len(frames))):
        if _letters(frames[at].function.rpartition(".")[2]) == _letters(entry):
            return frames[: at + 1]
    return frames


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _is_model_installed(ops: Sequence[Op]) -> bool:
    matmuls = (op.source for op in ops if kind(op) is Kind.MATMUL)
    users, places = set(), set()
    for stack in {line.stack for line in matmuls if isinstance(line, Line)}:
        user = stack.nearest()[0]
        users.add(user)
        inner = stack.frames[: stack.frames.index(user)]
        places.add(tuple(frame for frame in inner if frame.owner is Owner.PACKAGE))
    return len(users) == 1 and len(places) >= _LEAST_MODEL_MATMULS


def _attribute(block: Block, calls: _Calls) -> Block:
    ops = [
        dataclasses.replace(op, regions=tuple(_attribute(x, calls) for x in op.regions))
        if op.regions and kind(op) is not Kind.PALLAS
        else op
        for op in block.ops
    ]
    own: dict[Op, str] = {}
    lines: dict[Op, str] = {}  # Empty where it is still to be found.
    for op in ops:
        own[op] = lines[op] = op.source
        if isinstance(line := op.source, Line):
            own[op] = calls.lines[line.stack]
            is_plumbing = calls.is_plumbing(line.stack, line.primitive) and not is_control_flow(op)
            lines[op] = "" if is_plumbing else own[op]
    _borrow_lines(ops, lines)
    sources = (lines[op] or own[op] for op in ops)
    return block.with_ops(
        op if source == op.source else dataclasses.replace(op, source=source)
        for op, source in zip(ops, sources, strict=True)
    )


def _borrow_lines(ops: Sequence[Op], lines: dict[Op, str]) -> None:
    """An op with no line takes its reader's. One that stores, or has no reader, its maker's."""
    read: origins.Lines = {}
    for op in reversed(ops):
        if not lines[op] and kind(op) is not Kind.MOVE:
            lines[op] = next(filter(None, map(read.get, op.results)), "")
        origins.note_operands(op, lines[op], read)
    made: origins.Lines = {}
    for op in ops:
        if not lines[op]:
            # An index says nothing of whose the array is. Nor does the stack that is updated.
            arrays = [x for x in reversed(op.operands) if x.size > 1] or op.operands
            found = [*map(made.get, arrays), *map(read.get, (*op.results, *arrays))]
            lines[op] = next(filter(None, found), "")
        origins.note_results(op, lines[op], made)


def credit_gradients(main: Block) -> Block:
    """Gives each op of PyTorch's backward pass, whose stack is not the user's, a forward line.

    It reads a weight or a saved activation, and takes the line that first read that. One that
    reads only other gradients stays with them.
    """
    lines: origins.Lines = {}  # Of what the forward pass reads, and of views of it.
    made: origins.Lines = {}
    ops = []
    for op in main.ops:
        source, arrays = op.source, [value for value in op.operands if value.size > 1]
        if isinstance(source, Line) and source.stack.nearest()[0].owner < Owner.FRAMEWORK:
            lines |= {value: source for value in arrays if value not in lines}
        else:
            forward = next(filter(None, map(lines.get, arrays)), "")
            source = forward or next(filter(None, map(made.get, arrays)), source)
            if forward and len(op.operands) == 1:
                lines |= dict.fromkeys(op.results, forward)
        made |= dict.fromkeys(op.results, source)
        ops.append(op if source == op.source else dataclasses.replace(op, source=source))
    return main.with_ops(ops)
