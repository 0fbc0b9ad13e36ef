"""The process's stream of requests to the pod, and the futures of their replies."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import grpc

from pod_proto import channels, pjrt_pb2_grpc
from pod_proto.pjrt_pb2 import Reply, Request
from pod_proto.security import Secrets
from podsim import _environment
from podsim._connection import folders
from podsim._pjrt import lines
from podsim._pjrt.process import Process

# As on a TPU, a script runs only so far ahead of its devices.
_MOST_LAUNCHES = 32
_MOST_UNSENT_PIECES = 64

_GOODBYE_SECONDS = 5


class Failure(Exception):
    """What the framework is told. It makes an exception of its own of it."""

    def __init__(self, code: grpc.StatusCode | int, message: str) -> None:
        super().__init__(message)
        self.code = code if isinstance(code, int) else code.value[0]


class Connection:
    def __init__(self, process: Process, destroyed: Callable[[], list[int]]) -> None:
        """Returns once all processes of the run have come, as a TPU's runtime does.

        `destroyed` gives the buffers that the framework has let go of since it was last called.
        """
        self.process = process
        self.name = secrets.token_hex(16)  # It ties the stream of host callbacks to this one.
        self.is_estimate = bool(os.environ.get(_environment.ESTIMATING_VARIABLE))
        self.on_loss: Callable[[str], None] = lambda what: None
        # These go with the next request. Any thread may add to them.
        self.dropped_buffers = collections.deque[int]()
        self.dropped_programs = collections.deque[int]()
        self._destroyed = destroyed
        self._is_synchronous = bool(os.environ.get(_environment.SYNCHRONOUS_VARIABLE))
        self._outbox = queue.SimpleQueue[Request]()
        self._lock = threading.RLock()
        self._room = threading.Semaphore(_MOST_UNSENT_PIECES)
        self._calls = itertools.count(1)
        self._waiting: dict[int, Future[Reply]] = {}
        self._readers: dict[int, Callable[[bytes], None]] = {}
        self._launches = collections.deque[Future[Reply]]()
        self._failure: Failure | None = None

        address = os.environ[_environment.ADDRESS_VARIABLE]
        keys = Secrets(folders.find_token(address), folders.find_certificate(address))
        stub = pjrt_pb2_grpc.ProcessesStub(keys.channel(address))
        hello = Request.Hello(
            job=_environment.job_at(address),
            run=process.run,
            index=process.index,
            count=len(process.shares),
            hosts=process.hosts,
            devices=process.devices,
            deadline_seconds=process.deadline_seconds,
            client=self.name,
        )
        welcome = self.ask(Request(hello=hello))
        replies = stub.Serve(self._requests(), metadata=channels.credentials(keys.token))
        threading.Thread(target=self._listen, args=(replies,), name="podsim", daemon=True).start()
        self.group = welcome.result().group

    def tell(self, request: Request) -> None:
        with self._lock:  # A deletion must not overtake a request that was made before it.
            request.dropped_buffers.extend(self._destroyed())
            for dropped, field in (
                (self.dropped_buffers, request.dropped_buffers),
                (self.dropped_programs, request.dropped_programs),
            ):
                field.extend([dropped.popleft() for _ in range(len(dropped))])
            if not self._failure:
                self._outbox.put(request)

    def send_data(self, buffer: int, data: memoryview) -> None:
        for start in range(0, len(data), channels.PIECE_BYTES):
            piece = bytes(data[start : start + channels.PIECE_BYTES])
            if not self._failure:
                self._room.acquire()
            self.tell(Request(piece=Request.Piece(buffer=buffer, data=piece)))

    def ask(
        self, request: Request, on_piece: Callable[[bytes], None] | None = None
    ) -> Future[Reply]:
        answer = Future[Reply]()
        with self._lock:
            if self._failure:
                answer.set_exception(self._failure)
                return answer
            request.id = next(self._calls)
            self._waiting[request.id] = answer
            if on_piece:
                self._readers[request.id] = on_piece
            self.tell(request)
        return answer

    def launch(self, launch: Request.Launch) -> Future[Reply]:
        answer = self.ask(Request(launch=launch))
        with self._lock:
            self._launches.append(answer)
            oldest = self._launches.popleft() if len(self._launches) > _MOST_LAUNCHES else None
        # An estimate never answers the launch after its last allowed step.
        if awaited := answer if self._is_synchronous else oldest:
            concurrent.futures.wait([awaited])
        return answer

    def say_goodbye(self, failure: str) -> None:
        """Unless the script has failed, what it launched still runs: others may depend on it."""
        goodbye = Request.Goodbye(failure=failure)
        concurrent.futures.wait([self.ask(Request(goodbye=goodbye))], _GOODBYE_SECONDS)
        if not failure:
            with contextlib.suppress(KeyboardInterrupt):
                concurrent.futures.wait(list(self._launches))

    def _requests(self) -> Iterator[Request]:
        while True:
            request = self._outbox.get()
            yield request
            if request.HasField("piece"):
                self._room.release()

    def _listen(self, replies: Iterator[Reply]) -> None:
        failure = Failure(grpc.StatusCode.UNAVAILABLE, "The pod has ended this script's turn.")
        try:
            for reply in replies:
                self._receive(reply)
        except grpc.RpcError as error:
            failure = Failure(error.code(), f"The pod failed a call: {error.details()}")
        with self._lock:
            self._failure = failure
        self._room.release(_MOST_UNSENT_PIECES)
        while self._waiting:
            self._waiting.popitem()[1].set_exception(failure)

    def _receive(self, reply: Reply) -> None:
        kind = reply.WhichOneof("kind")
        if kind == "asks_line":
            self.tell(Request(line=lines.here().line))
        elif kind == "loss":
            self.on_loss(reply.loss)
        elif kind == "piece":
            self._readers[reply.id](reply.piece)
        elif answer := self._waiting.pop(reply.id, None):
            self._readers.pop(reply.id, None)
            if kind == "failure":
                answer.set_exception(Failure(reply.failure.code, reply.failure.message))
            else:
                answer.set_result(reply)
