"""Real Ray in namespaces of the test's own, from which no outside address can be reached."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.support.parts import missing, program
from tests.support.runs import wait_for

CLONE_NEWNET = 0x40000000
HEAD, SECOND = "10.77.0.1", "10.77.0.2"
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    """A network with only loopback. Within `entered()`, this thread and all that it starts are in it."""

    def __init__(self):
        with self._coming_back():
            if _libc.unshare(CLONE_NEWNET):
                missing("a network namespace for Ray needs root")
            subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
            self._space = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # short, for the paths of sockets
        # Without this file, the dashboard of `ray start` asks cloud metadata addresses who it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / ".ray").mkdir(0o700)
        (self.folder / ".ray/auth_token").touch(0o600)
        (self.folder / ".ray/auth_token").write_text(os.urandom(32).hex())  # as `ray get-auth-token --generate` does
        self.env = {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "RAY_USAGE_STATS_ENABLED": "0"}
        self.env |= {"PYTHONDONTWRITEBYTECODE": "", "RAY_ADDRESS": ""}

    @contextlib.contextmanager
    def _coming_back(self):
        with open("/proc/thread-self/ns/net") as before:
            try:
                yield
            finally:
                _libc.setns(before.fileno(), CLONE_NEWNET)

    @contextlib.contextmanager
    def entered(self):
        with self._coming_back():
            assert _libc.setns(self._space, CLONE_NEWNET) == 0
            yield self

    def close(self):
        os.close(self._space)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def offline():
    with contextlib.closing(Network()) as network, network.entered():
        yield network


def descendants(pid):
    """The command line of each process below `pid`, by id."""
    children, found = {}, {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((path / "stat").read_bytes().rpartition(b") ")[2].split()[1])
            command = (path / "cmdline").read_bytes().decode(errors="replace")
            children.setdefault(parent, {})[int(path.name)] = command
    waiting = [pid]
    while waiting:
        below = children.get(waiting.pop(), {})
        found |= below
        waiting += below
    return found


def workers_below(pid):
    return [child for child, command in descendants(pid).items() if command.startswith("ray::UniAgentHost")]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False


def kill(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def bare_python(folder):
    """A Python with our dependencies and without our package, and its site-packages, a folder of links."""
    venv.create(folder, symlinks=True)
    packages = next(Path(folder).glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "uni_agent" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return Path(folder, "bin/python3"), packages


class Cluster:
    """Two raylets, on which our package is not installed. The second has its own network, processes and `disk`."""

    def __init__(self, network):
        self.network = network
        self.disk = network.folder / "disk"
        self.disk.mkdir()
        self.python, _ = bare_python(network.folder / "head")
        self._second_python, self.second_packages = bare_python(network.folder / "second")
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.env = inherited | network.env | {"PATH": f"{self.python.parent}:{os.environ['PATH']}"}
        # Only for speed: no idle workers, and a dead node is noticed sooner.
        self.env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        self.env |= {"RAY_health_check_period_ms": "1000", "RAY_worker_niceness": "0"}
        self.address = f"{HEAD}:6379"
        self.head = self.second = None

    def start(self):
        """Start the nodes that are not running. On a busy machine, a raylet may give up waiting for its agent."""
        for name in ("head", "second"):
            log = self.network.folder / f"{name}.log"
            for _ in range(3):
                if not self._runs(name):
                    getattr(self, f"_start_{name}")()
                    wait_for(
                        lambda name=name, log=log: not self._runs(name) or "runtime started" in log.read_text(), 300
                    )
            assert self._runs(name), log.read_text()

    def _runs(self, name):
        return (node := getattr(self, name)) and node.poll() is None

    def _start_head(self):
        _shell(f"ip addr replace {HEAD}/32 dev lo")
        self.head = self._node("head", [self.python], "--head", f"--node-ip-address={HEAD}")

    def _start_second(self):
        own = Path(tempfile.mkdtemp(dir=self.network.folder))
        mounts = " ".join(
            f"mkdir {own}/{name}; mount --bind {own}/{name} {self.network.folder}/{name};" for name in ("disk", "ray")
        )
        link = f"ip link set lo up; ip addr add {SECOND}/24 dev eth0; ip link set eth0 up"
        script = f'{mounts} read wired; {link}; mkdir {self.disk}/tmp; TMPDIR={self.disk}/tmp "$@"'
        spaces = [program("unshare"), "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*spaces, "sh", "-ec", script, "-", self._second_python]
        self.second_disk = own / "disk"
        self.second = self._node("second", command, f"--address={self.address}", f"--node-ip-address={SECOND}")
        wait_for(lambda: descendants(self.second.pid))
        cable = f"to{self.second.pid}"
        _shell(
            f"ip link add {cable} type veth peer name eth0 netns {self.second.pid}; ip link set {cable} up; "
            f"ip route replace {SECOND}/32 dev {cable} src {HEAD}"
        )
        self.second.stdin.write(b"\n")
        self.second.stdin.close()

    def _node(self, name, command, *flags):
        start = ["-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
        with open(self.network.folder / f"{name}.log", "w") as log:
            env = {**self.env, "NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            return subprocess.Popen([*command, *start, *flags], env=env, cwd="/", **streams)

    def job(self, action, *words, cwd=None):
        """Start `ray job ACTION`."""
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", action, "--address=http://127.0.0.1:8265"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*command, *map(str, words)], env=self.env, cwd=cwd, **streams)

    def kill_second(self):
        self.second.kill()  # and with its process 1, all that runs on the node
        self.second.wait()

    def workers(self):
        return [pid for node in (self.head, self.second) for pid in workers_below(node.pid)]

    def close(self):
        for node in filter(None, (self.second, self.head)):
            if node.poll() is None:
                kill(node.pid, *descendants(node.pid))
            node.wait()


def _shell(script):
    subprocess.run(["sh", "-ec", script], check=True)
