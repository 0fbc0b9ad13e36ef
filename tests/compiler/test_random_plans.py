"""Random programs of views and products, with arrays large enough to have layouts and be repeated.

Whatever the compiler makes of them gives the CPU's values, and the same bits in any size of HBM.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from compiling import GIB, plan
from helpers import assert_close, normal, run_on

SHAPES = [(128, 128), (8, 16, 128), (128, 2, 64), (1, 256, 64), (16384,), (4, 32, 1, 128)]


def like(y, x):
    return y.reshape(x.shape)


def square(x):
    return x.reshape(128, 128)


def batched(x, y, _):
    x, y = x.reshape(32, 4, 128), y.reshape(128, 32, 4)
    return jnp.einsum("ibk,kjb->bij", x, y, precision="highest").repeat(4, 1) / 8


def convolved(x, y, _):
    image, filters = x.reshape(8, 8, 16, 16), y.ravel()[:576].reshape(8, 8, 3, 3)
    return lax.conv(image, filters, (1, 1), "SAME", precision="highest") / 8


def scanned(x, y, _):
    def step(carried, row):
        return jnp.tanh(carried.T + row), carried.sum(0) / 8

    last, sums = lax.scan(step, square(x), square(y)[:3])
    return last * sums.mean(0)


# Each makes 16,384 elements of two such arrays and a random number.
STEPS = [
    lambda x, y, n: jnp.tanh(x) * like(y, x),
    lambda x, y, n: x + like(y, x),
    lambda x, y, n: x.reshape(SHAPES[n % len(SHAPES)]),
    lambda x, y, n: jnp.moveaxis(x, n % x.ndim, n // 7 % x.ndim),
    lambda x, y, n: jnp.flip(x, n % x.ndim),
    lambda x, y, n: jnp.roll(x, 3, n % x.ndim),
    lambda x, y, n: x - x.mean(n % x.ndim, keepdims=True),
    lambda x, y, n: 4 * jax.nn.softmax(x / (1 + jnp.abs(x).max()), n % x.ndim),
    lambda x, y, n: jnp.dot(square(x), square(y), precision="highest") / 8,
    lambda x, y, n: jnp.concatenate([square(x)[:, :64], jnp.sin(square(y))[:, 64:]], 1),
    lambda x, y, n: square(x).at[n % 128].set(square(y)[:, 0]),
    lambda x, y, n: lax.cond(n % 2 + 0 * x.sum() > 0, lambda: square(x).T, lambda: -square(y)),
    batched,
    convolved,
    scanned,
]


def random_function(seed):
    choices = np.random.default_rng(seed).integers(1 << 20, size=(14, 4)).tolist()

    def forward(*arrays):
        arrays = list(arrays)
        for step, first, second, number in choices:
            x, y = arrays[-1 - first % 2], arrays[second % len(arrays)]
            arrays.append(STEPS[step % len(STEPS)](x, y, number))
        return arrays[-1], arrays[-2], arrays[7]

    def with_gradient(*arrays):
        results, pull_back = jax.vjp(forward, *arrays)
        return *results, *pull_back(results)

    return jax.jit(with_gradient if seed % 2 else forward, keep_unused=True)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program(seed):
    function, arguments = random_function(seed), [normal(*shape) for shape in SHAPES[:3]]
    chip = {"kernel_vmem_mib": 0.5, "vmem_mib": 0.75 if seed % 3 == 0 else 0.5}
    roomy = plan(function, *arguments, **chip)
    tight = plan(function, *arguments, hbm_gib=0.7 * roomy.peak / GIB, **chip)
    results = roomy.run(*arguments)
    for ours, theirs in zip(results, run_on("cpu", function, *arguments), strict=True):
        scale = 1 + np.abs(theirs).max()
        assert_close(ours / scale, theirs / scale, 1e-4)
    assert [x.tobytes() for x in tight.run(*arguments)] == [x.tobytes() for x in results]
    assert tight.peak <= roomy.peak
