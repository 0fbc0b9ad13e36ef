"""Shared memory and the bare gRPC stream differ in nothing but speed."""

import contextlib
import time
from pathlib import Path

import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError

import podsim
from helpers import chip_process, eventually, link_bytes, make_mesh, normal, per_device

pytestmark = pytest.mark.slow

SLICE, CHIPS, ELEMENTS = "v5e:2x3", 6, 6 << 19

# What a chip at rest may hold beyond its start. With every byte in the stream it holds 6 to 25 MiB,
# which comes and goes but does not grow with use. Keeping its messages would take over 100 MiB.
SLACK_BYTES = {"auto": 16 << 20, "grpc": 32 << 20}


def collectives(x):
    far = [(at, (at + 3) % CHIPS) for at in range(CHIPS)]  # These are forwarded.
    own = lax.psum_scatter(x, "all", scatter_dimension=1, tiled=True)
    return (
        lax.psum(x, "all"),
        lax.psum(x.astype("bfloat16"), "all"),
        lax.all_gather(own, "all", axis=1, tiled=True),
        lax.all_to_all(x, "all", 1, 1, tiled=True),
        lax.ppermute(x, "all", far),
    )


def results():
    program = per_device(collectives, make_mesh(all=CHIPS))
    return [np.asarray(each).tobytes() for each in program(normal(CHIPS, ELEMENTS))]


def arenas(pod):
    """The names of the shared files that the chips have mapped."""
    maps = (Path(f"/proc/{chip_process(pod, at).pid}/maps").read_text() for at in range(CHIPS))
    return {word for text in maps for word in text.split() if word.startswith("/memfd:podsim")}


def held_bytes(pod):
    """What the chips have in their own memory and in their arenas."""
    total = 0
    for process in (chip_process(pod, at) for at in range(CHIPS)):
        files = {}
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:podsim" in (name := str(path.readlink())):
                    files[name] = path.stat().st_blocks * 512
        total += process.memory_info().rss - process.memory_info().shared + sum(files.values())
    return total


def observe(transport, fault):
    with podsim.launch(SLICE, transport=transport).attach() as pod:
        at_rest, bits, counters = held_bytes(pod), results(), link_bytes(pod)
        lent = sum(link.bytes_lent for chip in pod._client.status().chips for link in chip.links)

        def sums(x):
            return lax.fori_loop(0, 10**6, lambda _, x: lax.psum(x, "all") / CHIPS, x)

        endless = per_device(sums, make_mesh(all=CHIPS))(normal(CHIPS, ELEMENTS))
        time.sleep(1)
        getattr(pod.faults, fault)(2)
        with pytest.raises(JaxRuntimeError, match="Lost chip 2"):
            endless.block_until_ready()
        del endless
        assert results() == bits
        eventually(lambda: len(arenas(pod)) == CHIPS)
        eventually(lambda: held_bytes(pod) < at_rest + CHIPS * SLACK_BYTES[transport], 30, 1)
        return bits, counters, lent


@pytest.mark.parametrize(
    "fault", ["kill_chip", pytest.param("freeze_chip", marks=pytest.mark.thorough)]
)
def test_both_give_the_same_bits_and_counters_survive_a_fault_and_leak_nothing(fault):
    *shared, lent = observe("auto", fault)
    *streamed, none_lent = observe("grpc", fault)
    assert shared == streamed
    assert (lent, none_lent) == (sum(shared[1].values()), 0)
    total = np.frombuffer(shared[0][0], np.float32).reshape(CHIPS, -1)[0]
    np.testing.assert_allclose(total, normal(CHIPS, ELEMENTS).sum(0), atol=1e-5)
