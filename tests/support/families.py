"""A tiny `config.json` of each family that has a part of its own."""

from podsim.models._families import config_of

_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 50,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DEEPSEEK = _EXPERTS | {
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "num_key_value_heads": 4,
}
_OWN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gpt_neox": {"num_key_value_heads": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "mlp_only_layers": [1]},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 16, "n_group": 4, "topk_group": 2},
    "gemma2": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "sliding_window_pattern": 2},
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 48,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 4,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}
TINY = {name: {"model_type": name} | _SIZES | own for name, own in _OWN.items()}
TINY["gpt2"] = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 50}


def tiny(family, **changes):
    return config_of(TINY[family] | changes, family)
