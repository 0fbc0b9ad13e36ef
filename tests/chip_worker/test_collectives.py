"""Collectives against NumPy, on routers that real gRPC links join within this process.

Every one also checks that each link carried exactly the bytes that the cost model counts.
"""

import functools

import ml_dtypes
import numpy as np
import pytest

from chip_worker.hardware import parse_slice
from chip_worker.ir import dtypes
from chip_worker.ir.program import Op, Value
from chip_worker.network import part
from chip_worker.network.exchange import Exchange
from chip_worker.network.plan import plan_collective
from chip_worker.ops import collectives
from pod_controller.compiler.cost.network import Network
from routers import Routers

PODS = [
    ("v5e:2x3", 1),
    ("v5e:4x3+wrap", 1),
    ("v5e:5x1", 1),
    ("v4:2x2x3", 1),
    ("v4:3x2x4+wrap", 1),
    ("v4:2x2x4_twisted", 1),
    pytest.param(("v4:2x4x4_twisted", 1), marks=pytest.mark.thorough),
    pytest.param(("tpu7x:1x2x2_twisted", 2), marks=pytest.mark.slow),
    ("v3:2x2", 1),
    ("v5e:2x2", 3),
]


class Torus(Routers):
    def run(self, name, inputs, result_shape, **attributes):
        """`inputs` has an array for each device."""
        operand, result = Value(inputs.dtype, inputs.shape[1:]), Value(inputs.dtype, result_shape)
        op = Op(name, (operand,), (result,), attributes)

        def take_part(router, device, run):
            participant = collectives.Participant(self.slice, np.arange(self.slice.devices), device)
            exchange = Exchange(router, device, run, 0, 0)
            return collectives.OPS[name].rule(op, participant)(exchange, [inputs[device, ...]])[0]

        network, before = Network(self.slice, np.arange(self.slice.devices)), self.link_bytes()
        results = self.on_devices(take_part, self.slice.devices)
        assert self.link_bytes() - before == network.link_bytes([(network.transfer(op), 1)])
        return np.stack(results)


@pytest.fixture(scope="module", params=PODS, ids=lambda slice_: f"{slice_[0]}*{slice_[1]}")
def torus(request):
    torus = Torus(parse_slice(*request.param))
    yield torus
    torus.close()


@pytest.fixture(params=["swept", "pipelined"])
def lines(request, monkeypatch):
    """Without this, no block here would be large enough to be sent alone along a line."""
    if request.param == "pipelined":
        monkeypatch.setattr(part, "_SWEPT_BYTES", 0)


def random_groups(random, slice_):
    """Sub-grids in any order of axes, or groups with no shape at all."""
    ids = np.arange(slice_.devices)
    if random.random() < 0.35:
        size = random.choice([size for size in range(1, len(ids) + 1) if len(ids) % size == 0])
        return random.permutation(ids).reshape(-1, size)
    sides = [f for side in slice_.device_grid[::-1] for f in ([2, 2] if side == 4 else [side])]
    grid = ids.reshape(sides).transpose(random.permutation(len(sides)))
    return grid.reshape(-1, int(np.prod(grid.shape[random.integers(len(sides)) :])))


def random_inputs(random, slice_, multiple):
    """Whole numbers, so that sums are exact. The chosen axis is a multiple of `multiple` long."""
    shape = random.integers(1, 6, random.integers(1, 4))
    if random.random() < 0.25:
        shape[-1] = random.integers(70_000, 80_000) // shape[:-1].prod() // multiple  # It is split.
    axis = int(random.integers(len(shape)))
    shape[axis] *= multiple
    dtype = [np.float32, np.int32, np.float64, ml_dtypes.bfloat16][random.integers(4)]
    return random.integers(-4, 5, (slice_.devices, *shape)).astype(dtype), axis


def check(torus, name, inputs, groups, reference, **attributes):
    """`reference` maps a group's inputs, in rank order, to its outputs."""
    outputs = {}
    for group in groups:
        members = group[group >= 0]
        outputs |= zip(members, reference(inputs[members].astype(np.float64)), strict=True)
    expected = np.stack([outputs[device] for device in range(len(inputs))])
    actual = torus.run(name, inputs, expected.shape[1:], groups=groups, **attributes)
    assert actual.dtype == inputs.dtype
    np.testing.assert_array_equal(actual.astype(np.float64), expected)


def cases(torus, divisible):
    for seed in range(10):
        random = np.random.default_rng([seed, torus.slice.devices])
        groups = random_groups(random, torus.slice)
        yield groups, *random_inputs(random, torus.slice, groups.shape[1] if divisible else 1)


@pytest.mark.parametrize(("combiner", "reduce"), [("add", np.sum), ("maximum", np.max)])
def test_all_reduce(torus, lines, combiner, reduce):
    for groups, inputs, _ in cases(torus, divisible=False):
        check(
            torus,
            "all_reduce",
            inputs,
            groups,
            lambda x: [reduce(x, 0)] * len(x),
            combiner=combiner,
        )


def test_reduce_scatter(torus, lines):
    def reference(x, axis):
        return np.split(x.sum(0), len(x), axis)

    for groups, inputs, axis in cases(torus, divisible=True):
        expected = functools.partial(reference, axis=axis)
        check(torus, "reduce_scatter", inputs, groups, expected, combiner="add", axes=(axis,))


def test_all_gather(torus, lines):
    def reference(x, axis):
        return [np.concatenate(x, axis)] * len(x)

    for groups, inputs, axis in cases(torus, divisible=False):
        expected = functools.partial(reference, axis=axis)
        check(torus, "all_gather", inputs, groups, expected, axes=(axis,))


def test_all_to_all(torus):
    def reference(x, axis):
        sent = [np.split(each, len(x), axis) for each in x]
        return [np.concatenate(received, 0) for received in zip(*sent, strict=True)]

    for groups, inputs, axis in cases(torus, divisible=True):
        expected = functools.partial(reference, axis=axis)
        check(
            torus, "all_to_all", inputs, groups, expected, split_dimension=axis, concat_dimension=0
        )


def test_collective_permute(torus):
    random = np.random.default_rng(0)
    for _, inputs, _ in cases(torus, divisible=False):
        pairs = np.stack([random.permutation(len(inputs)) for _ in range(2)], 1)[1:]
        expected = np.zeros_like(inputs)
        expected[pairs[:, 1]] = inputs[pairs[:, 0]]
        actual = torus.run(
            "collective_permute", inputs, inputs.shape[1:], source_target_pairs=pairs
        )
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn])
def test_types_of_under_a_byte_travel_packed(torus, dtype):
    count, random = torus.slice.devices, np.random.default_rng(0)
    groups = np.arange(count)[None]
    inputs = random.integers(4, size=(count, 3, 3 * count)).astype(dtype)

    def swapped(x):
        return [
            np.concatenate(each) for each in zip(*(np.split(y, count, 1) for y in x), strict=True)
        ]

    check(torus, "all_gather", inputs, groups, lambda x: [np.hstack(x)] * count, axes=(1,))
    check(torus, "all_to_all", inputs, groups, swapped, split_dimension=1, concat_dimension=0)
    largest = {"combiner": "maximum"}
    check(torus, "all_reduce", inputs, groups, lambda x: [x.max(0)] * count, **largest)
    pieces = functools.partial(np.split, indices_or_sections=count, axis=1)
    check(torus, "reduce_scatter", inputs, groups, lambda x: pieces(x.max(0)), axes=(1,), **largest)
    before, pairs = torus.link_bytes(), np.array([[0, count - 1]])
    moved = torus.run("collective_permute", inputs, inputs.shape[1:], source_target_pairs=pairs)
    assert moved[-1].tolist() == inputs[0].tolist()
    packed = -(-inputs[0].size * dtypes.bits(inputs.dtype) // 8)
    assert set((torus.link_bytes() - before).values()) == {packed}


@pytest.mark.parametrize("shape", [(), (0,), (3,)])
def test_groups_of_different_sizes_and_tiny_payloads(torus, shape):
    count = torus.slice.devices
    groups = np.array([[*range(2, count)], [1, 0, *[-1] * (count - 4)]])
    inputs = np.random.default_rng(0).integers(9, size=(count, *shape))
    check(torus, "all_reduce", inputs, groups, lambda x: [x.sum(0)] * len(x), combiner="add")


def test_replicas_get_the_same_bits_wherever_their_groups_lie(torus):
    for groups, inputs, _ in cases(torus, divisible=False):
        values = np.empty(inputs.shape, np.float32)
        values[groups] = np.random.default_rng(0).normal(size=(groups.shape[1], *inputs.shape[1:]))
        totals = torus.run("all_reduce", values, values.shape[1:], groups=groups, combiner="add")
        assert len({total.tobytes() for total in totals}) == 1


def test_a_plan_does_not_grow_with_the_number_of_chips():
    def size(name):
        slice_ = parse_slice(name)
        plan = plan_collective("all_reduce", slice_, np.arange(slice_.devices)[None], 1 << 30)
        return sum(len(stream.phases) for stream in plan)

    assert size("v5p-128") == size("v5p-17920")


def test_only_groups_that_go_all_round_are_rings():
    def axes(name, groups):
        plan = plan_collective("all_gather", parse_slice(name), np.array(groups), 1)
        return [(axis.length, axis.is_ring, axis.physical) for axis in plan[0].axes]

    assert axes("v5e:8x1+wrap", [[0, 2, 4, 6], [1, 3, 5, 7]]) == [(4, True, 1)]
    assert axes("v5e:8x1+wrap", [[0, 1, 2, 3], [7, 6, 5, 4]]) == [(4, False, 1)]
    assert axes("v5e:2x4", [[*range(8)]]) == [(2, False, 1), (4, False, 2)]
    assert axes("v5e:2x2", [[0, 3], [1, 2]]) == [(2, False, None)]
