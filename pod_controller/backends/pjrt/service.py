"""The gRPC service: it opens a session for each process, and puts the process in its group."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from chip_worker.errors import Code, PodError
from pod_controller.backends.pjrt.group import Group, Member
from pod_controller.backends.pjrt.translator import Translator
from pod_controller.runtime.session import Session
from pod_controller.runtime.tenants import Tenants
from pod_proto import channels, pjrt_pb2_grpc
from pod_proto.pjrt_pb2 import Exit, Reply, Request
from pod_proto.pod_pb2 import Empty

Context = grpc.aio.ServicerContext[Any, Any]


class PjrtService(pjrt_pb2_grpc.ProcessesServicer):
    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants
        self._groups: list[Group] = []
        self._exits: list[Exit] = []  # Of the runs that go on.

    async def Serve(
        self, request_iterator: AsyncIterator[Request], context: Context
    ) -> AsyncIterator[Reply]:
        token, requests = await self._token(context), aiter(request_iterator)
        first = await anext(requests, Request())
        hello, replies = first.hello, asyncio.Queue[Reply | None]()

        def on_close() -> None:
            reader.cancel()
            replies.put_nowait(None)
            if group.disconnect(hello.index):
                self._groups.remove(group)

        try:
            _check(hello)
            session = self._tenants.open(token, hello.job, hello.client, on_close)
        except PodError as error:
            await context.abort(error.code, error.message)
        member, group = Member(hello, replies.put_nowait), self._group_for(hello, session)
        group.join(member)
        translator = Translator(session, group, member)

        async def read() -> None:
            try:
                translator.handle(first)
                async for request in requests:
                    translator.handle(request)
            finally:
                replies.put_nowait(None)

        reader = asyncio.create_task(read())
        try:
            while (reply := await replies.get()) is not None:
                yield reply
        finally:
            self._tenants.close(session)

    async def NoteExits(self, request_iterator: AsyncIterator[Exit], context: Context) -> Empty:
        await self._token(context)
        noted = []
        try:
            async for event in request_iterator:
                noted.append(event)
                self._exits.append(event)
                for group in self._groups:
                    if group.run == event.run:
                        group.note_exit(event.host, event.how)
        finally:
            self._exits = [event for event in self._exits if event not in noted]
        return Empty()

    async def _token(self, context: Context) -> bytes:
        token = channels.presented_token(context.invocation_metadata())
        try:
            self._tenants.check(token)
        except PodError as error:
            await context.abort(error.code, error.message)
        return token

    def _group_for(self, hello: Request.Hello, session: Session) -> Group:
        """A script may start its processes again, and those are another group."""
        for group in self._groups:
            is_same = (group.run, group.count) == (hello.run, hello.count)
            if is_same and hello.index not in group.members:
                return group
        self._groups.append(group := Group(hello, session))
        for event in self._exits:
            if event.run == group.run:
                group.note_exit(event.host, event.how)
        return group


def _check(hello: Request.Hello) -> None:
    if not (0 <= hello.index < hello.count and 1 <= hello.hosts <= hello.count):
        message = f"There is no process {hello.index} of {hello.count} on {hello.hosts} hosts."
        raise PodError(Code.INVALID_ARGUMENT, message)
