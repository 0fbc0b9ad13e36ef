"""Tunes a Pallas matmul's blocks without a TPU: `python examples/tune_kernel.py [SLICE]`.

Each choice is estimated at full size. The best one then runs on an emulated chip, on a part of the
arrays, and is compared with NumPy.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import podsim

SIDE = 8192


def kernel(x, y, result, total):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total[...] = jnp.zeros_like(total)

    total[...] += jnp.dot(x[...], y[...], preferred_element_type=jnp.float32)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        result[...] = total[...].astype(result.dtype)


def matmul(x, y, *, side, depth):
    """In square blocks of the result, which sum over `depth` terms in each step."""
    (m, k), (_, n) = x.shape, y.shape
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=(m // side, n // side, k // depth),
        in_specs=[
            pl.BlockSpec((side, depth), lambda i, j, step: (i, step)),
            pl.BlockSpec((depth, side), lambda i, j, step: (step, j)),
        ],
        out_specs=pl.BlockSpec((side, side), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((side, side), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
    )(x, y)


def tune(slice_name):
    x = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.bfloat16)
    seconds = {}
    print(" side  depth  modelled  limited by       VMEM")
    for side, depth in itertools.product((128, 256, 512, 1024, 2048), (256, 1024)):
        function = functools.partial(matmul, side=side, depth=depth)
        (program,) = podsim.estimate(function, x, x, slice=slice_name).programs
        call = program.kernels[0]
        verdict = "" if program.fits else "  does not fit"
        print(
            f"{side:5}  {depth:5}  {1e3 * program.seconds:5.1f} ms  {call.unit:10} "
            f"{call.vmem_bytes / 2**20:6.1f} MiB{verdict}"
        )
        if program.fits:
            seconds[side, depth] = program.seconds
    return min(seconds, key=seconds.get)


def main():
    slice_name = sys.argv[1] if len(sys.argv) > 1 else "v5e-1"
    side, depth = tune(slice_name)
    x = np.random.default_rng(0).normal(size=(side, 2 * depth)).astype(jnp.bfloat16)
    with podsim.launch(slice_name) as pod:
        pod.attach()
        result = np.asarray(matmul(x, x.T, side=side, depth=depth), np.float32)
    expected = x.astype(np.float32) @ x.T.astype(np.float32)
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"The best is side={side}, depth={depth}. Run on a chip, it is {error:.2%} off NumPy.")


if __name__ == "__main__":
    main()
