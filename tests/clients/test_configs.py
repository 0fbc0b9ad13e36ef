"""Presets, and Hugging Face's `config.json`."""

import importlib.util
import json

import pytest

import podsim
from families import TINY
from helpers import require
from podsim import models
from podsim.models import _training, _weights
from podsim.models._families import FAMILIES, config_of
from podsim.models._files import PRESETS

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rope_scaling": None,
    "vocab_size": 128256,
}


def count(config):
    return _weights.count(_training.layout(config))


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2", 0.124),
        ("GPT3", 174.6),
        ("llama2-7b", 6.74),
        ("llama3.1-70b", 70.6),
        ("llama4-maverick", 400),
        ("mistral-7b", 7.24),
        ("mixtral-8x22b", 141),
        ("qwen3-235b-a22b", 235),
        ("deepseek-v2", 236),
        ("deepseek-v2-lite", 15.7),
        ("deepseek-r1", 671),
        ("kimi-k2", 1026),
        ("gemma2-9b", 9.24),
        ("gemma3-27b", 27),
        ("gpt-oss-20b", 20.9),
        ("gpt-oss-120b", 116.8),
    ],
)
def test_presets_have_their_published_sizes(name, billions):
    assert count(models.load_config(name)) == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.slow
def test_each_family_has_the_weights_and_the_windows_that_transformers_gives_it():
    require(importlib.util.find_spec("torch"), "the extra `peers`")
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    defaults = [{"model_type": name} for name in FAMILIES if name != "deepseek_v2"]
    presets = {each["model_type"]: each for each in PRESETS.values() if "q_lora_rank" not in each}
    for fields in (*defaults, *TINY.values(), *presets.values()):
        whole = (
            {"num_key_value_heads": fields["num_attention_heads"]}
            if fields is presets["deepseek_v2"]
            else {}
        )
        theirs = transformers.AutoConfig.for_model(**fields | whole)
        with torch.device("meta"):
            expected = transformers.AutoModelForCausalLM.from_config(theirs).num_parameters()
        for given in ({"text_config": fields}, json.loads(theirs.to_json_string())):
            ours = config_of(given, "it")
            assert count(ours) == expected, given
            if types := getattr(theirs, "layer_types", None):
                assert [x.window is None for x in ours.kinds] == [
                    x == "full_attention" for x in types
                ]


def test_a_multimodal_file_is_read_for_its_text_model(tmp_path):
    text = {
        key: PRESETS["gemma3-4b"][key]
        for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window")
    }
    fields = {"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 1152}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = models.load_config(tmp_path)
    assert (config, config.left_out) == (models.load_config("gemma3-4b"), ("vision_config",))
    assert [(len(kinds), repeats) for kinds, repeats in _weights.stages(config)] == [(6, 5), (1, 4)]


def test_a_config_is_read_however_it_was_saved(tmp_path):
    text = json.dumps(dict(reversed(LLAMA.items())) | {"head_dim": None, "new": {"a": 1}}, indent=2)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert models.load_config(tmp_path) == models.load_config("llama3-8b")
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}
    (tmp_path / "config.json").write_text(json.dumps(gpt2 | {"n_inner": None, "n_ctx": 1024}))
    assert models.load_config(tmp_path / "config.json") == models.load_config("gpt2")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"llama"', '"mamba"', "architecture 'mamba'"),
        ("hidden_size", "width", "no 'hidden_size'"),
        ("num_key_value_heads", "num_key_value_head", "'num_key_value_head' a misspelling"),
        ("num_key_value_heads", "num_kv_heads", "'num_kv_heads' a misspelling"),
        (
            '"rope_scaling": null',
            '"num_local_experts": 8',
            "num_local_experts, which is not modelled",
        ),
        ('"rope_scaling": null', '"layer_types": ["linear_attention"]', "layer_types must have"),
        (
            '"llama"',
            '"mixtral", "num_experts_per_tok": 9',
            "num_experts_per_tok must be .* up to 8",
        ),
        ('"llama"', '"mistral", "sliding_windows": 9', "'sliding_windows' a misspelling"),
        ("4096", '"big"', "hidden_size must be a positive whole number"),
        (": 8,", ": 5,", r"num_key_value_heads \(5\) must divide"),
        ("}", "", "not valid JSON"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, old, new, complaint):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA).replace(old, new))
    with pytest.raises(podsim.PodsimError, match=complaint):
        models.load_config(tmp_path)


@pytest.mark.parametrize(
    ("described", "stored"),
    [
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            ("int4", True),
        ),
        ({"config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}}}, ("fp8", False)),
        ({"quant_method": "awq", "bits": 4, "ignore": ["vision_model.self_attn"]}, ("int4", False)),
        ({"quant_method": "aqlm", "config_groups": 3}, ("unknown", False)),
    ],
)
def test_a_file_says_how_its_weights_are_stored(described, stored):
    fields = {"model_type": "gemma2", "sliding_window_size": 4096, "quantization_config": described}
    storage = config_of(fields, "it").storage
    assert (storage.type, "q" in storage.wide) == stored
