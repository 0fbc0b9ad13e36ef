"""JAX as one of several processes, through the PJRT plugin and a real `jax.distributed`."""

import atexit
import functools
import inspect
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax

from pod_proto import channels
from podsim import _environment
from podsim._connection.controller import say
from podsim._pjrt import endings, lines, plugin

_GRACE_SECONDS = 5  # For a script to get the pod's error, and to act on it.


def initializing(original: Callable[..., None]) -> Callable[..., None]:
    """On a TPU, `jax.distributed.initialize` finds its arguments in the cloud's metadata."""

    @functools.wraps(original)
    def initialize(*arguments: Any, **keywords: Any) -> None:
        host = _environment.Host.read()
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        if given.get("num_processes") not in (None, host.count):
            raise ValueError(
                f"jax.distributed.initialize was told of {given['num_processes']} processes, and "
                f"there are {host.count}. Leave the argument out, or change --processes."
            )
        address = channels.join_address(channels.LOOPBACK, host.port)
        ours = {
            "coordinator_address": address,
            "coordinator_bind_address": address,
            "num_processes": host.count,
            "process_id": host.index,
            "cluster_detection_method": "deactivate",
        }
        # The pod does the waiting, since it can say for whom.
        patience = {"shutdown_timeout_seconds": max(1, round(host.deadline_seconds))}
        losses = queue.SimpleQueue[str]()
        plugin.connect().on_loss = losses.put
        threading.Thread(target=_end_after_loss, args=(losses,), daemon=True).start()
        atexit.register(_note_own_failure, losses)
        jax.config.update("jax_check_proxy_envs", False)  # It takes podsim's for an HTTP proxy's.
        original(**patience | given | ours)

    return initialize


def shutting_down(original: Callable[[], None]) -> Callable[[], None]:
    """It waits for the other hosts, which may be waiting for this one's next launch."""

    @functools.wraps(original)
    def shutdown() -> None:
        plugin.say_goodbye()
        original()
        plugin.come_back()

    return shutdown


def _note_own_failure(losses: queue.SimpleQueue[str]) -> None:
    if endings.failure():
        losses.put("")


def _end_after_loss(losses: queue.SimpleQueue[str]) -> None:
    """JAX's coordinator also ends every host when one fails, but only after minutes.

    An empty loss is this host's own failure, which it has printed.
    """
    loss = losses.get()
    # The others abort if they outlive the coordinator, which is on host 0.
    time.sleep(_GRACE_SECONDS + (_environment.Host.read().index == 0))
    if loss and (line := lines.here().line):
        say(f"stopping at {line}, because {loss}.")
    sys.stdout.flush()
    own = endings.failure()
    os._exit(own.status if own else 1)
