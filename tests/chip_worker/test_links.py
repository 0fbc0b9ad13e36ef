"""A link loses and repeats nothing when its connection breaks, and says why when it cannot work."""

import collections
import contextlib
import socket
import threading
import time
from concurrent import futures

import grpc
import numpy as np
import pytest

from chip_worker.errors import PodError
from chip_worker.hardware import parse_slice
from chip_worker.network import streams
from chip_worker.network.links import Router, handler
from chip_worker.network.mailbox import Label
from helpers import eventually
from pod_proto import channels
from pod_proto.security import Secrets


class Cable:
    """Relays TCP connections to a port, and can lose what is under way."""

    def __init__(self, port):
        self.swallowed = None  # Once it is a number, it counts bytes that never arrive.
        self._sockets = []
        self._listener = socket.create_server((channels.LOOPBACK, 0))
        self.address = channels.join_address(*self._listener.getsockname())
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection((channels.LOOPBACK, port)),
                )
                self._sockets += ends
                for each in (ends, ends[::-1]):
                    threading.Thread(target=self._relay, args=each, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                if self.swallowed is None:
                    target.sendall(data)
                else:
                    self.swallowed += len(data)
            target.shutdown(socket.SHUT_RDWR)

    def reset(self):
        broken, self._sockets = self._sockets, []
        for each in broken:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.swallowed = None

    def close(self):
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.reset()


@contextlib.contextmanager
def two_chips(shared_host=None, network=""):
    routers = [
        Router(parse_slice("v5e:2x1"), chip, Secrets("token"), shared_host) for chip in (0, 1)
    ]
    cables = []
    with contextlib.ExitStack() as stack:
        for chip, router in enumerate(routers):
            threads = futures.ThreadPoolExecutor(4)
            server = grpc.server(
                threads, [handler("token", {network: router})], options=channels.OPTIONS
            )
            cables.append(Cable(server.add_insecure_port(f"{channels.LOOPBACK}:0")))
            server.start()
            routers[1 - chip].connect({chip: cables[chip].address})
            stack.callback(server.stop, None)
            stack.callback(cables[chip].close)
            stack.callback(routers[1 - chip].links[chip].close)
        yield routers, cables


def send(routers, sender, step, size):
    label = Label(1, 0, 0, step, sender, 1 - sender)
    payload = np.random.default_rng([sender, step]).bytes(size)
    routers[sender].send(label, payload, 0, size)
    return label, payload


def received(router):
    for mailbox in router.mailboxes.values():
        mailbox.collect()
    return router.bytes_received


def assert_arrived_once(routers, sent):
    for chip, router in enumerate(routers):
        expected = {label: payload for label, payload in sent if label.receiver == chip}
        size = sum(map(len, expected.values()))
        eventually(lambda chip=chip: not routers[1 - chip].links[chip].outbound._kept, 60)
        eventually(lambda router=router, size=size: received(router) >= size, 60)
        assert router.bytes_received == size
        assert {label: bytes(router.mailboxes[chip].take(label)) for label in expected} == expected


@pytest.mark.parametrize("shared_host", [None, channels.LOOPBACK], ids=["streamed", "lent"])
def test_messages_come_through_resets_once(shared_host):
    with two_chips(shared_host) as (routers, cables):
        sent = []
        for step in range(24):
            size = (8, 100_000, (2 << 20) + 5)[step % 3]
            sent += [send(routers, sender, step, size) for sender in (0, 1)]
            if step % 4 == 3:
                before = sum(len(payload) for _, payload in sent[:-2:2])
                eventually(lambda before=before: received(routers[1]) >= before, 60, 0.001)
                for cable in cables:
                    cable.reset()
        assert_arrived_once(routers, sent)


def test_on_one_host_the_stream_takes_only_what_a_devices_pipe_has_no_room_for():
    with two_chips(channels.LOOPBACK) as (routers, _):
        (link := routers[0].links[1]).verify()
        sent = [send(routers, 0, step, size) for step, size in enumerate((0, 3999, 4000, 1 << 20))]
        assert_arrived_once(routers, sent)
        assert link.outbound._sent == 0
        routers[1].bytes_received = 0
        assert_arrived_once(routers, [send(routers, 0, step, 3000) for step in range(4, 500)])
        assert link.outbound._sent > 0


def test_a_last_message_that_is_lost_is_sent_again_though_nothing_follows_it():
    with two_chips() as (routers, cables):
        routers[0].links[1].verify()
        cables[1].swallowed = 0
        sent = [send(routers, 0, 0, 5000)]
        eventually(lambda: cables[1].swallowed >= 5000, 60)
        cables[1].reset()
        assert_arrived_once(routers, sent)


def test_a_link_that_is_turned_away_asks_less_and_less_often(monkeypatch):
    times, sender = collections.defaultdict(list), streams.Sender

    def recorded(channel, *arguments):
        times[channel].append(time.monotonic())
        return sender(channel, *arguments)

    monkeypatch.setattr(streams, "Sender", recorded)
    with two_chips(network="another") as (routers, _):
        asked = times[routers[0].links[1]._channel]
        eventually(lambda: len(asked) >= 5, 60)
    assert asked[4] - asked[3] >= 0.4


@pytest.mark.parametrize(
    "name", ["InitialMetadataFlags", "SendMessageOperation", "ReceiveMessageOperation"]
)
def test_a_change_in_grpcios_private_layer_is_named(monkeypatch, name):
    layer = {key: value for key, value in vars(streams.cygrpc).items() if key != name}
    monkeypatch.setattr(streams, "cygrpc", type("Changed", (), layer))
    with two_chips() as (routers, _):
        for use in (routers[0].links[1].verify, lambda: send(routers, 0, 0, 8)):
            with pytest.raises(PodError, match=f"chip 0 to chip 1.*layer of grpcio.*{name}"):
                use()
