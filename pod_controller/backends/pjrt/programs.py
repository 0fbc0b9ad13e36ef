"""The programs of a group of processes. What several of them send is compiled once."""

import asyncio
import functools
import hashlib
import weakref
from collections.abc import Sequence

from chip_worker.errors import PodError
from pod_controller.runtime.runtime import Runtime
from pod_controller.runtime.session import Session
from pod_controller.runtime.shards import Executable
from pod_proto.compiler_pb2 import CompileRequest


class Program:
    """It lives for as long as a process has it, or a launch of it waits."""

    def __init__(self, runtime: Runtime, request: CompileRequest) -> None:
        self.request = request
        self.compiling = asyncio.ensure_future(_load(runtime, request))
        self._runtime = runtime
        self._is_announced = False
        self._moved: dict[int, Executable] = {}
        self._merged: dict[tuple[bytes, ...], Program] = {}

    @property
    def executable(self) -> Executable:
        """Raises if it could not be compiled."""
        if isinstance(outcome := self.compiling.result(), PodError):
            raise outcome.copy()
        return outcome

    @functools.cached_property
    def is_local(self) -> bool:
        """Whether it needs no second device. A replica that has no collectives needs none."""
        return len(self.executable.devices) == 1

    @functools.cached_property
    def identity(self) -> bytes:
        return self.executable.compiled.identity

    def on(self, device: int) -> Executable:
        """Of a local program."""
        if device not in self._moved:
            self._moved[device] = self.executable.moved_to(device)
        return self._moved[device]

    def announce(self, session: Session) -> None:
        if not self._is_announced:
            self._is_announced = True
            session.announce(self.executable)

    def merged_with(self, replicas: Sequence["Program"]) -> "Program":
        """One program for `replicas`, which has what each of them runs. This is the first."""
        key = tuple(each.identity for each in replicas)
        if key not in self._merged:
            request = CompileRequest()
            request.CopyFrom(self.request)
            for identity in variants(replicas)[1:]:
                places = [at for at, each in enumerate(key) if each == identity]
                request.variants.add(module=replicas[places[0]].request.module, replicas=places)
            self._merged[key] = Program(self._runtime, request)
        return self._merged[key]


def variants(replicas: Sequence[Program]) -> list[bytes]:
    """Their identities, in the order of a merged program's `places`."""
    return list(dict.fromkeys(each.identity for each in replicas))


async def _load(runtime: Runtime, request: CompileRequest) -> Executable | PodError:
    try:
        return await runtime.load(request)
    except Exception as error:
        return PodError.wrap(error, "while compiling")


class Programs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_request = weakref.WeakValueDictionary[bytes, Program]()

    def find(self, request: CompileRequest) -> Program:
        anywhere = CompileRequest()
        anywhere.CopyFrom(request)
        if len(request.devices) == 1:
            anywhere.devices[:] = [0]
        key = hashlib.sha256(anywhere.SerializeToString(deterministic=True)).digest()
        if not (program := self._by_request.get(key)):
            program = self._by_request[key] = Program(self._runtime, anywhere)
        return program
