"""The entries for errors, and for events, each of which is a future."""

from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc

from podsim._errors import PodsimError
from podsim._pjrt import abi
from podsim._pjrt.abi import Call, entry, ffi, objects
from podsim._pjrt.connection import Failure


class _Error(NamedTuple):
    code: int
    message: Any


def new_error(cause: BaseException | None) -> int:
    """No error is a null pointer."""
    if cause is None:
        return 0
    if isinstance(cause, Failure):
        code, message = cause.code, str(cause)
    elif isinstance(cause, PodsimError):
        code, message = grpc.StatusCode.FAILED_PRECONDITION.value[0], str(cause)
    else:
        code, message = grpc.StatusCode.INTERNAL.value[0], f"podsim's plugin failed: {cause!r}"
    text = ffi.from_buffer(message.encode(errors="backslashreplace"))
    return abi.new_readable_handle(_Error(code, text))


def new_event(future: Future[Any] | None = None) -> int:
    """By default one that has happened."""
    return abi.new_handle(future or _DONE)


_DONE = Future[None]()
_DONE.set_result(None)


@entry("Error_Message")
def _message(call: Call) -> None:
    call.message = message = objects[call.error].message
    call.message_size = len(message)


@entry("Error_GetCode")
def _code(call: Call) -> None:
    call.code = objects[call.error].code


@entry("Event_IsReady")
def _is_ready(call: Call) -> None:
    call.is_ready = objects[call.event].done()


@entry("Event_Await", "Event_Error")
def _wait(call: Call) -> int:
    return new_error(objects[call.event].exception())


@entry("Event_OnReady")
def _on_ready(call: Call) -> None:
    callback, argument = call.callback, call.user_arg  # The struct is gone by then.
    objects[call.event].add_done_callback(
        lambda future: callback(new_error(future.exception()), argument)
    )
