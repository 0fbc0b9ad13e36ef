"""The table of entries that a framework calls, and the process's one connection behind it."""

import _thread
import atexit
import ctypes
import functools
import os
import tempfile
import threading
from types import TracebackType
from typing import Any

import grpc

from pod_proto.pjrt_pb2 import Request
from podsim._pjrt import abi, buffers, devices, elf, endings, events, executables, layouts  # noqa: F401 (Entries.)
from podsim._pjrt.abi import Call, entry, ffi
from podsim._pjrt.connection import Connection, Failure
from podsim._pjrt.destroyed import Destroyed
from podsim._pjrt.process import Process

# A client goes by the version or by the table's size. Where it forgets to, it finds a refusal.
_MINOR_VERSION = 75
_SLOT_COUNT = 256

# The table's size and extensions, the same of its version, and that version's two 32-bit numbers.
_HEADER_WORDS = 5

# An extension starts with its size, its type and the next one.
_EXTENSION_WORDS, _LAYOUTS_EXTENSION = 3, 4

# These may wait for long, and a client survives their failure. It aborts on most others'.
_INTERRUPTIBLE = {
    *("Client_Compile", "Client_Create", "Device_MemoryStats", "Event_Await"),
    *("Executable_DeserializeAndLoad", "LoadedExecutable_Execute"),
}

# A client that is made again has the same connection, and the pod watches the processes itself.
_IGNORED = ("Client_Destroy", "Client_UpdateGlobalProcessInfo", "Plugin_Initialize")

# A function that returns 0, and that a thread may call while Python is ending or has gone.
_DO_NOTHING = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value

_process: Process | None = None
_connection: Connection | None = None
_connecting = threading.Lock()
_kept: list[Any] = []  # What C has pointers to.


def act_as(process: Process) -> None:
    """In place of the host's one process. Call it before the framework first uses a device."""
    global _process
    _process = process


def connect() -> Connection:
    global _connection
    with _connecting:
        if not _connection:
            _connection = Connection(_process or Process.of_host(), _free_destroyed)
            atexit.register(_at_exit, os.getpid())
    return _connection


def say_goodbye(failure: str = "") -> None:
    if _connection:
        _connection.say_goodbye(failure)


def come_back() -> None:
    if _connection:
        _connection.tell(Request(goodbye=Request.Goodbye(is_withdrawn=True)))


def _at_exit(owner: int) -> None:
    if os.getpid() == owner:
        failure = endings.failure()
        say_goodbye(failure.description if failure else "")


@functools.cache
def library_path(*, tells_layouts: bool = False) -> str:
    """It holds for this process and those that it forks. The file has no name to clean up."""
    elf.require_known_machine()
    table = _table(_layouts_table() if tells_layouts else 0)
    get_table = _keep(ffi.callback("void *(void)", lambda: table))
    with tempfile.TemporaryFile() as file:
        file.write(elf.library("GetPjrtApi", get_table))
        descriptor = os.dup(file.fileno())
    # C++ destructors call in after Python has gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))
    return f"/proc/self/fd/{descriptor}"


def _table(extensions: int) -> Any:
    _kept.append(table := ffi.new("handle[]", _HEADER_WORDS + _SLOT_COUNT))
    word, last_slot = ffi.sizeof("handle"), max(abi.SLOTS.values())
    size = (_HEADER_WORDS + last_slot + 1) * word
    table[0:_HEADER_WORDS] = size, extensions, 3 * word, 0, _MINOR_VERSION << 32
    refuse = _keep(ffi.callback("handle(void *)", _refuse))
    table[_HEADER_WORDS : len(table)] = [refuse] * _SLOT_COUNT
    for name, slot in abi.SLOTS.items():
        table[_HEADER_WORDS + slot] = _address_of(name)
    return table


def _layouts_table() -> int:
    """For an entry that is NULL, as the later ones are, a client reads the program's signature."""
    table = ffi.new("handle[]", _SLOT_COUNT)
    size = (_EXTENSION_WORDS + len(abi.LAYOUT_SLOTS)) * ffi.sizeof("handle")
    table[0:_EXTENSION_WORDS] = size, _LAYOUTS_EXTENSION, 0
    for name, slot in abi.LAYOUT_SLOTS.items():
        table[_EXTENSION_WORDS + slot] = _address_of(name)
    return _keep(table)


def _address_of(name: str) -> int | None:
    if name in _IGNORED:
        return _DO_NOTHING
    return _destroyed().entry if name.endswith("_Destroy") else _keep(_callback(name))


def _keep(callback: Any) -> int:
    _kept.append(callback)
    return int(ffi.cast("handle", callback))


def _refuse(call: Call) -> int:
    message = "podsim's PJRT plugin does not support this call."
    return events.new_error(Failure(grpc.StatusCode.UNIMPLEMENTED, message))


def _callback(name: str) -> Any:
    function = abi.ENTRIES[name]

    def serve(call: Call) -> int:
        return function(call) or 0

    def recover(kind: type, cause: BaseException, trace: TracebackType) -> int:
        """Not an `except`: a signal's handler mostly runs before the first line of `serve`."""
        if isinstance(cause, Exception):
            return events.new_error(cause)
        threading.Timer(0.05, _raise_in_script, [cause]).start()  # Once it is out of C++.
        if name in _INTERRUPTIBLE:
            return events.new_error(Failure(grpc.StatusCode.CANCELLED, "It was interrupted."))
        return serve(trace.tb_frame.f_locals["call"])

    return ffi.callback(f"handle({name}_Args *)", serve, onerror=recover)


def _raise_in_script(cause: BaseException) -> None:
    """Ctrl-C, or the `sys.exit` of a handler. Only a class can be raised in another thread."""
    if isinstance(cause, KeyboardInterrupt):
        _thread.interrupt_main()
        return
    again = type("SystemExit", (SystemExit,), {"code": getattr(cause, "code", 1)})
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(again))


def _free_destroyed() -> list[int]:
    """Returns the buffers among them."""
    handles = [x for x in _destroyed().take() if isinstance(abi.free(x), buffers.Buffer)]
    buffers.deleted.difference_update(handles)
    return handles


@functools.cache
def _destroyed() -> Destroyed:
    _kept.append(destroyed := Destroyed())
    return destroyed


@entry("Plugin_Attributes")
def _attributes(call: Call) -> None:
    call.attributes, call.num_attributes = ffi.NULL, 0


@entry("Client_Create")
def _create(call: Call) -> None:
    call.client = abi.new_readable_handle(devices.Client(connect()))
