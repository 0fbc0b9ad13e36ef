"""A one-way gRPC stream of raw messages, on grpcio's private layer below its iterators.

Those hand each message from thread to thread at both ends, which doubles its cost, and small
collectives cost little else. What travels is an ordinary client-streaming call.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

Metadata = Sequence[tuple[str, str]]

_NO_FLAGS = 0


class Sender:
    """Its methods block, and are for one thread. Closing the channel ends their waits."""

    def __init__(self, channel: Any, method: str, metadata: Metadata) -> None:
        """Returns once the server has sent its own metadata, which is `answer`."""
        patiently = cygrpc.InitialMetadataFlags.wait_for_ready
        opening = (
            cygrpc.SendInitialMetadataOperation(metadata, patiently),
            cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),
        )
        # grpcio ends a call that has nothing due, so its status is asked for at once.
        ending = (cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS),)
        batches = (opening, "opening"), (ending, "ending")
        self.answer: dict[str, str] = {}
        self._is_open = False
        with contextlib.suppress(ValueError):  # The channel has been closed already.
            self._call = channel._channel.segregated_call(
                _NO_FLAGS, method.encode(), None, None, metadata, None, batches
            )
            self._is_open = True
            self._await("opening")
            self.answer = dict(opening[1].initial_metadata() or ())

    def send(self, message: bytes) -> None:
        """Once the call has ended, messages are dropped."""
        operation = cygrpc.SendMessageOperation(message, _NO_FLAGS)
        if self._is_open and self._call.operate((operation,), "sending"):
            self._await("sending")

    def wait_for_end(self) -> None:
        """The channel cannot finish closing until each of the call's events has been taken."""
        if self._is_open:
            self._await("ending")

    def _await(self, tag: str) -> None:
        seen = None
        while seen != tag:
            seen = self._call.next_event().tag
            self._is_open &= seen != "ending"


def receive(context: grpc.ServicerContext, consume: Callable[[bytes], None]) -> None:
    """Returns when the stream ends. `consume` runs on the server's own thread, and may not wait."""
    ended = threading.Event()
    _ask(context._rpc_event.call, consume, ended)  # type: ignore[attr-defined]
    ended.wait()


def _ask(call: Any, consume: Callable[[bytes], None], ended: threading.Event) -> None:
    def on_message(event: Any) -> tuple[None, tuple[()]]:
        message = event.batch_operations[0].message()
        try:
            if message is None:
                ended.set()
            else:
                consume(message)
                _ask(call, consume, ended)
        except Exception:  # It would end the thread, and with it the whole server.
            logging.exception("A link carried a message that could not be read.")
            ended.set()
        return None, ()

    call.start_server_batch((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), on_message)
