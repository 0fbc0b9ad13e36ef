"""Input that is too large is refused before it takes time or memory, and says what would do."""

import dataclasses
import json
import os
import sys

import jax
import pytest

import podsim
from chip_worker.hardware import MOST_CHIPS, parse_slice
from podsim import _cli, models
from podsim._plan import search

GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["podsim", *words.split()])
        with pytest.raises(SystemExit) as ending:
            _cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("verb", ["plan", "estimate"])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("--batch 10000000000", "up to 2,000,000, not 10000000000. It counts one step's sequences"),
        (f"--batch {10**400}", "batch must be"),
        ("--seq-len 10000000000", "sequence length must be a positive whole number up to 1,048"),
        ("--model llama3-405b --batch 1000000 --seq-len 1000000", "1,000,000,000,000 tokens, and"),
        ("--num-slices 1000000", "number of slices is 1000000"),
        ("--slice v5p-200x200x200", "8,000,000 chips"),
        ("--model /dev/zero", "the limit is 4.00 MiB"),
        (f"--model {'x' * 5000}", "name too long"),
        ("--chip /dev/zero", "the limit is 64.00 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_an_oversized_option_is_refused(command, verb, change, complaint):
    status, _, errors = command(f"{verb} --slice v5e-4 --model gpt2 --batch 4 --seq-len 8 {change}")
    assert (status, complaint in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("estimate --mesh fsdp=4000000000000", "multiply to the 4 devices of v5e-4"),
        ("estimate --mesh fsdp=-2,data=-2", "must be positive"),
        ("estimate --mesh fsdp=2,fsdp=4", "two numbers for fsdp"),
        ("plan --tokens 1e99", "up to 1e+21"),
        ("plan --price v5e=1e308", "up to 1,000,000"),
    ],
)
def test_an_absurd_mesh_count_or_price_is_refused(command, words, complaint):
    status, _, errors = command(f"{words} --slice v5e-4 --model gpt2 --batch 4 --seq-len 8")
    assert (status, complaint in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (json.dumps(GPT2 | {"n_layer": 10**9}), "n_layer must be .* up to 4,096, not 1000000000"),
        (json.dumps(GPT2 | {"n_embd": 12 << 26}), "n_embd must be .* up to 262,144"),
        (json.dumps(GPT2 | {"vocab_size": 1e300}), "vocab_size must be .* up to 16,777,216"),
        (json.dumps(GPT2 | {"n_head": float("inf")}), "n_head must be .* not inf"),
        (json.dumps(GPT2 | {"n_head": "x" * 10**6}), r"not 'x{10,50}\.\.\.x{10,50}'"),
        (json.dumps(GPT2).replace("{", '{"n_layer": 24, '), "'n_layer' is both 24 and 12"),
        (json.dumps(GPT2).replace("768", "7" * 5000), "not valid JSON"),
        ("[" * 10**6, "nested hundreds of levels deep"),
    ],
    ids=lambda text: text[:30],
)
def test_an_absurd_config_is_refused(tmp_path, text, complaint):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(podsim.PodsimError, match=complaint):
        models.load_config(tmp_path)


def test_weights_are_not_read_as_a_config(tmp_path):
    (weights := tmp_path / "model.safetensors").touch()
    os.truncate(weights, 16 << 30)  # It takes no room.
    with pytest.raises(podsim.PodsimError, match=r"4.00 MiB, and it has 16.00 GiB.*not its weigh"):
        models.load_config(weights)


def test_the_limits_hold_from_python_too():
    gpt2 = models.load_config("gpt2")
    with pytest.raises(podsim.PodsimError, match="layers must be"):
        dataclasses.replace(gpt2, layers=10**9)
    for mesh in ({"data": 10**9}, {"data": 0}, {"data": 10**5, "dcn_data": 10**5}):
        with pytest.raises(podsim.PodsimError, match="mesh"):
            models.Trainer(gpt2, mesh, abstract=True)
    with pytest.raises(podsim.PodsimError, match="batch must be"):
        models.Trainer(gpt2, {}, abstract=True).shapes(10**10, 8)
    with pytest.raises(podsim.PodsimError, match="limit for this model and mesh is 29,"):
        models.Trainer(gpt2, {}, abstract=True).shapes(2**20, 2**20)
    with pytest.raises(podsim.PodsimError, match=r"10,000,000,000 examples.* to 100,000,000"):
        podsim.plan(None, 0.0, jax.ShapeDtypeStruct((10**10, 8), "f4"), slices=["v5e-4"])


@pytest.mark.parametrize(
    ("least", "most", "named"), [(1, 10**9 + 7, 10**9), (1, 17, 16), (1, 5, 4), (8, 15, 8)]
)
def test_the_largest_batch_is_found_in_few_trials(least, most, named):
    tried = []

    def fits(pod, batch):
        tried.append(batch)
        return least <= batch <= most

    error = search.nothing_fits([parse_slice("v5e-16")], [], 10**15, fits)
    assert f"fits v5e-16 is {named}." in str(error)
    assert len(tried) < 55


def test_lists_of_slices_stop_at_the_limit(command):
    largest = list(search.doublings("v5p", 64))[-1]
    assert MOST_CHIPS / 2 < largest.chips <= MOST_CHIPS
    status, output, _ = command("slices v5p --num-slices 64 --json")
    assert (status, json.loads(output)[-1]["chips"]) == (0, MOST_CHIPS)
