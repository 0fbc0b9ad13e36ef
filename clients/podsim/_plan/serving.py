"""Estimates of the reference transformer's prefill and decoding, and the largest batch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from chip_worker.hardware import Slice, format_time
from pod_proto.compiler_pb2 import CompileRequest
from podsim._errors import PodsimError
from podsim._plan import search
from podsim._plan.plans import ServingPlan
from podsim._plan.search import Mesh
from podsim._report import Report
from podsim._sdk import estimates
from podsim.models._config import Config
from podsim.models._serving import Server, require_types
from podsim.models._setup import require_batch

_LARGEST_BATCH = 1 << 14  # Of one replica.
_CLOSE = 0.03  # The batch is found to within this share.
_MOST_TRIALS = 6


def stored_as(config: Config) -> str:
    if config.storage.type == "unknown":
        raise PodsimError(
            "The model's quantization_config has a method that is not modelled. Say what its "
            "weights are with --weights."
        )
    return config.storage.type


def meshes_of(config: Config, slice_: Slice) -> list[Mesh]:
    """With the largest replicas, the two with the shortest expert axes, which split the most."""
    devices, found = slice_.devices // slice_.num_slices, []
    most = math.gcd(devices, config.experts.count) if config.experts else 1
    for expert in (size for size in range(most, 0, -1) if most % size == 0):
        sides = config.heads, config.mlp_width, config.experts.width if config.experts else 0
        tensor = math.gcd(devices // expert, *sides)
        mesh = {"dcn_data": slice_.num_slices, "data": devices // expert // tensor}
        found.append(mesh | {"expert": expert, "tensor": tensor})
    fewest = min(mesh["data"] for mesh in found)
    # A device's part of an expert should have a whole tile's width.
    width = config.experts.width if config.experts else 0
    whole = [x for x in found if x["data"] == fewest]
    whole = [x for x in whole if width >= 128 * x["tensor"]] or whole[:1]
    return list(whole[::-1][:2])


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    weights: str
    kv_cache: str
    precision: str

    def __post_init__(self) -> None:
        require_types(self.weights, self.kv_cache, self.precision)

    def server(self, mesh: Mesh) -> Server:
        types = {"weights": self.weights, "kv_cache": self.kv_cache, "precision": self.precision}
        return Server(self.config, mesh, abstract=True, **types)

    def request(
        self, slice_: Slice, mesh: Mesh, phase: str, batch: int, length: int
    ) -> CompileRequest:
        """`length` is the prompt's, or that of the cache, which is full."""
        server = self.server(mesh)
        weights, cache = server.weight_shapes(), server.cache_shapes(batch, length)
        if phase == "decode":
            arguments: tuple[object, ...] = weights, cache, server.token_shapes(batch)
            return estimates.request_on_mesh(server.decode, arguments, slice_)
        arguments = weights, server.token_shapes(batch, length), length
        return estimates.request_on_mesh(server.prefill, arguments, slice_)


@dataclasses.dataclass(frozen=True)
class Serving:
    """A replica prefills one prompt at a time, between the decoding steps of its whole batch."""

    model: Model
    prompt_length: int
    output_length: int
    most_ttft: float
    most_tpot: float
    # Every decoding step that was estimated and has room, whether within the limits or not.
    points: list[ServingPlan] = dataclasses.field(default_factory=list)
    has_curves: bool = False  # Whether to estimate smaller batches too, only for `points`.

    def __post_init__(self) -> None:
        require_batch(self.model.config, 1, self._capacity)

    def meshes(self, slice_: Slice) -> list[Mesh]:
        meshes = meshes_of(self.model.config, slice_)
        return [mesh for mesh in meshes if self._room(slice_, mesh) >= 1]

    def plans(self, slice_: Slice, mesh: Mesh, prices: Mapping[str, float]) -> list[ServingPlan]:
        replicas = mesh["dcn_data"] * mesh["data"]
        prefill = self._estimate(slice_, mesh, "prefill", replicas, self.prompt_length).programs[0]
        # A prompt is worked on beside the others' caches.
        beside = prefill.peak_hbm_bytes - prefill.argument_bytes
        if not (prefill.fits and (most := self._room(slice_, mesh, beside))):
            return []

        @functools.cache
        def attempt(batch: int) -> ServingPlan:
            report = self._estimate(slice_, mesh, "decode", batch * replicas, self._capacity)
            step, price = report.programs[0], prices.get(slice_.chip.generation)
            seconds = batch * prefill.seconds + self.output_length * step.seconds
            rate = replicas * batch * self.output_length / seconds
            peak = max(step.peak_hbm_bytes, step.argument_bytes + beside)
            plan = ServingPlan(
                slice=slice_.name,
                mesh={name: size for name, size in mesh.items() if size > 1},
                precision=self.model.precision,
                batch=batch * replicas,
                ttft_seconds=prefill.seconds,
                tpot_seconds=step.seconds,
                tokens_per_second=rate,
                dollars_per_million_tokens=price and price * slice_.chips / 3600 / rate * 1e6,
                hbm_headroom_bytes=step.hbm_limit_bytes - peak,
                report=report,
            )
            if _fullness(plan) <= 1:
                self.points.append(plan)
            return plan

        def load(batch: int) -> float:
            return max(_fullness(attempt(batch)), attempt(batch).tpot_seconds / self.most_tpot)

        if prefill.seconds > self.most_ttft:
            attempt(1)
            return []
        best = _largest(load, most)
        for divisor in (1, 4, 16) if self.has_curves else ():
            attempt(max(most // divisor, 1))
        return [attempt(best)] if best else []

    def nothing_fits(self, slices: Sequence[Slice], larger: Iterable[Slice]) -> search.NothingFits:
        names = ", ".join(slice_.name for slice_ in slices)
        if self.points:
            first = min(self.points, key=lambda plan: plan.ttft_seconds)
            later = min(self.points, key=lambda plan: plan.tpot_seconds)
            return search.NothingFits(
                f"None of {names} is within the limits. The least time to the first token is "
                f"{format_time(first.ttft_seconds)} on {first.slice}, and the least for each later "
                f"one {format_time(later.tpot_seconds)} on {later.slice}."
            )
        chips = max(slice_.chips for slice_ in slices)
        roomy = next((x for x in larger if x.chips > chips and self.meshes(x)), None)
        advice = f"The smallest larger slice that may hold them is {roomy.name}. " if roomy else ""
        return search.NothingFits(
            f"The weights and the cache of one sequence do not fit {names}. {advice}"
            "Narrower --weights and --kv-cache take less."
        )

    @property
    def _capacity(self) -> int:
        return self.prompt_length + self.output_length

    def _estimate(self, slice_: Slice, mesh: Mesh, phase: str, batch: int, length: int) -> Report:
        return estimates.client().estimate(self.model.request(slice_, mesh, phase, batch, length))

    def _room(self, slice_: Slice, mesh: Mesh, taken: int = 0) -> int:
        """For how many sequences' caches a replica has room, leaving out padding."""
        server = self.model.server(mesh)
        cache = server.cache_shapes(mesh["dcn_data"] * mesh["data"], self._capacity)
        free = (1 - search.LEAST_FREE) * slice_.chip.hbm_bytes - _bytes(server.weight_shapes())
        return int(min(max(free - taken, 0) // _bytes(cache), _LARGEST_BATCH))


def _bytes(shapes: object) -> float:
    """On one device."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) / 8
        for x in jax.tree.leaves(shapes)
    )


def _fullness(plan: ServingPlan) -> float:
    limit = plan.report.programs[0].hbm_limit_bytes
    return (limit - plan.hbm_headroom_bytes) / ((1 - search.LEAST_FREE) * limit)


def _largest(load: Callable[[int], float], most: int) -> int:
    """The largest batch whose load is at most 1, or 0. Loads grow nearly in line with batches."""
    low, high = 1, most
    if load(high) <= 1:
        return high
    if load(low) > 1:
        return 0
    for _ in range(_MOST_TRIALS):
        if high - low <= max(1, _CLOSE * low):
            break
        guess = low + (high - low) * (1 - load(low)) / (load(high) - load(low))
        margin = max(1, _CLOSE * guess / 2)  # So that both ends close in.
        middle = int(min(max(guess, low + margin), high - margin))
        low, high = (middle, high) if load(middle) <= 1 else (low, middle)
    return low
