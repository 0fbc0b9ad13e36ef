"""Finds room for a pod on a Ray cluster that is already running."""

import asyncio
import collections
import dataclasses
import importlib.metadata
import logging
import os
import socket
import urllib.parse
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from chip_worker.errors import Code, PodError
from chip_worker.hardware import Slice, format_bytes
from pod_controller.fleet import ray_settings
from pod_controller.fleet.actors import Site
from pod_controller.runtime import host

_NODE_LABEL = "ray.io/node-id"

SECRETS_IN_CLEAR = (
    "this Ray cluster has no TLS, so the pod's token and key reach the other nodes in clear. Start "
    "Ray and podsim with RAY_USE_TLS=1 and its certificates."
)

_ANSWER_SECONDS = 2
_CONNECT_SECONDS = 5
_SURVEY_SECONDS = 15
_RESERVE_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Node:
    id: str
    host: str
    name: str
    free_chips: int | None  # None where it declares no `chip` resource.
    free_memory: int  # By Ray's account.
    port: int = 0  # Of its raylet.


def join(address: str) -> None:
    _require_listener(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise refusal_to_join(address, f"{type(error).__name__}: {error}") from None


def refusal_to_join(address: str, why: str) -> PodError:
    return PodError(
        Code.UNAVAILABLE,
        f"Could not join the Ray cluster at {address}: {why.rstrip('.')}. Start the pod on one of "
        "the cluster's nodes, with the head's HOST:PORT (6379 by default), the cluster's versions "
        "of Ray and Python, and its RAY_AUTH_MODE and RAY_AUTH_TOKEN if it has them.",
    )


def _require_listener(address: str) -> None:
    """Ray would try a dead address for minutes."""
    try:
        if address != "auto":
            parts = urllib.parse.urlsplit(f"//{address}")
            if "/" in address or not parts.hostname or not parts.port:
                raise ValueError("that is neither HOST:PORT nor `auto`")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise refusal_to_join(address, str(error)) from None


async def reserve(slice_: Slice, sockets: int) -> list[Site]:
    """A site for each chip and each spare, in a placement group with a bundle for each node."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted(_nodes(), key=lambda node: (node.id != here, node.host))
    shares = share_out(slice_.name, sockets, nodes)
    complaints = await asyncio.gather(*(_inspect(node, count) for node, count in shares.items()))
    if any(complaints):
        raise PodError(Code.FAILED_PRECONDITION, " ".join(filter(None, complaints)))
    group = ray.util.placement_group(
        [_needs(node, count) for node, count in shares.items()],
        bundle_label_selector=[{_NODE_LABEL: node.id} for node in shares],
    )
    try:
        await asyncio.wait_for(group.ready(), _RESERVE_SECONDS)
    except TimeoutError:
        names = ", ".join(node.name for node in shares)
        message = f"Ray did not grant the pod's resources on {names}. See `ray status`."
        raise PodError(Code.RESOURCE_EXHAUSTED, message) from None
    sites = []
    for bundle, (node, count) in enumerate(shares.items()):
        sites += [
            _site(node, _needs(node, 1), PlacementGroupSchedulingStrategy(group, bundle))
        ] * count
    order = [*neighbourly_order(slice_, range(slice_.chips)), *range(slice_.chips, sockets)]
    return [site for _, site in sorted(zip(order, sites, strict=True), key=lambda pair: pair[0])]


def shows_secrets(sites: Sequence[Site]) -> bool:
    has_tls = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")  # As Ray reads it.
    return not has_tls and not all(site.is_this_host for site in sites)


async def relocate(sites: Sequence[Site], socket: int) -> Site:
    """A lost chip's own site, unless its node has gone too.

    Then it goes where a `chip` resource is free, or else to the node with the most memory left. It
    may so take more than a node declares, since the pod would otherwise stand still.
    """
    nodes = await asyncio.to_thread(_nodes)
    answers = await asyncio.gather(*map(_answers, nodes))
    alive = [node for node, is_up in zip(nodes, answers, strict=True) if is_up]
    if any(node.id == sites[socket].node for node in alive):
        return sites[socket]
    # Ray's account of a node lags behind the chips that have just been sent there.
    sent = collections.Counter(site.node for site in sites if site.is_relocated)

    def has_free_chip(node: Node) -> bool:
        return (node.free_chips or 0) > sent[node.id]

    def preference(node: Node) -> tuple[bool, int]:
        return has_free_chip(node), node.free_memory - sent[node.id] * host.CHIP_BYTES

    complaints = []
    for node in sorted(alive, key=preference, reverse=True):
        if complaint := await _inspect(node, 1):
            complaints.append(complaint)
            continue
        needs = _needs(node, 1)
        if not has_free_chip(node):
            needs.pop("chip", None)
        site = _site(node, needs, NodeAffinitySchedulingStrategy(node.id, soft=False))
        return dataclasses.replace(site, is_relocated=True)
    message = (
        f"Its node {sites[socket].host} has gone, and no other has room. {' '.join(complaints)}"
    )
    raise PodError(Code.UNAVAILABLE, message.strip())


async def _answers(node: Node) -> bool:
    """Ray takes up to a minute to call a node dead."""
    try:
        _, writer = await asyncio.wait_for(
            asyncio.open_connection(node.host, node.port), _ANSWER_SECONDS
        )
    except OSError:
        return False
    writer.close()
    return True


def _site(node: Node, needs: dict[str, float], strategy: object) -> Site:
    options = {
        "memory": needs.pop("memory"),
        "resources": needs,
        "scheduling_strategy": strategy,
        "runtime_env": {"env_vars": ray_settings.ONE_THREAD},
    }
    return Site(options, node.host, node.id == ray.get_runtime_context().get_node_id(), node.id)


def _needs(node: Node, chips: int) -> dict[str, float]:
    declared = {} if node.free_chips is None else {"chip": chips}
    return {"memory": chips * host.CHIP_BYTES, **declared}


def _nodes() -> list[Node]:
    try:
        from ray._private.state import available_resources_per_node

        free = available_resources_per_node()
    except (ImportError, TypeError) as error:
        raise PodError(
            Code.FAILED_PRECONDITION,
            f"podsim finds a cluster's free resources with a private function of Ray, which failed "
            f"in version {ray.__version__} ({error}). Install the Ray that podsim asks for: "
            "`pip check` names it.",
        ) from None
    return [
        Node(
            each["NodeID"],
            each["NodeManagerAddress"],
            f"node {each['NodeManagerAddress']} ({each['NodeID'][:8]})",
            int(left.get("chip", 0)) if "chip" in each["Resources"] else None,
            int(left.get("memory", 0)),
            each["NodeManagerPort"],
        )
        for each in ray.nodes()
        if each["Alive"] and (left := free.get(each["NodeID"])) is not None
    ]


def share_out(name: str, chips: int, nodes: Sequence[Node]) -> dict[Node, int]:
    """How many chips each node gets: as few nodes as declare enough, or else all of them evenly."""
    declared = {node: node.free_chips for node in nodes if node.free_chips is not None}
    if not declared:
        each, extra = divmod(chips, len(nodes))
        return {node: each + (at < extra) for at, node in enumerate(nodes[:chips])}
    if sum(declared.values()) < chips:
        listed = ", ".join(f"{free} on {node.name}" for node, free in declared.items())
        raise PodError(
            Code.RESOURCE_EXHAUSTED,
            f"{name} has {chips} chips, and the cluster has {sum(declared.values())} "
            f"`chip` resources free: {listed}. Use a smaller slice, or declare more.",
        )
    shares: dict[Node, int] = {}
    for node in sorted(declared, key=lambda node: -declared[node]):
        if missing := chips - sum(shares.values()):
            shares[node] = min(missing, declared[node])
    return shares


def neighbourly_order(slice_: Slice, chips: Sequence[int]) -> list[int]:
    """Halves the chips again and again across their longest side, so any stretch is compact."""
    if len(chips) == 1:
        return list(chips)
    sides = [sorted(set(each)) for each in zip(*map(slice_.chip_position, chips), strict=True)]
    longest = max(reversed(range(len(sides))), key=lambda axis: len(sides[axis]))
    axis = len(sides) - 1 if len(sides[-1]) > 1 else longest  # Slices have the fewest ties.
    middle = sides[axis][len(sides[axis]) // 2]
    low = [chip for chip in chips if slice_.chip_position(chip)[axis] < middle]
    high = [chip for chip in chips if slice_.chip_position(chip)[axis] >= middle]
    return neighbourly_order(slice_, low) + neighbourly_order(slice_, high)


async def _inspect(node: Node, chips: int) -> str | None:
    """Why the node cannot hold its chips, if it cannot."""

    def survey() -> tuple[str, int]:
        # Ray sends a nested function whole, so this one runs where podsim is missing too.
        import importlib.metadata

        try:
            from chip_worker import server  # noqa: F401
            from chip_worker.free_ram import available_bytes

            return f"podsim {importlib.metadata.version('podsim')}", available_bytes()
        except ImportError as error:
            return f"no podsim that it can import ({error})", 0

    task: Any = ray.remote(num_cpus=0, max_retries=0, label_selector={_NODE_LABEL: node.id})(survey)
    try:
        found, available = await asyncio.wait_for(task.remote(), _SURVEY_SECONDS)
    except (TimeoutError, ray.exceptions.RayError) as error:
        why = str(error) or f"no answer in {_SURVEY_SECONDS} s"
        return f"Could not run a task on {node.name}: {why}."
    if found != (wanted := f"podsim {importlib.metadata.version('podsim')}"):
        return f"The {node.name} has {found}. Install {wanted} in the Python that Ray runs there."
    available, needed = min(available, node.free_memory), chips * host.CHIP_BYTES
    if available < needed:
        return (
            f"The {node.name} has {format_bytes(available)} of memory free, and its {chips} chips "
            f"need {format_bytes(needed)}. Use a smaller slice or more nodes."
        )
    return None
