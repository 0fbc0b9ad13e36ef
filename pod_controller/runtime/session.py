"""One client's arrays, executables and futures, by handle, whatever protocol it speaks.

A client may name a result itself and go on without waiting. So each call takes effect at once, and
a failure can be stored under the names of the results that it did not make. Handles may share
shards. A shard leaves HBM when its last handle is deleted, or when a program takes it as donated.
"""

import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from chip_worker.errors import Code, PodError
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Value
from pod_controller.runtime.callbacks import Callbacks
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.shards import Executable, Outcome, Shard, first_failure
from pod_proto.compiler_pb2 import CompileRequest

_FIRST_OWN_HANDLE = 1 << 63  # A client's count up from 1.


class Piece(NamedTuple):
    """Data from the host for one shard of an array, and for that shard's replicas."""

    places: Sequence[int]  # Among the array's shards.
    value: Value
    data: Awaitable[Array]


class Pick(NamedTuple):
    """One shard of one of several arrays."""

    source: int  # The array's place among them.
    shard: int


class Session:
    def __init__(self, runtime: Runtime, warn: Callable[[str], None]) -> None:
        self.runtime = runtime
        self.callbacks = Callbacks()
        self.warn = warn
        self._arrays: dict[int, Sequence[Shard] | PodError] = {}
        self._executables: dict[int, Executable] = {}
        self._futures: dict[int, Outcome] = {}
        self._compiled_names: set[str] = set()
        self._own_handles = itertools.count(_FIRST_OWN_HANDLE)

    @property
    def is_out_of_steps(self) -> bool:
        """Its script is about to be stopped, and should get no more answers."""
        return self.runtime.steps is not None and self.runtime.steps.is_reached

    def new_handle(self) -> int:
        return next(self._own_handles)

    def close(self) -> None:
        self.runtime.engine.cancel(self)
        self.delete(list(self._arrays))
        self._executables.clear()
        self.callbacks.close()

    def put(
        self, result: int, devices: Sequence[int], memory_kind: str, pieces: Sequence[Piece]
    ) -> None:
        """Makes an array with a shard on each of `devices`, or nothing if a piece does not fit."""
        made: dict[int, Shard] = {}
        try:
            for piece in pieces:
                holders = [devices[place] for place in piece.places]
                shards = self.runtime.put(
                    holders, piece.value, memory_kind, piece.data, len(pieces)
                )
                made.update(zip(piece.places, shards, strict=True))
        except PodError:
            for shard in made.values():
                shard.release()
            raise
        array = [made[place] for place in range(len(devices))]
        self.keep(result, array)
        self._announce_array(array)

    def put_shard(
        self, result: int, device: int, memory_kind: str, value: Value, data: Awaitable[Array]
    ) -> None:
        """For a client that never says which of its shards belong together."""
        self.keep(result, self.runtime.put([device], value, memory_kind, data))

    def assemble(self, result: int, sources: Sequence[int], *, copying: bool = False) -> None:
        """Joins arrays of one shard each. Unless it is `copying`, the result shares them."""
        array = [self.array(handle)[0] for handle in sources]
        self._announce_array(array)
        self.keep(result, self._duplicate(array) if copying else array)

    def disassemble(self, results: Sequence[int], source: int) -> None:
        """Gives each shard a handle of its own."""
        for handle, shard in zip(results, self.array(source), strict=True):
            self.keep(handle, [shard])

    def regroup(
        self,
        results: Sequence[int],
        sources: Sequence[int],
        picks: Sequence[Sequence[Pick]],
        *,
        copying: bool = False,
    ) -> None:
        """Makes each result of its `picks` from the sources. No shard changes its device."""
        arrays = [self.array(handle) for handle in sources]
        for handle, chosen in zip(results, picks, strict=True):
            array = [arrays[pick.source][pick.shard] for pick in chosen]
            self.keep(handle, self._duplicate(array) if copying else array)

    def copy(
        self,
        result: int,
        source: int,
        devices: Sequence[int] = (),
        memory_kind: str = "",
        *,
        may_share: bool = False,
    ) -> None:
        """By default to where the source is. If it `may_share`, such a copy is not made."""
        array = self.array(source)
        here = [shard.device for shard in array], array[0].memory_kind
        there = list(devices) or here[0], memory_kind or here[1]
        if here != there or not may_share:
            array = self.runtime.copy(self, array, *there)
        self.keep(result, array)

    def devices_of(self, handle: int) -> list[int]:
        return [shard.device for shard in self.array(handle)]

    def fetch(self, handle: int) -> tuple[Value, Awaitable[list[bytes]]]:
        """The first shard, in row-major pieces. Deleting the array does not stop them."""
        shard = self.array(handle)[0]
        return shard.value, self.runtime.engine.read(shard)

    def until_ready(self, handles: Iterable[int]) -> Awaitable[None]:
        """Raises if the arrays could not be made, or have been lost."""
        shards = [shard for handle in handles for shard in self.array(handle)]
        return self.runtime.engine.wait_until_ready(shards)

    def knows(self, handle: int) -> bool:
        return handle in self._arrays

    def is_deleted(self, handle: int) -> bool:
        array = self._arrays.get(handle)
        if isinstance(array, PodError):
            return False
        return array is None or any(shard.is_released for shard in array)

    def delete(self, handles: Iterable[int]) -> None:
        for handle in handles:
            array = self._arrays.pop(handle, ())
            if not isinstance(array, PodError):
                for shard in array:
                    shard.drop()

    def fail_arrays(self, handles: Iterable[int], error: PodError) -> None:
        """Any use of these raises `error`, except of those that were made before it."""
        for handle in handles:
            self._arrays.setdefault(handle, error)

    async def compile(self, request: CompileRequest) -> int:
        executable = await self.runtime.load(request)
        self.announce(executable)
        self.callbacks.note_caller(executable)
        handle = self.new_handle()
        self._executables[handle] = executable
        return handle

    def announce(self, executable: Executable) -> None:
        """Tells the listeners of a new program."""
        compiled = executable.compiled
        if any(part.flops for part in compiled.parts) and not compiled.is_eager:
            if compiled.name in self._compiled_names:
                self.runtime.compiler.recompilations += 1
            self._compiled_names.add(compiled.name)
        for listener in self.runtime.listeners:
            listener.on_compilation(executable)

    def executable(self, handle: int) -> Executable:
        if handle not in self._executables:
            raise PodError(Code.NOT_FOUND, "The program has been unloaded, or was never compiled.")
        return self._executables[handle]

    def unload(self, handle: int) -> None:
        self._executables.pop(handle, None)

    def execute(
        self,
        program: int,
        arguments: Sequence[int],
        *,
        results: Sequence[int] = (),
        kept: Collection[int] = (),
        future: int | None = None,
    ) -> Sequence[int]:
        """Starts a program, and returns its results' handles: `results`, or else new ones.

        Arguments that it donates are deleted, unless their places are `kept`. Its end can be
        awaited under the handle `future`.
        """
        executable = self.executable(program)
        inputs = [self.array(handle) for handle in arguments]
        outputs, outcome = self.runtime.execute(self, executable, inputs, kept, self.callbacks.call)
        results = results or [self.new_handle() for _ in outputs]
        for handle, array in zip(results, outputs, strict=True):
            self.keep(handle, array)
        self.delete(arguments[at] for at in executable.donated if at not in kept)
        if future is not None:
            self._futures[future] = outcome
        return results

    def fail_future(self, future: int, error: PodError) -> None:
        self._futures[future] = Outcome()
        self._futures[future].set_result(error)

    async def wait(self, future: int) -> None:
        """Raises if its execution failed, and forgets it. One that is not known counts as done."""
        outcome = self._futures.pop(future, None)
        if outcome and (error := await first_failure([outcome])):
            raise error.copy()

    def array(self, handle: int) -> Sequence[Shard]:
        array = self._arrays.get(handle)
        if isinstance(array, PodError):
            raise array.copy()
        if array is None or any(shard.is_released for shard in array):
            raise PodError(Code.INVALID_ARGUMENT, "The array has been deleted or donated.")
        return array

    def keep(self, handle: int, array: Sequence[Shard]) -> None:
        for shard in array:
            shard.hold()
        self._arrays[handle] = array

    def _duplicate(self, array: Sequence[Shard]) -> Sequence[Shard]:
        devices = [shard.device for shard in array]
        return self.runtime.copy(self, array, devices, array[0].memory_kind)

    def _announce_array(self, array: Sequence[Shard]) -> None:
        for listener in self.runtime.listeners:
            listener.on_array(array)
