import dataclasses
import itertools
import os
import tomllib
from importlib import resources

import pytest

from chip_worker.hardware import (
    HardwareError,
    Slice,
    chips,
    generations,
    named_slices,
    parse_slice,
    tpus,
)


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


@pytest.mark.parametrize(
    "name", ["v5p-4x4x8", "tpu7x-4x4x4", "v5e-2x4", "V5LITEPOD-2X4+wrap", "v4-2x2x1+wrap"]
)
def test_xpks_spelling_names_the_same_slice(name):
    assert parse_slice(name) == parse_slice(name.replace("-", ":"))


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("v7-8", "tpu7x-8, tpu7x-16, tpu7x-32"),
        ("TPUv7-16", "tpu7x-8, tpu7x-16, tpu7x-32"),
        ("ironwood-64", "tpu7x-32, tpu7x-64, tpu7x-128"),
        ("v7x-4x4x4", "tpu7x:4x4x4"),
        ("v6-8", "v6e-4, v6e-8, v6e-16"),
        ("v6e-4x4x4_twist", "v6e-32, v6e-64, v6e-128"),
        ("v5-8", "v5e-8, v5p-8"),
        ("v5-lite-16", "v5e-8, v5e-16, v5e-32"),
        ("v5p_4x4x8", "v5p:4x4x8"),
        ("tpu-v4-8", "v4-8, v4-16, v4-32"),
    ],
)
def test_a_near_miss_leads_to_its_own_generation_alone(name, nearest):
    with pytest.raises(HardwareError, match=rf"The nearest are {nearest}\."):
        parse_slice(name)


@pytest.mark.parametrize(
    ("name", "num_slices", "complaint"),
    [
        ("v5p:200x200x200", 1, "has 8,000,000 chips, and the limit is .* v5p-17920"),
        ("v5e:10000000000x1", 1, "has 10,000,000,000 chips"),
        ("v5p-17920", 100, "has 896,000 chips in 100 slices"),
        ("v5e-1", 100_000, "number of slices is 100000, and the limit is 256"),
        ("v5e:1x5000", 1, "5,000 chips along one axis, and the limit is 256"),
    ],
)
def test_an_oversized_slice_is_refused(name, num_slices, complaint):
    with pytest.raises(HardwareError, match=complaint):
        parse_slice(name, num_slices)


def test_the_largest_real_jobs_are_within_the_limits():
    assert parse_slice("v5e-256", 199).chips == 50_944
    assert parse_slice("tpu7x-18432", 7).chips == 64_512
    assert parse_slice("v5e-256", 256).chips == parse_slice("v5e:256x256").chips == 65_536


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


def test_every_figure_has_a_source_or_is_marked_as_assumed():
    tables = tomllib.loads((resources.files("chip_worker.hardware") / "chips.toml").read_text())
    sources = tables.pop("sources")
    assert list(tables) == ["v2", "v3", "v4", "v5e", "v5p", "v6e", "tpu7x"]
    for entry in (entry for table in tables.values() for entry in table.values()):
        assert entry.get("source") in sources or entry.get("assumed") in tables


def test_figures_multiply_out_to_the_published_peaks():
    teraflops = {"v2": 46, "v3": 123, "v4": 275, "v5e": 197, "v5p": 459, "v6e": 918, "tpu7x": 2307}
    for name, chip in tpus().items():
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
        ("hbm_gib = 1e-12", "from 1e-05 to 100,000, not 1e-12"),
        ("hbm_gib = 17179869184", "to 100,000, not 17179869184"),
        ("vmem_mib = 1e12", "vmem_mib must be .* to 100,000"),
        ("hbm_gbps = 819e9", "On v5e it is 819"),
        ("mxu_share = 95", "from 0.001 to 1, not 95"),
        ("hop_microseconds = -1", "a number from 0 to"),
        ("mxu_side = 0x" + "f" * 9000, "not a number of thousands of digits"),
        ("mxu_side = " + "9" * 9000, "not valid TOML"),
        ("hbm_gib = " + "[" * 9000, "nested hundreds of levels deep"),
        ("a." * 9000 + "a = 1", "nested hundreds of levels deep"),
        ("#" * 2**20, "the limit is 64.00 KiB, and it has 1.00 MiB"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_bad_chip_file_is_explained(tmp_path, text, complaint):
    if text:
        (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(HardwareError, match=complaint):
        parse_slice("v5e-8", chip_file=tmp_path / "chip.toml")


def test_every_built_in_figure_is_one_that_a_file_may_set(tmp_path):
    for chip in generations().values():
        names = [name for name in chips.adjustable(chip) if name != "cube_side" or chip.cube_side]
        lines = (f"{name} = {getattr(chip, name)}" for name in names)
        (tmp_path / "chip.toml").write_text("\n".join(lines))
        assert chips.override(chip, tmp_path / "chip.toml") == chip


def test_a_chip_file_may_be_a_pipe_but_must_end(tmp_path, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading):
        with os.fdopen(writing, "w") as pipe:
            pipe.write("hbm_gib = 0.001")
        assert parse_slice("v5e-1", chip_file=f"/dev/fd/{reading}").chip.hbm_gib == 0.001
    monkeypatch.setattr(chips, "_READ_SECONDS", 0.01)
    os.mkfifo(tmp_path / "silent")
    with pytest.raises(HardwareError, match="did not end within"):
        parse_slice("v5e-1", chip_file=tmp_path / "silent")
