"""What the links of real pods carry."""

import jax
import numpy as np
import pytest
from jax import lax

import podsim
from chip_worker.hardware import parse_slice
from helpers import assert_close, make_mesh, normal, per_device, put, traffic_of

ELEMENTS = 36 * 8 * 1024  # Large enough to split, and divisible by every group's size.


def all_reduce_traffic(pod):
    count = jax.device_count()
    mesh = make_mesh(a=count)
    values = np.random.default_rng(0).integers(-99, 99, (count, ELEMENTS)).astype(np.float32)
    x, results = put(values, mesh, "a"), []
    total = per_device(lambda x: lax.psum(x, "a"), mesh)
    traffic = traffic_of(pod, lambda: results.append(total(x)) or results)
    np.testing.assert_array_equal(results[0], np.tile(values.sum(0), (count, 1)))
    return traffic


def assert_uses_every_link(traffic, pod):
    def are_adjacent(one, other):
        positions = zip(*map(pod.chip_position, (one, other)), pod.device_grid[1:], strict=True)
        wraps = (*pod.wraparound, True)
        gaps = [
            min(abs(a - b), side - abs(a - b)) if wrap else abs(a - b)
            for (a, b, side), wrap in zip(positions, wraps, strict=True)
        ]
        return sum(gaps) == 1

    chips = range(pod.chips)
    assert set(traffic) == {(a, b) for a in chips for b in chips if are_adjacent(a, b)}
    assert min(traffic.values()) > 0


def assert_sends_the_textbook_bytes(traffic, chips):
    for chip in range(chips):
        sent = sum(size for (sender, _), size in traffic.items() if sender == chip)
        assert sent == 2 * (chips - 1) * ELEMENTS * 4 // chips


def test_all_reduce_on_a_2d_torus(pod):
    traffic = all_reduce_traffic(pod)
    assert_uses_every_link(traffic, parse_slice("v5e-8+wrap"))
    assert_sends_the_textbook_bytes(traffic, 8)
    assert traffic[0, 2] == traffic[0, 6]  # Both ways round the ring carry the same.


def test_all_reduce_without_wraparound_and_with_two_devices_a_chip(small_pod):
    traffic = all_reduce_traffic(small_pod)
    assert_uses_every_link(traffic, parse_slice("v3-8"))
    assert_sends_the_textbook_bytes(traffic, 4)


@pytest.mark.parametrize(("name", "slices"), [("v4:2x2x3+wrap", 1), ("v5e:2x1", 3)])
@pytest.mark.slow
def test_all_reduce_in_3d_and_between_slices(name, slices):
    expected = parse_slice(name, slices)
    with podsim.launch(name, num_slices=slices).attach() as pod:
        traffic = all_reduce_traffic(pod)
        places = [(*device.coords, device.slice_index) for device in jax.devices()]
    assert_uses_every_link(traffic, expected)
    assert_sends_the_textbook_bytes(traffic, expected.chips)
    assert places[-1] == ((1, 1, 2, 0) if slices == 1 else (1, 0, 0, 2))


def test_a_copy_between_devices_goes_hop_by_hop(pod):
    x = jax.device_put(normal(1000), jax.devices()[0])
    traffic = traffic_of(pod, lambda: jax.device_put(x, jax.devices()[5]))
    assert {link: size for link, size in traffic.items() if size} == dict.fromkeys(
        [(0, 1), (1, 3), (3, 5)], 4000
    )


COLLECTIVES = {
    "sum": lambda x: (lax.psum(x, "a"), lax.pmean(x, ("b", "a")), lax.pmax(x, "b")),
    "chosen groups": lambda x: lax.psum(x, "a", axis_index_groups=[[3, 0], [1, 2]]),
    "scatter": lambda x: lax.psum_scatter(x, ("b", "a"), scatter_dimension=1, tiled=True),
    "gather": lambda x: (lax.all_gather(x, "a"), lax.all_gather(x, ("b", "a"), axis=1, tiled=True)),
    "all to all": lambda x: (
        lax.all_to_all(x, "a", 1, 0, tiled=True),
        lax.all_to_all(x, "b", 0, 1),
    ),
    "permute": lambda x: lax.ppermute(x, "a", [(0, 2), (2, 1), (1, 0)]) + lax.axis_index("b"),
    "in a loop": lambda x: lax.fori_loop(0, 3, lambda _, y: lax.pmean(y * x, "a"), x),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_on_a_shuffled_mesh(pod, name):
    def on(platform):
        order = np.random.default_rng(0).permutation(8)
        devices = np.array(jax.devices(platform))[order].reshape(4, 2)
        return per_device(COLLECTIVES[name], jax.sharding.Mesh(devices, ("a", "b")))(normal(16, 24))

    assert_close(on("tpu"), on("cpu"))


def test_an_array_that_a_loop_sends_and_then_updates_arrives_as_it_was(pod):
    def count(x):
        def continues(state):
            turn, filled = state
            seen = lax.ppermute(filled, "a", [(0, 1)])
            return (turn < 20) & ((lax.axis_index("a") != 1) | (seen.sum() == turn))

        def fill(state):
            return state[0] + 1, lax.dynamic_update_slice(state[1], np.ones(1, "f4"), (state[0],))

        return lax.while_loop(continues, fill, (0, x))[0][None]

    assert per_device(count, make_mesh(a=4))(np.zeros(4096, np.float32)).tolist() == [20] * 4
