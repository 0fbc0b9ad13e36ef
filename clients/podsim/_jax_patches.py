"""Every change that podsim makes to JAX, so that scripts written for a TPU run as they are."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxlib import utils, xla_client

if TYPE_CHECKING:
    from podsim._client import Client

_FATAL = 3

_originals: dict[tuple[Any, str], Any] = {}


def skip_distributed_start() -> None:
    """Scripts call `initialize` to find their other hosts. It would search the network for them."""

    def initialize(original: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(original)(lambda *arguments, **keywords: None)

    _patch(jax.distributed, "initialize", initialize)


def install(client: "Client") -> None:
    skip_distributed_start()
    _patch(jax.Device, "memory_stats", functools.partial(_memory_stats, client))
    _patch(xla_client, "batched_device_put", _copying_odd_strides)


def remove() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


@contextlib.contextmanager
def disconnecting() -> Iterator[None]:
    """The proxy client logs an error for each thing it holds when a pod ends, even by design."""
    utils.absl_set_min_log_level(_FATAL)
    try:
        yield
    finally:
        utils.absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 1)))


def _patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrap(_originals.setdefault((owner, name), getattr(owner, name))))


def _memory_stats(client: "Client", original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The proxy protocol has no request for this, so the Pod API answers."""

    def memory_stats(device: Any) -> Any:
        if device.platform != "tpu":
            return original(device)
        # JAX sends requests and deletions without waiting. A round trip puts them all behind us.
        with jax.ensure_compile_time_eval():
            jax.device_put(np.zeros(0, np.float32), device).block_until_ready()
        memory = client.memory(device.id)
        return {
            "num_allocs": memory.allocations,
            "bytes_in_use": memory.used_bytes,
            "peak_bytes_in_use": memory.peak_bytes,
            "largest_alloc_size": memory.largest_allocation_bytes,
            "bytes_limit": memory.limit_bytes,
            "bytes_reserved": 0,
            "peak_bytes_reserved": 0,
            "bytes_reservable_limit": memory.limit_bytes,
            "largest_free_block_bytes": memory.limit_bytes - memory.used_bytes,
        }

    return memory_stats


def _copying_odd_strides(original: Callable[..., Any]) -> Callable[..., Any]:
    """The proxy client refuses reversed and broadcast NumPy arrays, such as `images[:, ::-1]`."""

    def batched_device_put(
        aval: Any, sharding: Any, shards: Any, *rest: Any, **keywords: Any
    ) -> Any:
        # One copy serves all replicas, so that the client still sends it only once.
        distinct = {id(shard): shard for shard in shards}
        copies = {key: _with_forward_strides(shard) for key, shard in distinct.items()}
        return original(aval, sharding, [copies[id(shard)] for shard in shards], *rest, **keywords)

    return batched_device_put


def _with_forward_strides(shard: Any) -> Any:
    if min(getattr(shard, "strides", ()), default=1) > 0:
        return shard
    return np.array(shard, order="C")
