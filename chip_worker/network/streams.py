"""A one-way gRPC stream of raw messages, on grpcio's private layer below its iterators.

Those hand each message from thread to thread at both ends, which doubles its cost, and small
collectives cost little else. What travels is an ordinary client-streaming call.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

Metadata = Sequence[tuple[str, str]]

_NO_FLAGS = 0

# The server turned the call down, so another would fare no better.
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED.value[0], grpc.StatusCode.UNIMPLEMENTED.value[0])


def describe_failure(error: Exception) -> str:
    return (
        f"links use a private layer of grpcio, which failed in version {grpc.__version__} "
        f"({type(error).__name__}: {error}). Install the grpcio that podsim asks for on every "
        "node: `pip check` names it."
    )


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
        self._ending = cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS)
        batches = (opening, "opening"), ((self._ending,), "ending")
        self.answer: dict[str, str] = {}
        self.refusal = ""  # Why the call was not taken, unless a connection failed.
        self.is_open = False
        try:
            self._call = channel._channel.segregated_call(
                _NO_FLAGS, method.encode(), None, None, metadata, None, batches
            )
        except ValueError as error:  # As when the channel has been closed already.
            self.refusal = describe_failure(error)
            return
        self.is_open = True
        self._await("opening")
        self.answer = dict(opening[1].initial_metadata() or ())

    def send(self, message: bytes) -> None:
        """Once the call has ended, messages are dropped."""
        operation = cygrpc.SendMessageOperation(message, _NO_FLAGS)
        if self.is_open and not (
            self._call.operate((operation,), "sending") and self._await("sending")
        ):
            self.wait_for_end()

    def wait_for_end(self) -> None:
        """The channel cannot finish closing until each of the call's events has been taken."""
        if self.is_open:
            self._await("ending")

    def abandon(self) -> None:
        if self.is_open:
            self._call.cancel(cygrpc.StatusCode.cancelled, "The link is closed.")
            self.wait_for_end()

    def _await(self, tag: str) -> bool:
        """Whether the operations with that tag succeeded."""
        while True:
            event = self._call.next_event()
            if event.tag == "ending":
                self.is_open = False
                if self._ending.code() in _REFUSALS:
                    self.refusal = self._ending.details()
            if event.tag == tag:
                return bool(event.success)


def receive(
    context: grpc.ServicerContext, consume: Callable[[bytes], None], answer: Metadata = ()
) -> None:
    """Returns when the stream ends. `consume` runs on the server's own thread, and may not wait.

    The sender gets `answer` only once this end is known to work.
    """
    ended = threading.Event()
    try:
        _ask(context._rpc_event.call, consume, ended)  # type: ignore[attr-defined]
    except Exception as error:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, describe_failure(error))
    context.send_initial_metadata(tuple(answer))
    ended.wait()


def _ask(call: Any, consume: Callable[[bytes], None], ended: threading.Event) -> None:
    def on_message(event: Any) -> tuple[None, tuple[()]]:
        try:
            if (message := event.batch_operations[0].message()) is None:
                ended.set()
            else:
                consume(message)
                _ask(call, consume, ended)
        except Exception:  # It would end the thread, and with it the whole server.
            logging.exception("A link carried a message that could not be read.")
            ended.set()
        return None, ()

    call.start_server_batch((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), on_message)
