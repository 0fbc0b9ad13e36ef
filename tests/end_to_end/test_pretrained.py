"""The fine-tuning example on a real model, against the `transformers` library."""

import functools
import re
import runpy

import jax
import numpy as np
import pytest

from helpers import ROOT, podsim_command, put

pytestmark = [pytest.mark.hub, pytest.mark.timeout(900)]

MODEL, EXAMPLE = "distilbert/distilgpt2", ROOT / "examples" / "finetune_gpt2.py"
TEXT = "A ring passes each block to its neighbour, until every chip has seen them all. " * 12


@pytest.fixture(scope="module")
def reference():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL)


def test_logits_match_transformers(pod, highest, reference):
    import torch

    example = runpy.run_path(str(EXAMPLE))
    config, weights, tokenizer = example["load"](MODEL)
    tokens, mesh = np.reshape(tokenizer.encode(TEXT).ids[:128], (8, 16)), example["make_mesh"]()
    weights = {name: jax.device_put(x, example["split"](mesh, x)) for name, x in weights.items()}
    predict = jax.jit(functools.partial(example["predict"], config, mesh))
    logits = predict(weights, put(tokens, mesh, "fsdp"))
    assert {device.platform for device in logits.devices()} == {"tpu"}
    expected = reference(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.thorough
def test_it_tunes_a_model_from_a_folder(tmp_path, reference):
    import transformers

    reference.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    options = "--model", tmp_path, "--data", tmp_path / "text", "--steps", 3, "--length", 16
    saved = tmp_path / "tuned.safetensors"
    result = podsim_command("run", "--slice", "v5e-4", EXAMPLE, *options, "--save", saved)
    assert result.returncode == 0, result.stderr
    first, _, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first - 0.5
    assert saved.stat().st_size > 4 * reference.num_parameters()
