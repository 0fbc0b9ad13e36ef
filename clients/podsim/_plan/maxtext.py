"""A plan as the settings of a MaxText run."""

import dataclasses
import math

from chip_worker.hardware import Slice
from podsim._plan import training
from podsim._plan.plans import Plan
from podsim._plan.training import Training
from podsim.models import _attention
from podsim.models._config import Config
from podsim.models._files import PRESETS, load_config
from podsim.models._training import REMAT

# A model that MaxText has no name for starts from one of its family.
_BASES = {
    "deepseek_v2": "deepseek2-16b",
    "deepseek_v3": "deepseek3-671b",
    "gemma": "gemma-7b",
    "gemma2": "gemma2-9b",
    "gemma3_text": "gemma3-12b",
    "gpt2": "gpt3-175b",
    "gpt_neox": "gpt3-175b",
    "gpt_oss": "gpt-oss-20b",
    "llama4_text": "llama4-17b-16e",
    "mistral": "mistral-7b",
    "mixtral": "mixtral-8x7b",
    "qwen2": "qwen2.5-7b",
    "qwen3": "qwen3-8b",
    "qwen3_moe": "qwen3-30b-a3b",
}
_LACKING = ("gpt2", "gemma3-1b")  # Presets whose names start so.

_TENSORS = {
    "layer_input": ["decoder_layer_input"],
    "q": ["query_proj"],
    "k": ["key_proj"],
    "v": ["value_proj"],
    "context": ["context"],
    "attn_out": ["out_proj"],
    "mlp_in": ["mlpwi", "mlpwi_0", "mlpwi_1", "moe_mlpwi_0", "moe_mlpwi_1"],
    "mlp_out": ["mlpwo"],
}
_QUANTIZATION = {"fp8": "fp8_full", "int8": "int8"}


def command(work: Training, plan: Plan, slice_: Slice) -> str:
    """It lacks what only the user knows: the run's name, its data and where its output goes."""
    vmem_mib = training.vmem_mib(slice_.chip)
    length = work.length if "context" in plan.mesh else _attention.padded(work.length)
    flags = (
        f"LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib={1024 * vmem_mib} " if vmem_mib else ""
    )
    found = _model(work.config) | _window(work.config)
    found["per_device_batch_size"] = f"{work.batch / slice_.devices:g}"
    found["max_target_length"] = length
    found |= {f"{axis}_parallelism": size for axis, size in _axes(plan, slice_).items()}
    found |= _remat(plan, work.config)
    if plan.precision in _QUANTIZATION:
        found |= {"quantization": _QUANTIZATION[plan.precision], "use_qwix_quantization": True}
    if slice_.is_of_gpus:
        found |= {"hardware": "gpu", "attention": "cudnn_flash_te"}
        found |= {"megablox": False} if work.config.experts else {}
    else:
        found |= _blocks(work.config, length, plan, vmem_mib)
    settings = " ".join(f"{key}={value}" for key, value in found.items())
    return f"{flags}python -m maxtext.trainers.pre_train.train {settings}"


def _axes(plan: Plan, slice_: Slice) -> dict[str, int]:
    """To MaxText, an NVLink domain is a slice. The last axes lie within one."""
    within, found = slice_.topology[0] if slice_.is_of_gpus else slice_.devices, {}
    for axis, size in reversed((plan.mesh | {"fsdp": plan.mesh.get("fsdp", 1)}).items()):
        inside = 1 if axis == "dcn_data" else math.gcd(size, within)
        within //= inside
        if inside > 1 or axis == "fsdp":
            found[f"ici_{axis}"] = inside
        if size > inside:
            found[f"dcn_{axis.removeprefix('dcn_')}"] = size // inside
    if slice_.is_of_gpus:  # Or MaxText would give it all that is left.
        found.setdefault("dcn_data", 1)
    return dict(reversed(found.items()))


def _model(config: Config) -> dict[str, object]:
    for name in PRESETS:
        if load_config(name) == config and not name.startswith(_LACKING):
            return {"model_name": name.replace("llama3-", "llama3.1-")}
    found: dict[str, object] = {
        "model_name": _BASES.get(config.family, "llama3.1-8b"),
        "override_model_config": True,
        # Each of its Gemma 2 layers is a pair.
        "base_num_decoder_layers": config.layers // (2 if config.family == "gemma2" else 1),
        "base_emb_dim": config.width,
        "base_mlp_dim": config.mlp_width,
        "base_num_query_heads": config.heads,
        "base_num_kv_heads": config.key_heads,
        "head_dim": config.value_width,
        "vocab_size": config.vocabulary,
        "logits_via_embedding": config.tied,
    }
    if experts := config.experts:
        found |= {"num_experts": experts.count, "num_experts_per_tok": experts.chosen}
        found |= {
            "base_moe_mlp_dim": experts.width,
            "shared_experts": experts.shared_width // experts.width,
        }
        if all(experts.layers):
            found["base_mlp_dim"] = experts.width
        if config.family == "llama4_text" and any(experts.layers):
            found["interleave_moe_layer_step"] = 1 + experts.layers.index(True)
    if config.latent and experts:
        rank, query_rank, rotary, value = dataclasses.astuple(config.latent)
        found |= {"kv_lora_rank": rank, "q_lora_rank": query_rank, "v_head_dim": value}
        found |= {"qk_rope_head_dim": rotary, "qk_nope_head_dim": config.head_width - rotary}
        found["first_num_dense_layers"] = experts.layers.count(False)
    return found


def _window(config: Config) -> dict[str, object]:
    """A family whose layers alternate has its pattern in MaxText's code."""
    if not config.window:
        return {}
    if config.chunked:
        return {"override_model_config": True, "chunk_attn_window_size": config.window}
    kind = {"attention_type": "local_sliding"} if all(config.windowed) else {}
    return {"override_model_config": True, "sliding_window_size": config.window, **kind}


def _remat(plan: Plan, config: Config) -> dict[str, object]:
    places = dict.fromkeys([*REMAT[plan.remat or "full"], *plan.save], "device")
    places |= dict.fromkeys(plan.offload, "offload")
    tensors = {
        tensor: place
        for name, place in places.items()
        for tensor in _TENSORS[name]
        if config.experts or not tensor.startswith("moe")
    }
    return {"remat_policy": "custom" if tensors else "full", **tensors}


def _blocks(config: Config, length: int, plan: Plan, vmem_mib: int | None) -> dict[str, object]:
    block = _attention.block_size(length // plan.mesh.get("context", 1), config.window, vmem_mib)
    fused = _attention.fused_block(length, block, config.window, config.head_width)
    blocks = {"q": block, "kv": block, "q_dkv": block, "kv_dkv": fused or block}
    blocks |= {} if fused else {"q_dq": block}
    named = {f"sa_block_{name}": size for name, size in blocks.items()}
    return {"attention": "flash", **named, "sa_use_fused_bwd_kernel": bool(fused)}
