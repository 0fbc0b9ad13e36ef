"""`ragged_all_to_all`, against NumPy, since JAX's CPU backend lacks it."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError

import podsim
from compiling import array, mesh_of
from helpers import assert_close, make_mesh, normal, per_device, reported, traffic_of

DEVICES, ROWS = 8, 32


def tables(sizes):
    """From the rows that each sender has for each receiver."""
    starts, places = np.cumsum(sizes, 1) - sizes, np.cumsum(sizes, 0) - sizes
    return [x.astype("i4").ravel() for x in (starts, sizes, places, sizes.T)]


def exchange(rows, output, *tables):
    return lax.ragged_all_to_all(rows, output, *tables, axis_name="a")


def arguments(seed):
    sizes = np.random.default_rng(seed).integers(5, size=(DEVICES, DEVICES))
    return normal(DEVICES * ROWS, 128), np.full((DEVICES * ROWS, 128), -1, "f4"), *tables(sizes)


def in_numpy(rows, output, starts, sizes, places, _):
    result = output.copy()
    for at, (sender, receiver) in enumerate(np.ndindex(DEVICES, DEVICES)):
        sent = rows[sender * ROWS + starts[at] :][: sizes[at]]
        result[receiver * ROWS + places[at] :][: sizes[at]] = sent
    return result


def test_rows_arrive_and_cross_the_links_that_the_report_counts(pod):
    def dispatch(*arguments):
        return exchange(*arguments)

    function, given = per_device(dispatch, make_mesh(a=DEVICES)), arguments(0)
    sent = traffic_of(pod, lambda: function(*given))
    program = reported(pod, "dispatch")
    assert {link: size for link, size in sent.items() if size} == {
        (link.chip, link.neighbour): link.bytes for link in program.links
    }
    assert ([x.op for x in program.collectives], program.assumptions) == (["ragged_all_to_all"], [])
    assert_close(function(*given), in_numpy(*given), 0)


def test_its_gradient_sends_the_rows_back(pod):
    function, (rows, *rest) = per_device(exchange, make_mesh(a=DEVICES)), arguments(1)
    gradient = jax.grad(lambda rows: (function(rows, *rest) ** 2).sum() / 2)(rows)
    is_sent = np.arange(ROWS) < rest[2].reshape(DEVICES, DEVICES).sum(1, keepdims=True)
    assert_close(gradient, rows * is_sent.reshape(-1, 1), 1e-6)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [(2, r"device 0 sends rows 40:\d+ of 32"), (4, "is sent rows 40:"), (5, "expects .40. rows")],
)
def test_tables_that_a_tpu_would_trust_are_checked(pod, table, complaint):
    given = list(arguments(0))
    given[table][0] = 40
    with pytest.raises(JaxRuntimeError, match=f"test_ragged.py.*{complaint}"):
        per_device(exchange, make_mesh(a=DEVICES))(*given).block_until_ready()


def test_an_estimate_assumes_a_balance_and_says_so():
    mesh = mesh_of(a=DEVICES)
    rows = array(DEVICES * 8192, 4096, mesh=mesh, spec="a")
    table = array(DEVICES**2, dtype="i4", mesh=mesh, spec="a")

    def estimate(function, *arguments):
        return podsim.estimate(per_device(function, mesh), *arguments, slice="v5e-8").programs[0]

    ragged = estimate(exchange, rows, rows, *[table] * 4)
    even = estimate(lambda x: lax.all_to_all(x, "a", 0, 0, tiled=True), rows)
    assert ragged.seconds == pytest.approx(even.seconds, rel=0.2)
    assert "assumed to be balanced" in ragged.assumptions[0]
