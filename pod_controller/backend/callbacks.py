"""Carries host callbacks from a session's programs to its client, and their results back."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from chip_worker.errors import Code, PodError
from pod_proto.program_pb2 import Callback


class Callbacks:
    def __init__(self) -> None:
        self._calls: asyncio.Queue[Callback | None] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[Callback]] = {}
        self._ids = itertools.count(1)
        self._is_closed = False

    async def call(self, call: Callback) -> Callback:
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
                    if waiting := self._waiting.pop(answer.id, None):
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
