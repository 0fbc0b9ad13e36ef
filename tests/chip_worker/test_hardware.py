import dataclasses
import itertools
import tomllib
from importlib import resources

import pytest

from chip_worker.hardware import HardwareError, Slice, generations, named_slices, parse_slice


@pytest.mark.parametrize(
    ("name", "topology", "wraparound", "devices"),
    [
        ("v5e-1", (1, 1), (False, False), 1),
        ("V5LITEPOD-8", (2, 4), (False, False), 8),
        ("v5e-8+WRAP", (2, 4), (True, True), 8),
        ("v6e-64", (8, 8), (False, False), 64),
        ("v6e-128", (8, 16), (False, True), 128),
        ("v5e-256", (16, 16), (True, True), 256),
        ("v5p-8", (2, 2, 1), (False,) * 3, 4),
        ("v5p-16", (2, 2, 2), (False,) * 3, 8),
        ("v5p-32", (2, 2, 4), (False,) * 3, 16),
        ("v4-64", (2, 4, 4), (False,) * 3, 32),
        ("v4-128", (4, 4, 4), (True,) * 3, 64),
        ("v4-384", (4, 4, 12), (True,) * 3, 192),
        ("v5p-512", (4, 8, 8), (True,) * 3, 256),
        ("v5p-4096", (8, 16, 16), (True,) * 3, 2048),
        ("v5p-17920", (16, 20, 28), (True,) * 3, 8960),
        ("tpu7x-2", (1, 1, 1), (False,) * 3, 2),
        ("tpu7x-18432", (16, 24, 24), (True,) * 3, 18432),
        ("v2-8", (2, 2), (False, False), 8),
        ("v2-512", (16, 16), (True, True), 512),
        ("v3-512", (16, 16), (False, False), 512),
        ("v3-2048", (32, 32), (True, True), 2048),
        ("v4:1x1x1", (1, 1, 1), (False,) * 3, 1),
        ("v5p:4x4x8", (4, 4, 8), (True,) * 3, 128),
        ("v5e:3x5", (3, 5), (False, False), 15),
    ],
)
def test_a_name_gives_the_real_shape(name, topology, wraparound, devices):
    pod = parse_slice(name)
    assert (pod.topology, pod.wraparound, pod.devices) == (topology, wraparound, devices)
    assert Slice.from_json(pod.to_json()) == pod


def test_device_ids_run_core_then_x_then_y_then_z():
    pod = parse_slice("v4-32")
    for x, y, z in itertools.product(range(2), range(2), range(4)):
        assert pod.device_position(x + 2 * y + 4 * z) == (0, x, y, z, 0)
    assert parse_slice("v3-8").device_position(5) == (1, 0, 1, 0)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("v5e-7", "v5e-4, v5e-8, v5e-16"),
        ("v5p-4", "v5p-8"),
        ("v5e8", "v5e-8"),
        ("v5x-8", "v5e-8"),
        ("v7x-8", "tpu7x-8"),
        ("v5e-512", "v5e-256"),
        ("v5e-8+warp", "v5e-8"),
        ("v5e", "v5e-8"),
        ("", "v5e-8"),
        ("v5e:2x4x2", "2 positive sides"),
        ("v4:0x2x2", "3 positive sides"),
    ],
)
def test_a_mistyped_slice_names_valid_ones(name, advice):
    with pytest.raises(HardwareError, match=advice):
        parse_slice(name)


def test_no_named_slice_exceeds_its_pod():
    for chip in generations().values():
        assert max(pod.chips for pod in named_slices(chip)) == chip.pod_chips


@pytest.mark.parametrize("name", ["v5e:3x4", "v5e:5x4+wrap", "v4:2x3x4+wrap", "v4:1x2x3"])
def test_routes_are_shortest_and_go_along_x_first(name):
    pod = parse_slice(name)
    for start, end in itertools.permutations(range(pod.chips), 2):
        here, axes = start, []
        while here != end:
            hop = pod.next_hop(here, end)
            assert hop in pod.neighbours(here)
            moves = zip(pod.chip_position(here), pod.chip_position(hop), strict=True)
            axes += [axis for axis, (before, after) in enumerate(moves) if before != after]
            here = hop
        gaps = [abs(a - b) for a, b in zip(*map(pod.chip_position, (start, end)), strict=True)]
        sides = zip(gaps, pod.topology, pod.wraparound, strict=False)
        assert len(axes) == sum(
            min(gap, side - gap) if wraps else gap for gap, side, wraps in sides
        )
        assert axes == sorted(axes)


def test_neighbours():
    assert parse_slice("v5e-8").neighbours(0) == [1, 2]
    assert parse_slice("v5e-8+wrap").neighbours(0) == [1, 2, 6]  # An axis of 2 has one link.
    assert parse_slice("v5e-4", num_slices=3).neighbours(5) == [1, 4, 7, 9]


def test_every_figure_has_a_source_or_is_marked_as_assumed():
    tables = tomllib.loads((resources.files("chip_worker.hardware") / "chips.toml").read_text())
    sources = tables.pop("sources")
    assert list(tables) == ["v2", "v3", "v4", "v5e", "v5p", "v6e", "tpu7x"]
    for entry in (entry for table in tables.values() for entry in table.values()):
        assert entry.get("source") in sources or entry.get("assumed") in tables


def test_figures_multiply_out_to_the_published_peaks():
    teraflops = {"v2": 46, "v3": 123, "v4": 275, "v5e": 197, "v5p": 459, "v6e": 918, "tpu7x": 2307}
    for name, chip in generations().items():
        cells = chip.cores * chip.mxus_per_core * chip.mxu_side**2 * chip.mxu_products_per_cell
        assert 2 * cells * chip.clock_ghz / 1000 == pytest.approx(teraflops[name], rel=0.005)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chip_file_replaces_figures(tmp_path, encoding):
    (tmp_path / "chip.toml").write_bytes("# Larger\r\nhbm_gib = 32\r\n".encode(encoding))
    chip = parse_slice("v5e-8", chip_file=tmp_path / "chip.toml").chip
    assert chip == dataclasses.replace(generations()["v5e"], hbm_gib=32)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("hbm_gb = 32", "Did you mean 'hbm_gib'"),
        ("hbm_gib = '32'", "positive number, not '32'"),
        ("hbm_gib = 0", "positive number"),
        ("hbm_gib = nan", "positive number"),
        ("mxu_side = 1.5", "positive whole number"),
        ("hbm_gib: 32", "not valid TOML.*line 1"),
        ("\n", "sets no figure"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_chip_file_is_explained(tmp_path, text, complaint):
    if text:
        (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(HardwareError, match=complaint):
        parse_slice("v5e-8", chip_file=tmp_path / "chip.toml")
