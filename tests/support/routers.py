"""A slice's routers, joined by real gRPC links within this process."""

import collections
import itertools
from concurrent import futures

import grpc

from chip_worker.network.links import Router, handler
from pod_proto import channels
from pod_proto.security import Secrets

_RUNS = itertools.count(1)


class Routers:
    def __init__(self, slice_):
        self.slice = slice_
        self.routers = [
            Router(slice_, chip, Secrets("token"), channels.LOOPBACK)
            for chip in range(slice_.chips)
        ]
        self.servers, ports = [], []
        for router in self.routers:
            server = grpc.server(futures.ThreadPoolExecutor(8), [handler("token", {"": router})])
            ports.append(server.add_insecure_port(f"{channels.LOOPBACK}:0"))
            server.start()
            self.servers.append(server)
        for chip, router in enumerate(self.routers):
            router.connect(
                {n: f"{channels.LOOPBACK}:{ports[n]}" for n in slice_.fabric.neighbours(chip)}
            )
        for router in self.routers:
            for link in router.links.values():
                link.verify()

    def on_devices(self, work, count):
        """Calls `work(router, device, run)` on the first devices at once. A failure stops all."""
        run = next(_RUNS)
        with futures.ThreadPoolExecutor(count) as threads:
            running = [
                threads.submit(work, self.routers[self.slice.chip_of(device)], device, run)
                for device in range(count)
            ]
            done, _ = futures.wait(running, 30, futures.FIRST_EXCEPTION)
            for router in self.routers:
                for mailbox in router.mailboxes.values():
                    mailbox.close(run)
        for each in done:
            each.result()
        return [each.result() for each in running]

    def link_bytes(self):
        return collections.Counter(
            {
                (chip, neighbour): link.status().bytes_sent
                for chip, router in enumerate(self.routers)
                for neighbour, link in router.links.items()
            }
        )

    def close(self):
        for link in (link for router in self.routers for link in router.links.values()):
            link.close()
        for server in self.servers:
            server.stop(None)
