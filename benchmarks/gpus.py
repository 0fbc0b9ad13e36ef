"""The rows of the GPUs' tables, as the clusters and the steps that were measured."""

import dataclasses
import math
import re

from chip_worker.hardware import generations, parse_slice
from podsim import PodsimError
from podsim._plan import training
from podsim.models import Config, load_config

# What each framework's name for a policy keeps.
_PROJECTIONS = ["q", "k", "v", "attn_out"]
POLICIES = {
    "full": {"remat": "full", "save": []},
    "minimal": {"remat": "minimal", "save": []},
    "minimal_flash": {"remat": "minimal", "save": ["context"]},
    "none": {"remat": "minimal", "save": ["context"]},
    "save_dot_except_mlp": {"remat": "full", "save": _PROJECTIONS},
    "save_dot_except_mlpwi": {"remat": "full", "save": [*_PROJECTIONS, "mlp_out"]},
    "save_dot_only": {"remat": "minimal", "save": []},
    "save_qkv_out_proj": {"remat": "full", "save": _PROJECTIONS},
}


class NotModelledError(Exception):
    """A row is sound, but needs something that podsim lacks."""


def cluster(row):
    """With the row's own network, if it says what a node's is."""
    if row["gpu"] not in generations():
        raise NotModelledError("the GPU")
    slice_ = parse_slice(f"{row['gpu']}-{row['gpus']}")
    described = row.get("network") or row.get("notes", "")
    if stated := re.search(r"(?:(\d+) x )?(\d+) Gb/s[^;,]* per node", described):
        bits = int(stated[1] or 1) * int(stated[2]) / slice_.chip.chips_per_host
        slice_ = dataclasses.replace(
            slice_, chip=dataclasses.replace(slice_.chip, dcn_gbps=bits / 8)
        )
    nodes = int(row.get("nodes") or 0)
    if nodes > slice_.topology[1] and slice_.chip.domain_chips == slice_.chip.chips_per_host:
        slice_ = dataclasses.replace(slice_, topology=(slice_.chips // nodes, nodes))  # Not full.
    return slice_


def model(row):
    """A row with `sizes` is of an MPT model, whose other sizes are those of its family."""
    if sizes := {name: int(x) for name, x in re.findall(r"(\w+)=(\d+)", row.get("sizes", ""))}:
        width, heads = sizes["width"], sizes["width"] // 128
        shape = sizes["layers"], width, 4 * width, False, heads, heads, 128, 50_368, True
        return Config(*shape, positions=int(row["seq_len"]))
    try:
        return load_config(row["model"])
    except PodsimError as error:
        raise NotModelledError("the model") from error


def training_step(row):
    if int(row["pp"]) > 1:
        raise NotModelledError("pipeline stages")
    slice_, config, batch = cluster(row), model(row), int(row["global_batch"])
    data, fsdp, expert = (int(row[name]) for name in ("dp", "fsdp", "ep"))
    micro_batches = max(batch // (data * fsdp * int(row["micro_batch"] or batch)), 1)
    if fsdp == 1:  # Megatron's replicas share the optimizer's state out, and gather the weights.
        fsdp = math.gcd(data // expert, config.width)
        data //= expert * fsdp
    else:
        fsdp //= expert
    mesh = {"dcn_data": 1, "data": data, "fsdp": fsdp, "expert": expert}
    mesh |= {"context": int(row["cp"]), "tensor": int(row["tp"])}
    precision = "fp8" if "fp8" in row["dtype"] else row["dtype"]
    if precision not in ("bf16", "fp8") or row["recompute"] not in ("", *POLICIES):
        raise NotModelledError("the type or the policy")
    work = training.Training(config, batch, int(row["seq_len"]), (precision,))
    policy = POLICIES.get(row["recompute"]) or _likely_policy(work, slice_, mesh, micro_batches)
    return slice_, work.request(slice_, mesh, micro_batches=micro_batches, **policy)


def _likely_policy(work, slice_, mesh, micro_batches):
    """Where the source does not say, nothing is computed again if the activations have room."""
    one = dataclasses.replace(work, batch=work.batch // micro_batches)
    has_room = one.least_bytes(mesh, POLICIES["none"] | {"offload": []}) <= slice_.chip.hbm_bytes
    return POLICIES["none" if has_room else "full"]
