"""The network of a local sandbox: its own namespace, connected to other hosts by slirp4netns."""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
from pathlib import Path

from uni_agent.errors import BadInput

# The usual 10.0.2.0/24 would hide real hosts in many private networks. This range is reserved for tests.
SUBNET = "198.19.254"
DNS = f"{SUBNET}.3"  # slirp4netns forwards this to the host's first name server, even one on the host's loopback
HINT = "The user must be able to open /dev/net/tun. In a container, pass that device in."


@functools.cache
def find_slirp(search_path: str | None) -> str:
    if not (program := shutil.which("slirp4netns", path=search_path)):
        raise BadInput(
            "a local sandbox with a network needs `slirp4netns`, which is not on PATH. Install it "
            "(`apt-get install slirp4netns`), or use --set sandbox.network=false or --set sandbox.provider=docker."
        )
    return program


def command_line(program: str, init: int) -> list[str]:
    """For a HostProcess. `init` is the host's id of the sandbox's process 1."""
    flags = ["--configure", "--disable-host-loopback", f"--cidr={SUBNET}.0/24", "--mtu=65520", "--enable-seccomp"]
    return [program, *flags, "--exit-fd=0", "--ready-fd=3", str(init), "tap0"]


def is_ready(output: str) -> bool:
    """It writes "1" when the network is up. Its messages, which end in a newline, share the socket."""
    return bool(re.search(r"^1", output, re.MULTILINE))


def resolv_conf() -> str:
    """The host's settings, without name servers that the sandbox cannot reach: those on loopback, and IPv6."""
    lines = []
    with contextlib.suppress(OSError):
        lines = Path("/etc/resolv.conf").read_text(errors="replace").splitlines()
    reachable = [line for line in lines if not re.match(r"\s*nameserver\s+(127\.|0\.|\S*:)", line)]
    has_all = reachable == lines and any("nameserver" in line for line in lines)
    return "\n".join([*([] if has_all else [f"nameserver {DNS}"]), *reachable, ""])
