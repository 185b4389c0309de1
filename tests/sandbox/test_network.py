"""The network of local sandboxes. The "host" and the "other host" are network namespaces that the test makes."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.parts import LOOPBACK_ONLY, ROOT, program
from tests.support.runs import Workspace, command_row, processes_naming
from uni_agent.errors import Fault
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.providers.local.network import DNS, SUBNET

pytestmark = pytest.mark.slow
ONLINE = SandboxSpec(network=True)
OTHER_HOST = "10.0.2.2"  # an address that slirp4netns would hide with its default subnet
SERVE = """import socket, sys
server = socket.create_server(("", 8080)); print(flush=True)
while True: server.accept()[0].sendall(sys.argv[1].encode())"""


def on_a_test_host(function, folder):
    program("bwrap"), program("slirp4netns")
    code = f"import asyncio, {__name__} as tests; asyncio.run(tests.{function.__name__}({str(folder)!r}))"
    subprocess.run([*LOOPBACK_ONLY, "unshare", "--mount", sys.executable, "-c", code], cwd=ROOT, check=True)


async def fetch(sandbox, host, port=8080):
    done = await sandbox.exec(f"cat </dev/tcp/{host}/{port}", timeout=60)
    return done.text if done.ok else None


@contextlib.contextmanager
def other_host():
    with subprocess.Popen(["unshare", "--net", sys.executable, "-c", SERVE, "other host"], stdout=-1) as server:
        try:
            server.stdout.readline()
            script = f"""ip link add near type veth peer name far netns {server.pid}
            ip address add 10.0.2.1/24 dev near; ip link set near up
            nsenter -t {server.pid} -n sh -ec 'ip address add {OTHER_HOST}/24 dev far; ip link set far up'"""
            subprocess.run(["sh", "-ec", script], check=True)
            yield
        finally:
            server.kill()


def serve_names(folder):
    """A name server on the host's loopback, as systemd-resolved is, for which every name is the other host."""
    Path(folder, "resolv.conf").write_text("nameserver 127.0.0.53\nsearch test\n")
    subprocess.run(["mount", "--bind", f"{folder}/resolv.conf", "/etc/resolv.conf"], check=True)
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.53", 53))

    def answer():
        while True:
            query, client = server.recvfrom(512)
            is_a = query.endswith(b"\0\1\0\1")
            record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(OTHER_HOST)
            header = query[:2] + b"\x81\x80\0\1\0" + bytes([is_a]) + b"\0\0\0\0"
            server.sendto(header + query[12:] + record * is_a, client)

    threading.Thread(target=answer, daemon=True).start()


async def reach(folder):
    serve_names(folder)
    private = socket.create_server(("127.0.0.1", 9000)), socket.create_server(("127.0.0.53", 9000))
    with other_host():
        async with Sandbox(ONLINE) as sandbox, Sandbox(SandboxSpec()) as offline:
            assert await fetch(sandbox, OTHER_HOST) == await fetch(sandbox, "some-name") == "other host"
            assert await fetch(offline, OTHER_HOST) is None
            for address in ("localhost", "127.0.0.53", "0.0.0.0", f"{SUBNET}.2", DNS, "10.0.2.1"):
                assert not (await sandbox.exec(f": </dev/tcp/{address}/9000", timeout=60)).ok, address
    for server in private:
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_other_hosts_and_names_are_reached_and_the_hosts_loopback_is_not(tmp_path):
    on_a_test_host(reach, tmp_path)


async def neighbours(folder):
    start = f"python3 -c '{SERVE}' $RANDOM$RANDOM >/tmp/up & until [ -s /tmp/up ]; do sleep 0.05; done; echo $! >pid"
    verify = """[ "$(cat </dev/tcp/localhost/8080)" = "$(tr '\\0' '\\n' </proc/$(<pid)/cmdline | tail -1)" ]"""
    rows = [command_row(name, solution=f"{start}; sleep 2", verify=verify) for name in "ab"]
    rows.append(command_row("idle", solution="sleep 1", verify="cat </dev/tcp/localhost/8080"))
    config = {"name": "command", "agent": {"name": "oracle"}, "sandbox": {"network": True}}
    assert Workspace(folder, rows, config).run().outcomes == ["resolved", "resolved", "wrong_answer"]
    async with Sandbox(ONLINE) as server, Sandbox(ONLINE) as neighbour:
        await server.exec(start)
        assert await fetch(server, f"{SUBNET}.100")
        for address in ("localhost", f"{SUBNET}.100", f"{SUBNET}.2"):
            assert await fetch(neighbour, address) is None


def test_each_sandbox_has_its_own_ports(tmp_path):
    on_a_test_host(neighbours, tmp_path)


async def lose_the_network(folder):
    async with Sandbox(ONLINE) as sandbox:
        helper = f"\0{sandbox.provider._init}\0tap0"
        subprocess.run(["kill", "-9", *map(str, processes_naming(helper))], check=True)
        with pytest.raises(Fault, match="lost its network"):
            async with asyncio.timeout(60):
                while True:
                    await sandbox.check()
    async with Sandbox(ONLINE) as sandbox:
        helper = f"\0{sandbox.provider._init}\0tap0"
        assert processes_naming(helper)
    assert not processes_naming(helper)


def test_losing_the_network_is_a_fault_and_its_helper_ends_with_the_sandbox(tmp_path):
    on_a_test_host(lose_the_network, tmp_path)


def test_without_slirp4netns_a_network_is_refused(tmp_path):
    (tmp_path / "bwrap").symlink_to(program("bwrap"))
    config = {"name": "command", "agent": {"name": "oracle"}, "sandbox": {"network": True}}
    done = Workspace(tmp_path, config=config, env={"PATH": str(tmp_path)}).run()
    assert done.status == 2 and "apt-get install slirp4netns" in done.err
