"""Breaks a pod's TCP connections, through duplicates of its own processes' sockets."""

import ctypes
import os
import socket

import psutil

from helpers import pod_process, require

PIDFD_GETFD = 438


def reset_link(pod, chip, neighbour):
    """Returns whether there was such a connection."""
    (process,) = (x.process_id for x in pod._client.status().chips if x.chip == chip)
    return _reset(pod, psutil.Process(process), neighbour)


def reset_control(pod, chip):
    return _reset(pod, pod_process(pod, "pod_controller.server.main"), chip)


def _reset(pod, process, chip):
    port = pod._client.status().chip_addresses[chip].rpartition(":")[2]
    for link in process.net_connections("tcp"):
        if link.raddr and str(link.raddr.port) == port:
            with os.fdopen(os.pidfd_open(process.pid), "rb") as handle:
                copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, handle.fileno(), link.fd, 0)
            require(copy >= 0, "the right to trace a pod's processes")
            with socket.socket(fileno=copy) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
            return True
    return False
