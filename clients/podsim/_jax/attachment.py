"""Makes a pod JAX's `tpu` backend, and undoes that."""

import collections
import contextlib
import ctypes
import dataclasses
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import backend

from podsim import _environment
from podsim._connection import folders, relay
from podsim._connection.client import Client
from podsim._errors import PodsimError
from podsim._jax import patches
from podsim._jax.callbacks import Callbacks

_SET_TIMER_SLACK, _GET_TIMER_SLACK = 29, 30  # From linux/prctl.h.
_SLACK_NANOSECONDS = 5_000_000
_CONNECT_SECONDS = 10


@dataclasses.dataclass
class _Attachment:
    client: Client
    earlier_platforms: str | None


_attached: _Attachment | None = None
_callbacks: dict[Client, list[Callbacks]] = collections.defaultdict(list)  # One for each session.


def register_unless_attached(address: str) -> None:
    """For the plugin, which JAX calls just before it first starts its backends."""
    if not _attached:
        _environment.prepare(address)
        patches.apply_log_level()
        start = _start_plugin if _environment.Host.read().is_one_of_several else _start_proxy
        _register(lambda: start(Client(address, folders.find_token(address))))


def attach(client: Client) -> None:
    global _attached
    if _attached and _attached.client is client:
        return
    earlier = _attached.earlier_platforms if _attached else jax.config.values["jax_platforms"]
    _attached = _Attachment(client, earlier)
    _environment.prepare(client.address)
    with patches.disconnecting():
        backend.clear_backends()
    _register(lambda: _start_proxy(client))
    jax.config.update("jax_platforms", _environment.PLATFORMS)
    jax.devices()  # So that a failure to connect shows here.


@contextlib.contextmanager
def detached(client: Client) -> Iterator[None]:
    """For the time in which a pod ends. JAX may still hold arrays on it, attached or not."""
    for callbacks in _callbacks.pop(client, ()):
        callbacks.stop()
    with patches.disconnecting():
        if _attached and _attached.client is client:
            _detach(_attached)
        yield


def _detach(attachment: _Attachment) -> None:
    global _attached
    jax.config.update("jax_platforms", attachment.earlier_platforms)
    _attached = None
    backend.clear_backends()
    backend.register_backend_factory("tpu", _no_pod, fail_quietly=True)
    patches.remove()


def _register(start: Callable[[], Any]) -> None:
    backend.register_backend_factory("tpu", start, priority=500, fail_quietly=False)


def _start_proxy(client: Client) -> Any:
    client.memory(0)  # It fails at once on a wrong token, where JAX would keep retrying.
    _callbacks[client].append(callbacks := Callbacks(client, secrets.token_hex(16)))
    patches.install(callbacks.adopt)
    patches.install_for_proxy(client)
    return connect(client, callbacks.name)


def _start_plugin(client: Client) -> Any:
    from podsim._pjrt import plugin  # Declaring its structs would delay every other script.

    path = plugin.library_path(tells_layouts=True)
    _callbacks[client].append(callbacks := Callbacks(client, plugin.connect().name))
    patches.install(callbacks.adopt)
    return patches.plugin_backend(path)


def connect(client: Client, name: str = "") -> Any:
    """A backend of JAX's on the pod. Its callbacks go to the listener of that name."""
    options = backend.ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = _CONNECT_SECONDS
    options.initialization_data = {
        "token": client.token.encode(),
        "client": name.encode(),
        "job": _environment.job_at(client.address).encode(),
    }
    address = relay.address_for(client.address, client.certificate)
    _environment.prepare(address)
    with _late_timers():
        return backend.ifrt_proxy.get_client(f"grpc://{address}", options)


@contextlib.contextmanager
def _late_timers() -> Iterator[None]:
    """Lets Linux wake the threads that are made inside a few milliseconds late.

    JAX's proxy client has one that looks for deleted arrays every 50 us, and each look takes a core
    from a chip. Deletions also leave with the next request, so their order does not change.
    """
    control = getattr(ctypes.CDLL(None), "prctl", lambda *arguments: 0)
    earlier = control(_GET_TIMER_SLACK)
    control(_SET_TIMER_SLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
    try:
        yield
    finally:
        control(_SET_TIMER_SLACK, ctypes.c_ulong(earlier))


def _no_pod() -> Any:
    raise PodsimError("The pod that JAX was attached to has been closed.")
