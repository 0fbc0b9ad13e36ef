"""The time and the traffic of collectives, against closed forms."""

import itertools

import numpy as np
import pytest

from chip_worker.hardware import CUT, parse_slice
from chip_worker.ir.program import Op, Value
from compiling import slice_with
from pod_controller.compiler.cost import transfers
from pod_controller.compiler.cost.network import Network
from pod_controller.compiler.cost.target import Target

SIZE = 3 << 20


def collective(name, **attributes):
    value = Value(np.dtype(np.uint8), (SIZE,))
    return Op(name, (value,), (value,), attributes)


def permute(*pairs):
    return collective("collective_permute", source_target_pairs=np.array(pairs))


def network_of(slice_):
    return Network(slice_, np.arange(slice_.devices))


def seconds(chip, microseconds, busiest_link):
    return pytest.approx((chip.collective_microseconds + microseconds) * 1e-6 + busiest_link, 1e-12)


def test_an_unknown_collective_has_no_cost():
    with pytest.raises(KeyError, match="collective_shuffle"):
        network_of(parse_slice("v5e-4")).transfer(
            collective("collective_shuffle", groups=np.arange(4)[None])
        )


def test_an_all_reduce_on_a_ring_uses_both_directions():
    slice_ = parse_slice("v5e:8x1+wrap")
    chip, network = slice_.chip, network_of(slice_)
    op = collective("all_reduce", groups=np.arange(8)[None])
    each = SIZE * 7 / 8
    assert list(network.link_bytes([(network.transfer(op), 1)]).values()) == [each] * 16
    transfer, rate = network.transfer(op), slice_.fabric.rate(0, 1)
    # Of each phase's four hops, all but one hide behind the sending.
    assert transfer.seconds == seconds(chip, 2 * chip.hop_microseconds, each / rate)
    assert (transfer.lanes, transfer.crosses_slices) == ({"Links along x"}, False)


def test_a_small_collective_waits_for_every_member_to_pass_it_on():
    slice_ = slice_with("v5e:8x1", hop_microseconds=100, relay_microseconds=50)
    transfer = network_of(slice_).transfer(collective("all_gather", groups=np.arange(8)[None]))
    assert transfer.seconds == seconds(slice_.chip, 7 * 150, SIZE / 8 / slice_.fabric.rate(0, 1))


def test_a_host_passes_on_only_whole_blocks():
    slice_ = parse_slice("v5e:1x1", 4)
    transfer = network_of(slice_).transfer(collective("all_gather", groups=np.arange(4)[None]))
    sending = 3 / 4 * SIZE / (slice_.chip.dcn_gbps * 1e9)
    assert transfer.seconds >= 2 * slice_.chip.dcn_microseconds * 1e-6 + sending


def test_the_core_stages_a_gather_but_not_a_permute():
    target = Target(network_of(parse_slice("v5e:2x1")))
    gather, shift = collective("all_gather", groups=np.arange(2)[None]), permute((0, 1))
    staged, direct = (transfers.cost_of(op, target) for op in (gather, shift))
    assert staged.core.seconds > 0 == direct.core.seconds
    assert staged.seconds == target.network.transfer(gather).seconds + staged.core.seconds
    assert direct.seconds == target.network.transfer(shift).seconds


def test_the_slowest_link_of_a_route_sets_its_time():
    slice_ = parse_slice("v5e:4x1").with_fault(1, 2, 5)
    chip, rate = slice_.chip, slice_.fabric.rate(1, 2)
    transfer = network_of(slice_).transfer(permute((0, 3)))
    assert transfer.seconds == seconds(chip, 3 * chip.hop_microseconds, 5 * SIZE / rate)


@pytest.mark.parametrize("num_slices", [3, 200], ids=["a port for each", "a switch"])
def test_a_chip_has_one_way_out_of_its_slice(num_slices):
    slice_ = parse_slice("v5e:4x1", num_slices)
    chip = slice_.chip
    transfer = network_of(slice_).transfer(permute((0, 4 + 2), (3, 8 + 2)))  # Both leave by chip 2.
    latency = 2 * chip.hop_microseconds + chip.dcn_microseconds
    assert transfer.seconds == seconds(chip, latency, 2 * SIZE / (chip.dcn_gbps * 1e9))
    assert transfer.lanes == {"Links along x", "Data-centre network"}
    assert transfer.crosses_slices


@pytest.mark.parametrize("cuts", [[], [(0, 1), (5, 9)]], ids=["sound", "cut"])
def test_an_all_to_all_sends_a_piece_between_every_pair(cuts):
    slice_ = parse_slice("v5e:4x3+wrap", 2)
    for ends in cuts:
        slice_ = slice_.with_fault(*ends, CUT)
    network = network_of(slice_)
    whole = collective("all_to_all", groups=np.arange(24)[None])
    pairs = permute(*itertools.permutations(range(24), 2))
    sent = network.link_bytes([(network.transfer(whole), 24)])
    assert sent == network.link_bytes([(network.transfer(pairs), 1)])
