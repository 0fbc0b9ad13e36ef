"""Linear algebra, Fourier transforms and the ops of sparse models, against JAX's CPU backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import fft, linalg

from helpers import assert_close, assert_matches_cpu, make_mesh, normal, put, run_on

pytestmark = pytest.mark.usefixtures("pod", "highest")


def positive(x):
    return x @ x.conj().mT + jnp.eye(x.shape[-1])


def product_of_svd(x):
    left, values, right = linalg.svd(x, full_matrices=False)
    return values, left * values @ right


# Factors are compared up to their signs, in which backends are free.
ALGEBRA = {
    "lu": lambda x: (lax.linalg.lu(x), lax.linalg.lu(x[:, :3]), lax.linalg.lu(x[..., :2])),
    "solve": lambda x: (linalg.solve(x, x.mT), linalg.inv(x), linalg.det(x), linalg.det(0 * x)),
    "gradient": jax.grad(lambda x: linalg.slogdet(x)[1].sum()),
    "cholesky": lambda x: linalg.cholesky(positive(x)),
    "qr": lambda x: [abs(factor) for factor in linalg.qr(x)],
    "eigh": lambda x: [abs(factor) for factor in linalg.eigh(positive(x))],
    "svd": lambda x: product_of_svd(x[0, :, :3]),
    "complex": lambda x: linalg.inv(positive(x + 1j * x.mT)),
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_linear_algebra(name):
    assert_matches_cpu(ALGEBRA[name], normal(2, 5, 5), tolerance=5e-4)


def test_fourier_transforms():
    def transforms(x):
        z = x + 1j * x[::-1]
        real = fft.rfft(x), fft.irfft(z), fft.irfft(z, 7, axis=0), fft.irfft2(fft.rfft2(x))
        gradient = jax.grad(lambda x: abs(fft.rfft(x)).sum())(x)
        return real, fft.fft(z), fft.ifft2(z), fft.fftn(z), gradient

    assert_matches_cpu(transforms, normal(4, 5, 6), tolerance=1e-4)


def test_sharded_batches_of_them():
    def analyse(x):
        return fft.fft2(x), linalg.inv(positive(x)), lax.approx_max_k(x.reshape(8, -1), 3)

    x = normal(8, 24, 24)
    sharded = jax.jit(analyse)(put(x, make_mesh(a=8), "a"))
    assert_close(sharded, run_on("cpu", analyse, x), 1e-3)


@pytest.mark.parametrize("sizes", [[3, 0, 1, 8], [2, 2, 2, 2]], ids=["all rows", "rows left over"])
def test_ragged_dot_and_its_gradients(sizes):
    def with_gradients(x, weights, sizes):
        result, backward = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, weights)
        return result, backward(result + 1)

    arguments = normal(12, 5), normal(4, 5, 7), np.array(sizes, np.int32)
    assert_matches_cpu(with_gradients, *arguments, tolerance=1e-4)


def test_ragged_dot_with_sizes_for_each_of_a_batch():
    x, weights, sizes = normal(2, 6, 5), normal(2, 3, 5, 4), np.array([[1, 5, 0], [2, 2, 2]], "i4")
    chosen = np.stack([each.repeat(count, 0) for each, count in zip(weights, sizes, strict=True)])
    product = run_on("tpu", jax.vmap(lax.ragged_dot), x, weights, sizes)
    assert_close(product, np.einsum("bmk,bmkn->bmn", x, chosen))


def test_approximate_top_k():
    def search(x):
        return lax.approx_max_k(x, 5), lax.approx_min_k(x.T, 3, reduction_dimension=0)

    assert_matches_cpu(search, normal(3, 4000), tolerance=0)
    assert_matches_cpu(search, normal(3, 20), tolerance=0)
