"""Prepares a kernel's regions, and runs them on a core."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from chip_worker.errors import Code, PodError, used_at
from chip_worker.ir.program import Block, Op, Value
from chip_worker.mosaic import accesses, dmas, state, strays, vectors
from chip_worker.mosaic.core import Core
from chip_worker.mosaic.refs import KernelFault, OutOfRange
from chip_worker.mosaic.strays import Stray
from chip_worker.ops.elementwise import Function

Routine = Callable[[Core, Sequence[Any]], list[Any]]

# The functions of these take the core, and then the operands.
CORE_RULES = {**accesses.RULES, **dmas.RULES, **state.RULES}


class Interpreter:
    def __init__(self, kernel: str, reported: Collection[Op]) -> None:
        """A core keeps each result of the ops that are `reported`."""
        self.constants: dict[Value, Any] = {}
        self._kernel = kernel
        self._reported = reported

    def fault(self, fault: KernelFault, line: str) -> PodError:
        message = f"The Pallas kernel `{self._kernel}`{used_at(line)} {fault}"
        return PodError(Code.INVALID_ARGUMENT, message)

    def prepare(self, block: Block) -> Routine:
        steps = []
        for op, dying in zip(block.ops, _last_uses(block), strict=True):
            if op.name == "constant":
                self.constants[op.result] = op["value"]
            else:
                steps.append((op, self._function(op), dying))

        def run(core: Core, arguments: Sequence[Any]) -> list[Any]:
            values = core.values
            values.update(zip(block.parameters, arguments, strict=True))
            for op, function, dying in steps:
                try:
                    produced = function(core, *[values[value] for value in op.operands])
                except Exception as error:
                    produced = self._recover(core, op, error)
                if type(produced) is list:
                    values.update(zip(op.results, produced, strict=True))
                else:
                    values[op.results[0]] = produced
                for value in dying:
                    del values[value]
            return [values[value] for value in block.results]

        return run

    def _recover(self, core: Core, op: Op, error: Exception) -> Any:
        """The result of an op that failed over a stray. Any other failure ends the kernel."""
        operands = [core.values.get(value) for value in op.operands]
        stray = next((x for x in operands if isinstance(x, Stray)), None)
        produced: Any
        if isinstance(error, OutOfRange) and strays.can_make(op):
            produced = strays.made(op, operands, self.fault(error, op.source))
        elif isinstance(error, KernelFault):
            raise self.fault(error, op.source) from None
        elif stray is None or op.regions:
            raise PodError.wrap(error, f"in `{op.name}`{used_at(op.source)}") from None
        elif strays.can_make(op):
            produced = strays.made(op, operands, stray.error)
        elif strays.moves_nothing(op, operands):
            produced = []
        elif op.name in CORE_RULES:
            raise stray.error from None
        else:
            produced = strays.computed(op, operands, stray)
        if op in self._reported:
            core.scalars.append(0)
        return produced

    def _function(self, op: Op) -> Function:
        if op.name in CONTROL_RULES:
            return CONTROL_RULES[op.name](op, *map(self.prepare, op.regions))
        function = CORE_RULES[op.name](op) if op.name in CORE_RULES else _pure(vectors.prepare(op))
        return _reporting(function) if op in self._reported else function


def _pure(function: Function) -> Function:
    return lambda core, *operands: function(*operands)


def _reporting(function: Function) -> Function:
    def report(core: Core, *operands: Any) -> Any:
        result = function(core, *operands)
        core.scalars.append(float(result))
        return result

    return report


def _last_uses(block: Block) -> list[list[Value]]:
    """For each op, the block's own arrays that nothing needs once it has run."""
    own = {value for op in block.ops for value in op.results if value.size > 1}
    own.difference_update(block.results)
    dying = []
    for op in reversed(block.ops):
        touched = {value for each in op.walk() for value in each.operands + each.results}
        touched.update(x for each in op.walk() for region in each.regions for x in region.results)
        dying.append(list(touched & own))
        own -= touched
    return dying[::-1]


def _if(op: Op, then: Routine, otherwise: Routine) -> Function:
    return lambda core, chosen: then(core, ()) if chosen else otherwise(core, ())


def _for(op: Op, body: Routine) -> Function:
    def loop(core: Core, start: Any, stop: Any, step: Any, *initial: Any) -> list[Any]:
        carried = list(initial)
        for counter in range(int(start), int(stop), int(step)):
            core.launch.device.stop_if_aborted()
            carried = body(core, (np.int32(counter), *carried))
        return carried

    return loop


def _while(op: Op, condition: Routine, body: Routine) -> Function:
    may_spin = not any(inner.name == "dot_general" for inner in op.walk())

    def loop(core: Core, *initial: Any) -> list[Any]:
        device = core.launch.device
        goes_on, *carried = condition(core, initial)
        while goes_on:
            device.stop_if_aborted()
            device.run.spins += may_spin
            device.run.loop_source = op.source
            goes_on, *carried = condition(core, body(core, carried))
        return carried

    return loop


def _scope(op: Op, body: Routine) -> Function:
    return lambda core: body(core, ())


CONTROL_RULES: dict[str, Callable[..., Function]] = {
    "for": _for,
    "if": _if,
    "scope": _scope,
    "while": _while,
}
