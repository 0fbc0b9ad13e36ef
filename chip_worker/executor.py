"""Prepares a program for one device, and runs it as a loop over the prepared steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chip_worker import ops
from chip_worker.errors import PodError, used_at
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.mosaic.call import Call
from chip_worker.mosaic.remote import Inbox
from chip_worker.mosaic.signature import describe
from chip_worker.network.exchange import Exchange
from chip_worker.network.links import Router
from chip_worker.network.mailbox import aborted
from chip_worker.ops import flipping, inlining
from chip_worker.ops.collectives import Collective, Participant
from chip_worker.ops.control import Routine, Run
from chip_worker.ops.elementwise import Function
from chip_worker.scratchpad import Scratchpad

# A result this small that needs no argument is computed once, when the program is loaded.
_FOLDED_ELEMENTS = 4096


class Executable:
    """It is the `control.Device` that rules see."""

    def __init__(
        self, main: Block, participant: Participant, router: Router, scratchpad: Scratchpad
    ) -> None:
        self.sites: list[str] = []  # A description of each collective and Pallas kernel.
        self.participant = participant
        self.scratchpad = scratchpad
        self.run: Run
        self._router = router
        self._mailbox = router.mailboxes[participant.device]
        self._inbox: Inbox | None = None
        self._has_peers = False  # Whether a Pallas kernel sends to other devices.
        for op in main.walk():
            self._has_peers |= bool(op.get("communicates"))
            if ops.kind(op) is Kind.KERNEL and inlining.is_inlined(ops.traits(op)):
                scratchpad.admit(op["vmem_bytes"], op["tiles"], op.source)
        self._main = self.prepare_block(inlining.inline(main))

    def __call__(self, run: Run, arguments: list[Array]) -> list[Array]:
        self.run = run
        try:
            results = self._main(arguments)
            if self._has_peers:
                self._current_inbox().close()
        finally:
            self._inbox = None
        return [_standalone(result) for result in results]

    def _current_inbox(self) -> Inbox:
        if not self._inbox:
            self._inbox = Inbox(self._router, self.participant, self.run.number)
        return self._inbox

    def stop_if_aborted(self) -> None:
        if self._mailbox.is_closed(self.run.number):
            raise aborted()

    def prepare_block(self, block: Block) -> Routine:
        block = flipping.flip_scattered_dots(block)
        values = [*block.parameters, *(value for op in block.ops for value in op.results)]
        slot = {value: number for number, value in enumerate(values)}
        constants: list[Any] = [None] * len(values)
        steps = []
        for op, dying in zip(block.ops, block.last_uses(), strict=True):
            function = self._prepare_op(op)
            reads, writes, frees = (
                [slot[v] for v in vs] for vs in (op.operands, op.results, dying)
            )
            if _can_fold(op) and all(constants[number] is not None for number in reads):
                produced = function(*[constants[number] for number in reads])
                constants[writes[0]] = produced[0] if type(produced) is list else produced
            else:
                steps.append((op, function, reads, writes, frees))
        results = [slot[value] for value in block.results]

        def run(arguments: list[Array]) -> list[Array]:
            slots = constants.copy()
            slots[: len(arguments)] = arguments
            arguments.clear()
            is_closed, number = self._mailbox.is_closed, self.run.number
            for op, function, reads, writes, frees in steps:
                if is_closed(number):
                    raise aborted()
                try:
                    produced = function(*[slots[at] for at in reads])
                except Exception as error:
                    raise PodError.wrap(error, f"in `{op.name}`{used_at(op.source)}") from None
                if type(produced) is list:
                    for at in reversed(writes):
                        slots[at] = produced.pop()
                else:
                    slots[writes[0]] = produced
                for at in frees:
                    slots[at] = None
            return [slots[at] for at in results]

        return run

    def _prepare_op(self, op: Op) -> Function:
        if ops.kind(op) in (Kind.COLLECTIVE, Kind.EXCHANGE):
            return self._prepare_collective(op)
        if ops.kind(op) is Kind.PALLAS:
            self.sites.append(describe(op))
            return Call(op, self, len(self.sites) - 1, self._current_inbox)
        if ops.traits(op).needs_device:
            return ops.prepare(op, self)
        return ops.prepare(op)

    def _prepare_collective(self, op: Op) -> Function:
        collective: Collective = ops.prepare(op, self.participant)
        site, device = len(self.sites), self.participant.device
        self.sites.append(op.name + used_at(op.source))

        def communicate(*operands: Array) -> list[Array]:
            run = self.run
            run.occurrences[site] += 1
            if "parts" in op.attributes:
                run.note_call(op, operands)
            exchange = Exchange(self._router, device, run.number, site, run.occurrences[site])
            return collective(exchange, operands)

        return communicate


def _can_fold(op: Op) -> bool:
    if len(op.results) != 1 or ops.is_control_flow(op) or not ops.is_pure(op):
        return False
    return ops.kind(op) is Kind.CONSTANT or _takes_no_ram(op) or _are_small(op.results)


def _takes_no_ram(op: Op) -> bool:
    """NumPy repeats elements with a stride of 0."""
    return op.name in ("broadcast_in_dim", "iota")


def _are_small(values: Sequence[Value]) -> bool:
    return all(value.size <= _FOLDED_ELEMENTS for value in values)


def _standalone(array: Array) -> Array:
    """A result that outlives its program must not keep a larger array alive, or pose as one."""
    array = np.asarray(array)
    base = array.base
    while isinstance(base, np.ndarray) and isinstance(base.base, np.ndarray):
        base = base.base
    is_all = base is None or (isinstance(base, np.ndarray) and base.nbytes == array.nbytes)
    return array if is_all and array.flags.c_contiguous else array.copy()
