"""Twisted tori, in estimates and on a pod."""

import jax
import numpy as np
import pytest
from jax import lax

import podsim
from chip_worker.hardware import HardwareError, parse_slice
from compiling import array, mesh_of
from helpers import assert_close, make_mesh, normal, per_device, reported, traffic_of


def all_to_all_seconds(name):
    mesh = mesh_of(a=parse_slice(name).devices)
    function = per_device(lambda x: lax.all_to_all(x, "a", 1, 1, tiled=True), mesh)
    x = array(8 * mesh.size, 1 << 22, mesh=mesh, spec=["a"])
    return podsim.estimate(function, x, slice=name).programs[0].seconds


@pytest.mark.parametrize(("shape", "measured"), [("4x4x8", 1.63), ("4x8x8", 1.31)])
def test_twisting_speeds_up_an_all_to_all_as_on_a_v4(shape, measured):
    """Jouppi et al. 2023, arXiv 2304.01433."""
    plain, twisted = (all_to_all_seconds(f"v4:{shape}_{x}") for x in ("untwisted", "twisted"))
    assert plain / twisted == pytest.approx(measured, rel=0.08)


def test_a_short_axis_wraps_half_way_round_the_long_ones():
    def neighbours(name, chip):
        slice_ = parse_slice(name)
        return {slice_.chip_position(x)[:3] for x in slice_.fabric.neighbours(chip)}

    inner = {(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 7)}
    assert neighbours("v4:4x4x8_twisted", 0) == inner | {(3, 0, 4), (0, 3, 4)}
    assert neighbours("v4:4x8x8_twisted", 0) == inner | {(3, 4, 4), (0, 7, 0)}


def test_other_shapes_cannot_twist():
    for name in ("v4:4x4x4_twisted", "v4:4x4x12_twisted", "v5e:4x8_twisted"):
        with pytest.raises(HardwareError, match="cannot twist"):
            parse_slice(name)


def exchange(x):
    return (
        lax.psum(x, ("a", "b")),
        lax.psum(x, "b"),
        lax.psum_scatter(x, ("a", "b"), scatter_dimension=1, tiled=True),
        lax.all_gather(x, "a", tiled=True),
        lax.all_to_all(x, ("a", "b"), 1, 1, tiled=True),
        lax.all_to_all(x, "a", 1, 1, tiled=True),
        lax.ppermute(x, "a", [(0, 2), (2, 1), (1, 3)]),
    )


@pytest.mark.slow
def test_a_twisted_pod_computes_as_numpy_and_sends_what_the_model_counts():
    x, results = np.round(99 * normal(16, 1 << 16)), []
    with podsim.launch("v4:2x2x4_twisted").attach() as pod:
        function = per_device(exchange, make_mesh(a=4, b=4))
        sent = traffic_of(pod, lambda: results.extend(function(x)) or results)
        results, program = jax.device_get(results), reported(pod, "exchange")
    grid = x.reshape(4, 4, -1)
    expected = [
        np.tile(x.sum(0), (16, 1)),
        np.repeat(grid.sum(1), 4, 0),
        x.sum(0).reshape(16, -1),
        np.tile(grid.swapaxes(0, 1).reshape(16, -1), (4, 1)),
        x.reshape(16, 16, -1).swapaxes(0, 1).reshape(16, -1),
        x.reshape(4, 4, 4, -1).swapaxes(0, 2).reshape(16, -1),
        np.concatenate([0 * grid[0], grid[2], grid[0], grid[1]]),
    ]
    assert_close(results, expected, 0)
    assert sent[0, 9] > 0  # From (0, 0, 0) to (1, 0, 2).
    counted = {(link.chip, link.neighbour): link.bytes for link in program.links}
    assert {link: size for link, size in sent.items() if size} == counted
