"""Makes a `Config` of the keys of a Hugging Face `config.json`."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from chip_worker.hardware import brief
from podsim._errors import PodsimError
from podsim.models._config import LIMITS, Config, Experts, Latent, Storage, require_size

FAMILIES = tomllib.loads(resources.files(__package__).joinpath("families.toml").read_text())

_TEXT_MODELS = {"gemma3": "gemma3_text", "kimi_k2": "deepseek_v3", "llama4": "llama4_text"}
_FOR_ALL = {"head_dim": 0, "num_key_value_heads": 0, "tie_word_embeddings": False, "layer_types": 0}
_SYNONYMS = {
    "_sliding_window_pattern": "sliding_window_pattern",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_routed_experts": "num_local_experts",
    "num_experts": "num_local_experts",
}

# These families' files always have their main sizes, so one that is missing is a slip. That is not
# so under `text_config`, which has only what differs from the defaults.
_SAVED_WHOLE = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3")
_MAIN = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "vocab_size",
)

# Each changes the cost, so it is refused in a family that does not read it.
_STRUCTURAL = """add_cross_attention attention_chunk_size index_topk kv_lora_rank n_shared_experts
    num_local_experts shared_expert_intermediate_size sliding_window
    use_bidirectional_attention""".split()  # noqa: SIM905
# Published files have these, so they are not refused. A report names them.
_LEFT_OUT = """attention_dropout attn_pdrop audio_config embd_pdrop hidden_dropout
    num_nextn_predict_layers resid_pdrop router_jitter_noise vision_config""".split()  # noqa: SIM905
_KNOWN = {*_FOR_ALL, *_STRUCTURAL, *_LEFT_OUT, "qk_head_dim", "sliding_window_size"}.union(
    *FAMILIES.values()
)

_WINDOWED = {"chunked_attention": True, "full_attention": False, "sliding_attention": True}
_STORED_AS = {"fbgemm_fp8": "fp8", "fp8": "fp8", "mxfp4": "int4"}
_TYPES = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
_SKIPPING = ("ignore", "llm_int8_skip_modules", "modules_to_not_convert")
# What a file may leave unquantised in the text model's layers, and the weights that that means.
_MODULES = {
    r"self_attn(?!\.\w*norm)": ("q", "k", "v", "out", "q_down", "kv_down"),
    r"shared_expert|(mlp|feed_forward)\.(up|down)_proj": ("up", "gate", "down"),
}
_MOST_POSITIONS, _MOST_EXPERTS = 1 << 24, 1 << 14


def config_of(fields: Mapping[str, Any], origin: str) -> Config:
    keys = _Keys(fields, origin)
    layers = keys.size("num_hidden_layers", LIMITS["layers"])
    width = keys.size("hidden_size", LIMITS["width"])
    heads = keys.size("num_attention_heads", LIMITS["heads"])
    is_gpt2, latent = keys.family == "gpt2", _latent(keys)
    inner = keys.size("intermediate_size", LIMITS["mlp_width"], optional=is_gpt2) or 4 * width
    if latent:
        key_heads = heads
        head_width = keys.size("qk_nope_head_dim", LIMITS["head_width"]) + latent.rotary_width
    else:
        key_heads = keys.size("num_key_value_heads", LIMITS["key_heads"], optional=True) or heads
        head_width = keys.size("head_dim", LIMITS["head_width"], optional=True) or width // heads
    if heads % key_heads or (latent.rotary_width if latent else head_width) % 2:
        raise PodsimError(
            f"{origin}: num_key_value_heads ({key_heads}) must divide num_attention_heads "
            f"({heads}), and a head's width ({head_width}) must be even."
        )
    config = Config(
        layers=layers,
        width=width,
        mlp_width=keys.size("intermediate_size_mlp", LIMITS["mlp_width"], optional=True) or inner,
        gated="plain_mlp" not in keys.parts,
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        vocabulary=keys.size("vocab_size", LIMITS["vocabulary"]),
        tied=keys.flag("tie_word_embeddings"),
        experts=_experts(keys, layers, inner),
        latent=latent,
        parallel=keys.flag("use_parallel_residual"),
        positions=keys.size("n_positions", _MOST_POSITIONS, optional=True),
        biased=_biased(keys),
        head_norms="head_norms" in keys.parts,
        post_norms="post_norms" in keys.parts,
        sinks="sinks" in keys.parts,
        attention_cap=keys.cap("attn_logit_softcapping"),
        logit_cap=keys.cap("final_logit_softcapping"),
        family=keys.family,
        storage=_storage(keys),
        left_out=tuple(key for key in _LEFT_OUT if keys.fields.get(key)),
        **_windows(keys, layers),
    )
    for key in _STRUCTURAL:
        if keys.fields.get(key) and key not in keys.defaults:
            raise PodsimError(
                f"{origin} has {keys.spelled(key)}, which is not modelled for the architecture "
                f"{keys.family!r}. Remove it, or give the model's own script to `podsim estimate`."
            )
    return config


def _biased(keys: "_Keys") -> frozenset[str]:
    found = {"experts", "mlp", "norms", "out", "qkv"}.intersection(keys.parts)
    found |= {"qkv", "out"} if keys.flag("attention_bias") else set()
    return frozenset(found | ({"mlp"} if keys.flag("mlp_bias") else set()))


def _latent(keys: "_Keys") -> Latent | None:
    if "kv_lora_rank" not in keys.defaults:
        return None
    return Latent(
        rank=keys.size("kv_lora_rank", LIMITS["width"]),
        query_rank=keys.size("q_lora_rank", LIMITS["width"], optional=True),
        rotary_width=keys.size("qk_rope_head_dim", LIMITS["head_width"]),
        value_width=keys.size("v_head_dim", LIMITS["head_width"]),
    )


def _experts(keys: "_Keys", layers: int, inner: int) -> Experts | None:
    def count(key: str) -> int:
        return keys.size(key, _MOST_EXPERTS, optional=True)

    if not (total := count("num_local_experts")):
        return None
    first, frequency = count("first_k_dense_replace"), count("moe_layer_freq") or 1
    step = count("interleave_moe_layer_step") or count("decoder_sparse_step") or 1
    sparse = {at for at in range(first, layers) if at % frequency == 0 == (at + 1) % step}
    if (listed := keys.items("moe_layers", int)) is not None:
        sparse = set(listed)
    sparse -= set(keys.items("mlp_only_layers", int) or ())
    width = keys.size("moe_intermediate_size", LIMITS["mlp_width"], optional=True) or inner
    chosen, groups = keys.size("num_experts_per_tok", total), count("n_group") or 1
    chosen_groups = min(count("topk_group") or groups, groups)
    if total % groups or chosen > chosen_groups * total // groups:
        raise PodsimError(
            f"{keys.origin}: n_group ({groups}) must divide the {total} experts, and topk_group "
            f"({chosen_groups}) groups must hold the {chosen} of each token."
        )
    shared = count("n_shared_experts") or "shared_expert" in keys.parts
    pattern = tuple(at in sparse for at in range(layers))
    return Experts(total, chosen, width, pattern, shared * width, groups, chosen_groups)


def _windows(keys: "_Keys", layers: int) -> dict[str, Any]:
    def length(key: str) -> int:
        return keys.size(key, _MOST_POSITIONS, optional=True)

    chunk = length("attention_chunk_size")
    is_off = "use_sliding_window" in keys.defaults and not keys.flag("use_sliding_window")
    window = chunk or (0 if is_off else length("sliding_window"))
    period = length("sliding_window_pattern") or length("no_rope_layer_interval") or layers + 1
    first = length("max_window_layers")
    windowed = [at >= first and (at + 1) % period != 0 for at in range(layers)]
    if rotary := keys.items("no_rope_layers", int):  # Despite its name, 1 is for rotary.
        windowed = list(map(bool, rotary))
    if (types := keys.items("layer_types", str)) is not None:
        if len(types) != layers or not _WINDOWED.keys() >= set(types):
            raise PodsimError(
                f"{keys.origin}: layer_types must have one of {', '.join(_WINDOWED)} for each of "
                f"the {layers} layers, and not be {brief(types)}."
            )
        windowed = [_WINDOWED[each] for each in types]
    if not (window and any(windowed)):
        return {}
    return {"window": window, "windowed": tuple(windowed), "chunked": bool(chunk)}


def _storage(keys: "_Keys") -> Storage:
    """Of its published weights. No method quantises the matrix of the logits."""
    if not (described := keys.fields.get("quantization_config")):
        return Storage("bf16")
    if not isinstance(described, dict):
        return Storage("unknown")
    lists = (described[key] for key in _SKIPPING if isinstance(described.get(key), list))
    skipped = " ".join(str(x) for each in lists for x in each if "vision" not in str(x))
    wide = {
        name for pattern, names in _MODULES.items() if re.search(pattern, skipped) for name in names
    }
    return Storage(_stored_type(described), frozenset({"unembedding", *wide}))


def _stored_type(described: dict[str, Any]) -> str:
    if (method := str(described.get("quant_method"))) in _STORED_AS:
        return _STORED_AS[method]
    try:  # As compressed-tensors has it.
        (group,) = described["config_groups"].values()
        return _TYPES[group["weights"]["type"], group["weights"]["num_bits"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        sizes = (
            x for x in (4, 8) if described.get("bits") == x or described.get(f"load_in_{x}bit")
        )
        return next((f"int{bits}" for bits in sizes), "unknown")


class _Keys:
    """A file's values, with its family's defaults. A key that the family does not read is 0."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self.origin = origin
        inner = fields.get("text_config")
        self._is_nested = isinstance(inner, dict)
        if isinstance(inner, dict):
            outer = ("model_type", "quantization_config", "tie_word_embeddings", *_LEFT_OUT)
            fields = {key: fields[key] for key in outer if key in fields} | inner
        self._spellings = {_SYNONYMS[key]: key for key in fields if key in _SYNONYMS}
        self.fields = {_SYNONYMS.get(key, key): value for key, value in fields.items()}
        for key, other in self._spellings.items():
            if fields.get(key, fields[other]) != fields[other]:
                raise PodsimError(
                    f"{origin}: {key} and {other} mean the same, and differ. Give one."
                )
        if (kind := fields.get("model_type")) is None:
            raise self._missing("model_type")
        self.family = _TEXT_MODELS.get(str(kind), str(kind))
        if self.family not in FAMILIES:
            raise PodsimError(
                f"{origin} is of the architecture {brief(kind)}, which the reference "
                f"transformer cannot express. It can be {', '.join(FAMILIES)}. For another, give "
                "its own script to `podsim estimate`."
            )
        self.defaults = _FOR_ALL | FAMILIES[self.family]
        self.parts = self.defaults["parts"]

    def spelled(self, key: str) -> str:
        return self._spellings.get(key, key)

    def size(self, key: str, most: int, *, optional: bool = False) -> int:
        value = self._get(key)
        if optional and value in (None, 0):
            return 0
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        example = "Compare it with the model's published config.json."
        require_size(f"{self.origin}: {self.spelled(key)}", value, most, example)
        return int(value)

    def flag(self, key: str) -> bool:
        value = self._get(key)
        if value is None or key not in self.defaults:
            return bool(self.defaults.get(key))
        if not isinstance(value, bool):
            raise PodsimError(f"{self.origin}: {key} must be true or false.")
        return value

    def cap(self, key: str) -> float | None:
        value = self._get(key) or None
        if value is not None and not (isinstance(value, int | float) and 0 < value < 1e9):
            raise PodsimError(f"{self.origin}: {key} must be a positive number or null.")
        return value and float(value)

    def items(self, key: str, kind: type) -> list[Any] | None:
        value = self.fields.get(key) if key in self.defaults else None
        if value is None or (isinstance(value, list) and all(isinstance(x, kind) for x in value)):
            return value
        what = "numbers" if kind is int else "names"
        raise PodsimError(f"{self.origin}: {key} must be a list of {what}, not {brief(value)}.")

    def _get(self, key: str) -> Any:
        """A key that is nearly there is a slip, even where a default could stand in for it."""
        if key not in self.defaults:
            return 0
        if key in self.fields:
            return self.fields[key]
        is_needed = key in _MAIN and self.family in _SAVED_WHOLE and not self._is_nested
        if self._slips(key) or (is_needed and self.defaults[key]):
            raise self._missing(key)
        return self.defaults[key]

    def _slips(self, key: str) -> list[str]:
        names = [key, *(other for other, meant in _SYNONYMS.items() if meant == key)]
        unknown = [each for each in self.fields if each not in _KNOWN]
        return [x for name in names for x in difflib.get_close_matches(name, unknown, 1, 0.77)]

    def _missing(self, key: str) -> PodsimError:
        slips = self._slips(key)
        hint = f" Is {slips[0]!r} a misspelling of it?" if slips else ""
        if self.fields.get("model_type") == "gpt2":
            key = next((other for other, meant in _SYNONYMS.items() if meant == key), key)
        return PodsimError(f"{self.origin} has no {key!r}.{hint}")
