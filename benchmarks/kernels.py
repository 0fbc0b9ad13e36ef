"""The Pallas kernels of `reference/kernels.csv`, each as a function and its arguments' shapes.

tokamax's are reached through its private modules, since its public functions take no block sizes.
"""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention

# What a call that the host timed adds: that of the same sources' plain programs.
HOST_SECONDS = {"device": 0, "host": 110e-6, "host_2_digits": 400e-6}

# Seven of these have up to 35.5 MiB of blocks and scratch, so they ran with the limit raised.
FLAGS = {("tokamax_gmm", "tpu7x"): {"xla_tpu_scoped_vmem_limit_kib": 48 * 1024}}


def settings(text):
    pairs = (word.split("=") for word in text.split())
    return {name: int(value) if value.isdigit() else value for name, value in pairs}


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def matmul(shapes, blocks, *, is_transposed=False, activation=lambda x: x):
    """As in JAX's tutorial: sums in f32 along the last axis of the grid."""
    (m, k, n), (rows, depth, columns) = ([each[x] for x in "mkn"] for each in (shapes, blocks))

    def kernel(x, y, result, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        summed = ((1,), (1 if is_transposed else 0,)), ((), ())
        total[...] += lax.dot_general(x[...], y[...], summed, preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            result[...] = activation(total[...]).astype(result.dtype)

    right = pl.BlockSpec((depth, columns), lambda i, j, step: (step, j))
    if is_transposed:
        right = pl.BlockSpec((columns, depth), lambda i, j, step: (j, step))
    multiply = pl.pallas_call(
        kernel,
        bf16(m, n),
        grid=(m // rows, n // columns, k // depth),
        in_specs=[pl.BlockSpec((rows, depth), lambda i, j, step: (i, step)), right],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
    )
    return multiply, [bf16(m, k), bf16(n, k) if is_transposed else bf16(k, n)]


def heads(shapes, count, width):
    return bf16(shapes["batch"], shapes["seq"], shapes[count], shapes[width])


def queries_keys_values(shapes):
    sides = ("heads", "head_dim"), ("kv_heads", "head_dim"), ("kv_heads", "v_dim")
    return [heads(shapes, *each) for each in sides]


def flash(shapes, blocks):
    q, major, inner = blocks["q"], blocks["kv"], blocks["kv_compute"]
    sizes = flash_attention.BlockSizes(
        block_q=q,
        block_k_major=major,
        block_k=inner,
        block_b=1,
        block_q_major_dkv=q,
        block_k_major_dkv=major,
        block_k_dkv=inner,
        block_q_dkv=q,
        block_k_major_dq=major,
        block_k_dq=inner,
        block_q_dq=q,
    )

    def attend(*arrays):
        segments = jnp.zeros((shapes["batch"], shapes["seq"]), jnp.int32)
        result = flash_attention.flash_attention(
            *(x.swapaxes(1, 2) for x in arrays),
            segment_ids=flash_attention.SegmentIds(segments, segments),
            causal=shapes["mask"] == "causal",
            block_sizes=sizes,
        )
        return result.swapaxes(1, 2)

    return attend, queries_keys_values(shapes)


def flash_of_2023(q, k, v):
    """Attention as MaxText called it at commit 76bd53b0f, before there was splash."""
    sizes = flash_attention.BlockSizes(
        **dict.fromkeys(("block_q", "block_k", "block_k_major", "block_k_major_dq"), 512),
        **{f"block_{side}_dkv": 512 for side in ("q", "k", "q_major", "k_major")},
        block_b=min(2, len(q)),
        block_q_dq=1024,
        block_k_dq=256,
    )
    segments = flash_attention.SegmentIds(*[jnp.ones((len(q), q.shape[2]), jnp.int32)] * 2)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    return flash_attention.flash_attention(q, k, v, None, segments, causal=True, block_sizes=sizes)


def flash_gradients(shapes, blocks):
    attend, arguments = flash(shapes, blocks)
    return jax.grad(lambda *arrays: attend(*arrays).mean(), (0, 1, 2)), arguments


def tokamax(name):
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Or it would take our command line for its own.
    return importlib.import_module(f"tokamax._src.ops.{name}")


def group_sizes(shapes):
    rows, groups = shapes["m"], shapes["groups"]
    if shapes["sizes"] == "even":
        return np.full(groups, rows // groups, np.int32)
    if shapes["sizes"] == "random":  # These are not published, so each row picks a group.
        return np.random.default_rng(0).multinomial(rows, [1 / groups] * groups).astype(np.int32)
    return np.array(shapes["sizes"].split("/"), np.int32)


def grouped(name, shapes, blocks, **options):
    return functools.partial(
        getattr(tokamax("ragged_dot.pallas_mosaic_tpu_kernel"), name),
        group_sizes=group_sizes(shapes),
        tiling=tuple(blocks[side] for side in "mkn"),
        input_buffer_count=blocks["buffers"],
        precision=(lax.Precision.DEFAULT,) * 2,
        out_dtype=jnp.bfloat16,
        **options,
    )


def gmm(shapes, blocks, *, is_transposed=False):
    m, k, n, groups = (shapes[name] for name in ("m", "k", "n", "groups"))
    weights = bf16(groups, n, k) if is_transposed else bf16(groups, k, n)
    return grouped("gmm", shapes, blocks, transpose_rhs=is_transposed), [bf16(m, k), weights]


def tgmm(shapes, blocks):
    multiply = grouped("tgmm", shapes, blocks)
    return lambda x, y: multiply(x.T, y), [bf16(shapes["m"], shapes[side]) for side in "kn"]


def splash(shapes, blocks):
    module = tokamax("attention.pallas_mosaic_tpu")
    q, k, v = (module.splash.QKVLayout(int(digit)) for digit in str(blocks["layouts"]))
    config = module.Config(
        block_q=blocks["q"],
        block_kv=blocks["kv"],
        block_kv_compute=blocks["kv_compute"],
        q_layout=q,
        k_layout=k,
        v_layout=v,
        use_experimental_scheduler=bool(blocks["scheduler"]),
        use_base2_exp=bool(blocks["exp2"]),
    )
    attend = module.PallasMosaicTpuFlashAttention(config=config)
    is_causal = shapes["mask"] == "causal"
    return functools.partial(attend, is_causal=is_causal), queries_keys_values(shapes)


def splash_backward(shapes, blocks):
    """Alone: it is given the forward pass's result and its statistics."""
    module = tokamax("attention.pallas_mosaic_tpu_vjp")
    config = module.Config(
        block_q_dkv=blocks["q"],
        block_kv_dkv=blocks["kv"],
        block_kv_dkv_compute=blocks["kv_compute"],
        use_base2_exp=bool(blocks["exp2"]),
    )
    backward = functools.partial(
        module.PallasMosaicTpuFlashAttentionVjp(config=config),
        mask=tokamax("attention.base").Mask(is_causal=shapes["mask"] == "causal"),
        precision=(lax.DotAlgorithmPreset.BF16_BF16_F32,) * 2,
        logits_dtype=jnp.dtype(jnp.float32),
        logits_scale=shapes["head_dim"] ** -0.5,
        logits_soft_cap=None,
        bias=None,
        dropout_mask=None,
        dropout_rate=0.0,
        paging_info=None,
        q_indices=None,
        k_indices=None,
        normalize_output=True,
        return_residuals=False,
    )
    statistics = jax.ShapeDtypeStruct([shapes[x] for x in ("batch", "heads", "seq")], jnp.float32)
    result = heads(shapes, "heads", "v_dim")
    arguments = [statistics, result, result, *queries_keys_values(shapes)]
    return lambda each, *arrays: backward((each, each), *arrays), arguments


KERNELS = {
    "flash_fwd_segmented": flash,
    "flash_grad_segmented": flash_gradients,
    "matmul": matmul,
    "matmul_relu": functools.partial(matmul, activation=jax.nn.relu),
    "matmul_rhs_transposed": functools.partial(matmul, is_transposed=True),
    "tokamax_gmm": gmm,
    "tokamax_gmm_rhs_transposed": functools.partial(gmm, is_transposed=True),
    "tokamax_splash_bwd": splash_backward,
    "tokamax_splash_fwd": splash,
    "tokamax_tgmm": tgmm,
}

# What these skipped is not on record in full.
SPARSE = ("block_sparse_matmul", "masked_output_matmul")
