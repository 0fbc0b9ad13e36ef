"""Carries host callbacks from a session's programs to its client, and their results back."""

import asyncio
import itertools
import weakref
from collections.abc import AsyncIterator

from chip_worker.errors import Code, PodError
from pod_controller.runtime.shards import Executable
from pod_proto.program_pb2 import Callback


class Callbacks:
    def __init__(self) -> None:
        self._calls: asyncio.Queue[Callback | None] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[Callback]] = {}
        self._ids = itertools.count(1)
        self._is_closed = False
        self._callers = weakref.WeakSet[Executable]()
        self._unused: set[int] = set()  # By the client.

    def note_caller(self, executable: Executable) -> None:
        """It lives until it has been unloaded and its last run has ended."""
        if executable.compiled.host_functions:
            self._callers.add(executable)
            loop = asyncio.get_running_loop()
            weakref.finalize(executable, loop.call_soon_threadsafe, self._let_go).atexit = False

    def _let_go(self) -> None:
        called = {number for each in self._callers for number in each.compiled.host_functions}
        for number in self._unused - called:
            self._calls.put_nowait(Callback(function=number, is_unused=True))
        self._unused &= called

    async def call(self, device: int, call: Callback) -> Callback:
        if not self._is_closed:
            call.id = next(self._ids)
            self._waiting[call.id] = answer = asyncio.Future[Callback]()
            self._calls.put_nowait(call)
            return await answer
        return _unanswered()

    async def serve(self, answers: AsyncIterator[Callback]) -> AsyncIterator[Callback]:
        """The client's stream, which it opens when it first compiles a callback."""

        async def listen() -> None:
            try:
                async for answer in answers:
                    if answer.is_unused:
                        self._unused.add(answer.function)
                        self._let_go()
                    elif waiting := self._waiting.pop(answer.id, None):
                        waiting.set_result(answer)
            finally:
                self.close()

        listener = asyncio.create_task(listen())
        try:
            while call := await self._calls.get():
                yield call
        finally:
            listener.cancel()
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._calls.put_nowait(None)
        while self._waiting:
            self._waiting.popitem()[1].set_result(_unanswered())


def _unanswered() -> Callback:
    error = PodError(Code.CANCELLED, "The client has stopped answering host callbacks.")
    return Callback(failure=error.to_proto())
