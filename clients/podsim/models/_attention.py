"""Causal attention by JAX's splash kernel, with windows, and with queries split over devices."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from podsim.models._setup import Setup

_LEAST_BLOCK, _INNER_BLOCK, _LARGEST_BLOCK = 128, 512, 2048
_FUSED_BLOCKS = 8


def balanced_order(length: int, devices: int) -> np.ndarray[Any, Any]:
    """Positions, so that each device has an early part and a late one, and so as much work."""
    if devices == 1:
        return np.arange(length, dtype=np.int32)
    early, late = np.arange(length, dtype=np.int32).reshape(2, devices, -1)
    return np.stack([early, late[::-1]], 1).ravel()


def _in_order(x: Array, devices: int) -> Array:
    """Undoes `balanced_order`, on [batch, head, position, width]."""
    parts = x.reshape(*x.shape[:2], devices, 2, -1, x.shape[-1])
    return jnp.concatenate([parts[:, :, :, 0], parts[:, :, ::-1, 1]], 2).reshape(x.shape)


def first_visible(position: Any, window: int | None, chunked: bool) -> Any:
    if window is None:
        return 0
    return position - position % window if chunked else position - window + 1


def block_size(length: int, window: int | None, vmem_mib: int | None) -> int:
    """For so many queries on a device."""
    most = min(
        _LARGEST_BLOCK if (vmem_mib or 0) >= 64 else 1024, max(window or length, _INNER_BLOCK)
    )
    return math.gcd(length, 1 << most.bit_length() - 1)


def fused_block(length: int, block: int, window: int | None, width: int) -> int | None:
    """The keys in a block of the fused backward kernel, or None if two kernels are better.

    The fused one stores the queries' gradient for each block, and visits those outside a window.
    """
    most = block * max(1, 512 // max(width, _LEAST_BLOCK)) if block == _LARGEST_BLOCK else block
    while 2 * block <= most and length > _FUSED_BLOCKS * block and length % (2 * block) == 0:
        block *= 2
    return block if length <= min(2 * _FUSED_BLOCKS * block, 2 * (window or length)) else None


def padded(length: int) -> int:
    return length + -length % (_LEAST_BLOCK if length < 2 * _INNER_BLOCK else _INNER_BLOCK)


@dataclasses.dataclass(frozen=True)
class _Mask(splash.Mask):
    """The kernel computes it from the positions. JAX's own are filled in whole to find the blocks
    to skip, which takes minutes for a long sequence."""

    length: int
    devices: int
    window: int | None
    chunked: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length

    @functools.cached_property
    def q_sequence(self) -> np.ndarray[Any, Any]:
        return balanced_order(self.length, self.devices)

    def mask_function(self, query: Any, key: Any) -> Any:
        if self.window is None:
            return key <= query
        return (key <= query) & (key >= first_visible(query, self.window, self.chunked))

    def __getitem__(self, index: Any) -> np.ndarray[Any, Any]:
        """JAX asks only whether any of a block is visible, and whether all of it is."""
        rows, columns = index
        first, last = int(self.q_sequence[rows.start]), int(self.q_sequence[rows.stop - 1])
        starts = [first_visible(each, self.window, self.chunked) for each in (first, last)]
        has_any = columns.start <= last and columns.stop > starts[0]
        return np.array([[has_any, columns.stop - 1 <= first and columns.start >= starts[1]]])


def attention(
    q: Array, k: Array, v: Array, sinks: Array | None, window: int | None, setup: Setup
) -> Array:
    """Of [batch, position, head, width], in `balanced_order`. Groups of heads may share k and v."""
    devices, length = setup.parts("queries"), q.shape[1]
    whole = length if devices > 1 else padded(length)
    window = window if window and window < length else None
    kernel = _kernel(whole, q.shape[2] // setup.parts("columns"), window, setup)

    def attend(kernel: Any, sinks: Array | None, *arrays: Array) -> Array:
        q, k, v = (jnp.pad(x, [(0, 0), (0, whole - length), (0, 0), (0, 0)]) for x in arrays)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        if devices > 1:
            k, v = (
                _in_order(lax.all_gather(x, "context", axis=2, tiled=True), devices) for x in (k, v)
            )
        result = (setup.attention or jax.vmap(functools.partial(kernel, sinks=sinks)))(q, k, v)
        return result.swapaxes(1, 2)[:, : arrays[0].shape[1]]

    tables = kernel.manual_sharding_spec(jax.NamedSharding(setup.mesh, setup.spec(None, "queries")))
    heads = setup.spec("batch", "queries", "columns")
    mapped = setup.on_each_device(attend, (tables, setup.spec("columns"), *[heads] * 3), heads)
    return jnp.asarray(mapped(kernel, sinks, q, k, v))


def _kernel(length: int, heads: int, window: int | None, setup: Setup) -> Any:
    devices = setup.parts("queries")
    share = length // devices
    block = block_size(share, window, setup.vmem_mib)
    inner = min(block, _INNER_BLOCK)
    fused = fused_block(length, block, window, setup.config.head_width)
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=inner,
        block_q_dkv=block,
        block_kv_dkv=fused or block,
        block_kv_dkv_compute=inner,
        block_q_dq=None if fused else block,
        block_kv_dq=None if fused else block if (setup.vmem_mib or 0) >= 64 else inner,
        use_fused_bwd_kernel=bool(fused),
    )
    return splash.make_splash_mha(
        splash.MultiHeadMask([_Mask(length, devices, window, setup.config.chunked)] * heads),
        block_sizes=sizes,
        head_shards=1,
        q_seq_shards=devices,
        attn_logits_soft_cap=setup.config.attention_cap,
        residual_checkpoint_name="context",
        interpret=not setup.is_on_tpu,
    )
