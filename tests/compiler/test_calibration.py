"""The fit of the chips' constants, on times that were made with known ones."""

import dataclasses
import importlib
import tomllib

import numpy as np
import pytest

from chip_worker.hardware import Slice, generations
from chip_worker.ir import encoding
from helpers import ROOT


@pytest.fixture
def calibrate(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("calibrate")


def reads(calibrate, name, share, sizes):
    """Rows that a v5e with this share of its bandwidth would give."""
    chip = dataclasses.replace(generations()["v5e"], hbm_read_share=share)
    for size in sizes:
        fields = {"set": name, "gen": "v5e", "op": "read", "shape": f"{size}x4096", "dtype": "f32"}
        _, where, _, ((_, compiled),) = calibrate.compile_row(fields)
        plans = [(1, compiled, encoding.decode(compiled.program))]
        row = calibrate.Row(fields | {"time_us": 1}, Slice.from_json(where), 0, plans)
        row.fields["time_us"] = np.exp(row.error(chip))
        yield row


def test_a_fit_finds_a_constant_despite_an_outlier_and_names_one_without_rows(calibrate, capsys):
    rows = [*reads(calibrate, "sound", 0.7, (1024, 2048, 4096, 8192))]
    rows += reads(calibrate, "slip", 0.2, (4096,))
    share, link = (calibrate.Constant(x, "v5e", ("v5e",)) for x in ("hbm_read_share", "link_share"))
    fit = calibrate.Fit([share, link], rows)
    point, errors, slopes = fit.solve()
    assert np.exp(point) == pytest.approx([0.7, 0.9], rel=0.01)
    assert calibrate.print_constants(fit, point, errors, slopes) == [link]
    calibrate.print_errors(fit, point, errors, slopes)
    (line,) = (x for x in capsys.readouterr().out.splitlines() if "sound" in x)
    inside, left_out = (float(word.rstrip("%")) for word in line.split()[-2:])
    assert inside < 1 < 10 < left_out


def test_writing_sets_every_generation_that_shares_a_constant(calibrate, tmp_path):
    before, file = calibrate.CHIPS.read_text(), tmp_path / "chips.toml"
    file.write_text(before)
    constants = calibrate.read_constants(file, {"fitted", "pooled", "training"})
    assert {constant.name for constant in constants} == set(calibrate.PLAUSIBLE)
    assert calibrate.Constant("mxu_share", "v4", ("v2", "v3", "v4")) in constants

    calibrate.write_constants(file, constants, range(100, 100 + len(constants)))
    expected = tomllib.loads(before)
    for value, constant in enumerate(constants, start=100):
        for generation in constant.users:
            expected[generation][constant.name]["value"] = value
    assert tomllib.loads(file.read_text()) == expected
