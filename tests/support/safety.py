"""What a pod's processes listen on, and whom they contact."""

import contextlib
import re
import shutil
import subprocess

import psutil

from helpers import PODSIM, require

LOOPBACK = re.compile(r"(::ffff:)?127\.\d+\.\d+\.\d+|::1")


def listening(process):
    return [link.laddr for link in process.net_connections() if link.status == psutil.CONN_LISTEN]


def loopback_namespace():
    """A command prefix under which nothing can leave the machine, if one can be made here."""
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for unshare in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*unshare, *inside, "true"], capture_output=True).returncode == 0:
            return [*unshare, *inside]
    return None


def contacts_beyond_loopback(folder, *arguments):
    """The output of `podsim run ARGUMENTS`, and the ports and addresses that it should not try."""
    namespace = loopback_namespace()
    require(namespace and shutil.which("strace"), "strace, ip and the right to make a namespace")
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", folder / "calls"]
    output = subprocess.check_output([*namespace, *strace, *PODSIM, "run", *arguments], text=True)
    pattern = r'port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    targets = set(re.findall(pattern, (folder / "calls").read_text()))
    assert targets
    # A question to a name server on loopback would be passed on.
    return output, [
        (port, ip) for port, ip in targets if port == "53" or not LOOPBACK.fullmatch(ip)
    ]


@contextlib.contextmanager
def killed_afterwards(processes):
    """So that a test which fails leaves nothing behind either."""
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
