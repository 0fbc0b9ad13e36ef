"""Runs a `pallas_call` on one device."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Space, Value
from chip_worker.mosaic import refs
from chip_worker.mosaic.core import Core, Launch
from chip_worker.mosaic.dataflow import Dataflow
from chip_worker.mosaic.interpreter import Interpreter
from chip_worker.mosaic.pipeline import Pipe
from chip_worker.mosaic.placement import Placement
from chip_worker.mosaic.refs import KernelFault, Ref
from chip_worker.mosaic.remote import Inbox, Place
from chip_worker.mosaic.semaphores import Address
from chip_worker.mosaic.signature import Signature
from chip_worker.mosaic.turns import Turns
from chip_worker.ops.control import Device


class Call:
    def __init__(self, op: Op, device: Device, site: int, inbox: Callable[[], Inbox]) -> None:
        """`inbox` gives that of the run that is under way."""
        self._op = op
        self._device = device
        self._site = site
        self._inbox = inbox
        self._signature = signature = Signature(op)
        self._flow = Dataflow(op, signature)
        self._placement = Placement(op, signature, self._flow)
        reported = self._flow.from_data if op.get("reports_scalars") else ()
        self._interpreter = Interpreter(op["kernel"], reported)
        *self._index_maps, self._body = map(self._interpreter.prepare, op.regions)
        device.scratchpad.admit(op["vmem_bytes"], 1, op.source)

    def __call__(self, *operands: Array) -> list[Array]:
        op, signature, run, inbox = self._op, self._signature, self._device.run, self._inbox()
        run.occurrences[self._site] += 1
        launch = Launch(
            self._device,
            inbox,
            self._site,
            run.occurrences[self._site],
            signature.sides([int(side) for side in operands[: signature.dynamic_sides]]),
            signature.cores,
            Turns(signature.cores),
            has_peers=bool(op["communicates"]),
        )
        arrays = self._arrays(operands)
        whole = self._whole_refs(arrays)
        cores = [self._core(launch, number, whole) for number in range(signature.cores)]
        inbox.store = functools.partial(_store, cores)
        self._carry_in(cores[0], whole)
        launch.turns.run([functools.partial(self._run, core, arrays) for core in cores])
        self._carry_out(cores[0], whole)
        self._check_semaphores(launch)
        if "parts" in op.attributes:
            scalars = np.array([scalar for core in cores for scalar in core.scalars])
            self._device.run.note_call(self._op, operands, scalars.tobytes())
        inbox.store = lambda *arguments: None  # Or it would keep the arrays alive.
        places = range(signature.inputs, len(arrays))
        made = [
            whole[x].read() if (x := signature.refs[at]) in whole else arrays[at] for at in places
        ]
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(made, op.results, strict=True)]

    def _arrays(self, operands: tuple[Array, ...]) -> list[Array]:
        """The tables, inputs and results. Integers have no sign inside a kernel."""
        signature, aliases = self._signature, self._op["aliases"]
        arrays = []
        for at, (value, ref) in enumerate(zip(signature.arrays, signature.refs, strict=False)):
            shape = value.shape if len(value.shape) == len(ref.shape) else ref.shape
            place = signature.dynamic_sides + at
            if at < signature.inputs:
                # A stored array never changes, so the kernel writes to a copy.
                is_written = place in aliases or ref in self._flow.dma_targets
                is_written |= ref.space is Space.SEMAPHORE
                array = np.array(operands[place], order="C", copy=is_written or None)
                arrays.append(array.view(ref.dtype).reshape(shape))
            elif (alias := aliases[at - signature.inputs]) >= 0:
                arrays.append(arrays[alias - signature.dynamic_sides])
            else:
                fresh = 0 if ref.space is Space.SEMAPHORE else refs.poison(ref.dtype)
                arrays.append(np.full(shape, fresh, ref.dtype))
        return arrays

    def _whole_refs(self, arrays: list[Array]) -> dict[Value, Ref]:
        """For the arrays that have no window. An input and the result that aliases it share one."""
        by_array: dict[int, Ref] = {}
        whole = {}
        for array, root, count in zip(
            arrays, self._signature.refs, self._op["buffers"], strict=False
        ):
            if not count:
                if id(array) not in by_array:
                    by_array[id(array)] = self._placement.in_place(root, array)
                whole[root] = by_array[id(array)]
        return whole

    def _core(self, launch: Launch, number: int, whole: dict[Value, Ref]) -> Core:
        roots = self._placement.own_roots(number, self._device.scratchpad)
        for root in self._signature.scratch:
            roots[root].fill_with_poison()
        return Core(launch, number, dict(self._interpreter.constants), roots | whole)

    def _run(self, core: Core, arrays: list[Array]) -> None:
        signature = self._signature
        given = [core.roots[root] for root in signature.refs]
        tables = given[: signature.prefetch]
        pipes = [Pipe(each, arrays[each.at], given[each.at]) for each in signature.windows]
        for pipe, table in zip(pipes, tables, strict=False):
            pipe.move_to([0] * len(table.shape))
        axes = [np.arange(side, dtype=np.int32) for side in core.launch.grid]
        if signature.core_axis is not None:
            axes[signature.core_axis] = np.array([core.number], np.int32)
        moving = list(zip(pipes, self._index_maps, strict=True))[len(tables) :]
        try:
            for ids in itertools.product(*axes):
                self._device.stop_if_aborted()
                for pipe, index_map in moving:
                    pipe.move_to(list(map(int, index_map(core, (*ids, *tables)))))
                self._body(core, (*ids, *given))
            for pipe in pipes:
                pipe.flush()
        except KernelFault as fault:
            raise self._interpreter.fault(fault, self._op["line"]) from None

    def _passed_semaphores(self, whole: dict[Value, Ref]) -> list[Ref]:
        """Each of those that come in or go out as arrays, as when a later kernel awaits a DMA."""
        arrays = {id(ref): ref for root, ref in whole.items() if root.space is Space.SEMAPHORE}
        return [
            ref.window(place, (1,) * len(place))
            for ref in arrays.values()
            for place in np.ndindex(ref.shape)
        ]

    def _carry_in(self, core: Core, whole: dict[Value, Ref]) -> None:
        for ref in self._passed_semaphores(whole):
            core.semaphore(ref).count += int(ref.read().item())

    def _carry_out(self, core: Core, whole: dict[Value, Ref]) -> None:
        """What peers send cannot outlive this call's memory. They are taken to send as it did."""
        for ref in self._passed_semaphores(whole):
            semaphore = core.semaphore(ref)
            semaphore.absorb_all()
            total = semaphore.count + max(semaphore.expected, 0)
            try:
                core.wait(ref, total, self._op["line"])
            except KernelFault as fault:
                raise self._interpreter.fault(fault, self._op["line"]) from None
            ref.write(np.full(ref.shape, total, ref.dtype))

    def _check_semaphores(self, launch: Launch) -> None:
        semaphores = launch.inbox.semaphores
        for address in [x for x in semaphores if x[:2] == (launch.site, launch.occurrence)]:
            if (problem := semaphores.pop(address).leftover()) and self._op["checks_semaphores"]:
                raise self._interpreter.fault(KernelFault(problem), self._op["line"])


def _store(cores: list[Core], to: Address, line: str, place: Place, data: Array) -> None:
    core = cores[to.core]
    memory = next(x.memory for x in core.roots.values() if x.memory.number == place.memory)
    target = place.within(memory)
    reads = core.reads[memory].values()
    for read_at in (at for parts, at in reads if np.shares_memory(parts, target.parts)):
        raise KernelFault(
            f"has read {target} at {read_at}, before the remote DMA into it, started at {line}, "
            "is awaited. On a TPU it would see old data, or only part of the new. Wait first."
        )
    target.write(data)
