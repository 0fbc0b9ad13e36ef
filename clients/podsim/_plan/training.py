"""Estimates of the reference transformer's training step, and its meshes and remat policies."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from chip_worker.hardware import Chip, Gpu, Slice
from pod_proto.compiler_pb2 import CompileRequest
from podsim._plan import plans, search
from podsim._plan.plans import Plan
from podsim._plan.search import Mesh
from podsim._sdk import estimates
from podsim.models import _weights
from podsim.models._config import Config, Kind, require_known
from podsim.models._matmuls import PRECISIONS
from podsim.models._setup import FOR_TRAINING, indivisible, require_batch
from podsim.models._training import REMAT, Trainer, layout

Policy = dict[str, Any]

# From the fastest to the smallest, so the first that has room is the one to take.
_POLICIES: tuple[Policy, ...] = (
    {"remat": "minimal", "save": ["context"], "offload": []},
    {"remat": "full", "save": ["q", "k", "v", "context", "attn_out"], "offload": []},
    {"remat": "full", "save": ["context"], "offload": []},
    {"remat": "full", "save": [], "offload": []},
    {"remat": "full", "save": [], "offload": ["layer_input"]},
)

_SIZES = (1, 2, 4, 8, 16)  # Of the tensor axis. The expert and context axes go further.
_PROMISING = 3  # So many meshes are compiled beside the plainest, and one for each unused axis.
_STATE_BYTES = 16  # For each weight: itself, its gradient and two moments, in f32.


def vmem_mib(chip: Chip) -> int | None:
    """What published recipes let a kernel take."""
    return (
        int(min(chip.vmem_mib, 96)) if chip.vmem_mib >= 64 and not isinstance(chip, Gpu) else None
    )


def default_mesh(config: Config, slice_: Slice) -> Mesh:
    devices = slice_.devices // slice_.num_slices
    fsdp = math.gcd(devices, config.width)
    return {"dcn_data": slice_.num_slices, "data": devices // fsdp, "fsdp": fsdp}


@dataclasses.dataclass(frozen=True)
class Training:
    config: Config
    batch: int
    length: int
    precisions: tuple[str, ...] = ("bf16",)
    # Where the first mesh of a slice found room, the others start. They seldom need less HBM.
    _first_policy: dict[Slice, int] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require_batch(self.config, self.batch, self.length)
        require_known("precision", self.precisions, PRECISIONS)

    def request(self, slice_: Slice, mesh: Mesh, **options: Any) -> CompileRequest:
        options = {"precision": self.precisions[0], "vmem_mib": vmem_mib(slice_.chip)} | options
        trainer = Trainer(self.config, mesh, abstract=True, **options)
        arguments = trainer.shapes(self.batch, self.length)
        return estimates.request_on_mesh(trainer.step, arguments, slice_)

    def meshes(self, slice_: Slice) -> list[Mesh]:
        if not (dividing := list(self._dividing(slice_))):
            raise search.Unsuitable(
                f"No mesh of {slice_.name} divides a batch of {self.batch}. Use a multiple of "
                f"{slice_.devices}."
            )
        room = slice_.chip.hbm_bytes
        roomy = [x for x in dividing if self.least_bytes(x, _POLICIES[-1]) <= room]
        roomy.sort(key=functools.partial(self._sent_bytes, slice_.chip))
        plain = [mesh for mesh in roomy if mesh["tensor"] == mesh["expert"] == mesh["context"] == 1]
        chosen = plain[:1] + [mesh for mesh in roomy if mesh not in plain[:1]][:_PROMISING]
        for axis in ("tensor", "expert", "context"):
            if not any(mesh[axis] > 1 for mesh in chosen):
                chosen += [mesh for mesh in roomy if mesh[axis] > 1][:1]
        return chosen

    def plans(self, slice_: Slice, mesh: Mesh, prices: Mapping[str, float]) -> list[Plan]:
        found = (self._best(slice_, mesh, precision, prices) for precision in self.precisions)
        return [plan for plan in found if plan]

    def nothing_fits(self, slices: Sequence[Slice], larger: Iterable[Slice]) -> search.NothingFits:
        def fits(slice_: Slice, batch: int) -> bool:
            work = dataclasses.replace(self, batch=batch)
            meshes = work.meshes(slice_) if any(work._dividing(slice_)) else []
            requests = (work.request(slice_, mesh, **_POLICIES[-1]) for mesh in meshes)
            return any(search.has_room(estimates.client().estimate(each)) for each in requests)

        return search.nothing_fits(slices, larger, self.batch, fits)

    def _best(
        self, slice_: Slice, mesh: Mesh, precision: str, prices: Mapping[str, float]
    ) -> Plan | None:
        """The first policy that has room, or else the last that fits."""
        found, unforeseen, room = None, 0.0, (1 - search.LEAST_FREE) * slice_.chip.hbm_bytes
        for policy in _POLICIES[self._first_policy.get(slice_, 0) :]:
            least = self.least_bytes(mesh, policy)
            if least + unforeseen > room and policy is not _POLICIES[-1]:
                continue
            request = self.request(slice_, mesh, precision=precision, **policy)
            report = estimates.client().estimate(request)
            if report.programs[0].fits:
                plan = plans.describe(slice_, mesh, report, self.batch * self.length, prices)
                found = dataclasses.replace(plan, precision=precision, **policy)
            if search.has_room(report):
                self._first_policy.setdefault(slice_, _POLICIES.index(policy))
                break
            unforeseen = (report.programs[0].peak_hbm_bytes - least) / 2
        return found

    def _dividing(self, slice_: Slice) -> Iterator[Mesh]:
        """Of what the other axes leave, as much fsdp as divides the width, and then none."""
        devices = slice_.devices // slice_.num_slices
        powers = [1 << n for n in range(devices.bit_length())]
        experts = powers if self.config.experts else [1]
        for tensor, context, expert in itertools.product(_SIZES, powers, experts):
            rest, remainder = divmod(devices, tensor * context * expert)
            for fsdp in () if remainder else dict.fromkeys((math.gcd(rest, self.config.width), 1)):
                mesh = {"dcn_data": slice_.num_slices, "data": rest // fsdp, "fsdp": fsdp}
                mesh |= {"expert": expert, "context": context, "tensor": tensor}
                if not indivisible(self.config, mesh, FOR_TRAINING, self.batch, self.length):
                    yield mesh

    @functools.cached_property
    def _weights(self) -> tuple[int, int]:
        """How many are outside the experts, and how many in them."""
        config = self.config
        in_one = _weights.count(_weights.layer(config, Kind(None, True)).get("experts"))
        inside = in_one * sum(kind.has_experts for kind in config.kinds)
        return _weights.count(layout(config)) - inside, inside

    def _tokens(self, mesh: Mesh) -> float:
        """A device's share."""
        return self.batch * self.length / math.prod(mesh.values())

    def least_bytes(self, mesh: Mesh, policy: Policy) -> float:
        """What must be in HBM at once: the state, kept tensors, and a layer or the logits."""
        config, experts = self.config, self.config.experts
        queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
        hidden = experts.chosen * experts.width if experts else config.mlp_width
        widths = {"q": queries, "k": keys, "v": keys, "mlp_in": (1 + config.gated) * hidden}
        widths |= {"context": config.heads * config.value_width, "mlp_out": 0}
        kept = {"layer_input", *REMAT[policy["remat"]], *policy["save"]} - {*policy["offload"]}
        stacked = 2 * config.layers * sum(widths.get(name, config.width) for name in kept)
        layer, tokens = 4 * hidden * self._tokens(mesh), self._tokens(mesh)
        if experts:  # Its gathered weights and their gradients, and room for all that may arrive.
            copies = mesh["expert"] * min(experts.chosen, experts.count // mesh["expert"])
            layer += 4 * tokens * mesh["tensor"] * copies * config.width
            layer += (
                8 * experts.count * experts.width * config.width / (mesh["expert"] * mesh["tensor"])
            )
        split = math.prod(mesh.values()) / (mesh["data"] * mesh["dcn_data"])
        state = _STATE_BYTES * sum(self._weights) / split
        return state + stacked * tokens + max(layer, 2 * config.vocabulary * tokens)

    def _sent_bytes(self, chip: Chip, mesh: Mesh) -> float:
        """Roughly what a device sends in a step, less most of what its matmuls would hide."""
        config, tokens, tensor = self.config, self._tokens(mesh), mesh["tensor"]
        outside, inside = self._weights
        share = config.experts.chosen / config.experts.count if config.experts else 0
        chosen = config.experts.chosen if config.experts else 0
        flops = 8 * (outside + share * inside) * tokens
        cells = chip.cores_per_device * chip.mxus_per_core * chip.mxu_side**2
        nanoseconds = flops / (2 * cells * chip.mxu_products_per_cell * chip.clock_ghz)
        # A torus has a link each way. GPUs in several domains share their ports to the network.
        is_spread = isinstance(chip, Gpu) and math.prod(mesh.values()) > chip.domain_chips
        hidden = nanoseconds * (
            chip.chips_per_host * chip.dcn_gbps if is_spread else 2 * chip.link_gbps
        )
        weights = 6 * (outside + inside / mesh["expert"]) / tensor
        for_layer = 24 * config.width * (tensor - 1)
        for_layer += 12 * config.width * tensor * chosen * (mesh["expert"] ** 0.5 - 1)
        for_layer += 12 * config.key_heads * config.head_width * (mesh["context"] - 1)
        is_replicated = mesh["data"] > 1  # That costs HBM, and so recomputation.
        exposed = max(weights - hidden, 0) + (0.1 + 0.2 * is_replicated) * weights
        return float(exposed + config.layers * tokens * for_layer)
