import asyncio
import contextlib
import json
import shutil

import pytest

from tests.sandbox.test_limits import FILL_PROCESSES, GREEDY, limits_reached
from tests.support.podman import DEBIAN
from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.sandbox import KITS, Sandbox, SandboxSpec
from uni_agent.sandbox.providers.docker.provider import DockerConfig, DockerProvider
from uni_agent.sandbox.shell import Shell

pytestmark = pytest.mark.slow


def spec(image=DEBIAN, options=None, **settings):
    return SandboxSpec("docker", image, options=DockerConfig(**options or {}), **settings)


def watched_client(folder, before=""):
    """The real client behind a script that notes each command line, and runs `before` first."""
    program = folder / "docker"
    program.write_text(f'#!/bin/bash\necho "$*" >>{folder}/calls\n{before}\nexec {shutil.which("docker")} "$@"\n')
    program.chmod(0o755)
    return {"docker_binary": str(program)}, lambda verb: [
        line for line in (folder / "calls").read_text().splitlines() if line.startswith(verb)
    ]


async def test_settings_reach_the_container(docker, tmp_path):
    options, calls = watched_client(tmp_path)
    options |= {"memory_gb": 1.5, "cpu": 0.5, "container_name": "mine", "run_args": ["-e", "WORD=given"]}
    options |= {"entrypoint": "touch", "command": ["/tmp/started"]}
    async with Sandbox(spec(options=options, label="a-run")) as sandbox:
        found = json.loads(docker.run("inspect", *docker.containers("a-run")))[0]
        done = await sandbox.exec("until [ -e /tmp/started ]; do sleep 0.01; done; echo $WORD $PWD $(id -un)")
        assert done.text == "given /testbed root\n"
        sandbox.user = "nobody"
        assert (await Shell(sandbox).run("id -un", timeout=60, limit=100)).output == b"nobody\n"
    assert found["Name"].startswith("/mine-")
    # This engine has no cgroups to enforce limits with, so they are read off the command that it accepted.
    assert "--network none --memory=1610612736 --memory-swap=1610612736 --cpus=0.5 --pids-limit=" in calls("run")[0]
    assert not calls("exec"), "processes go over the socket"


async def test_a_flag_that_the_client_does_not_know_is_bad_input(docker):
    await DockerProvider.preflight(spec(options={"run_args": ["--shm-size", "1g"]}))
    with pytest.raises(BadInput, match="run_args: unknown flag: --shm-sise"):
        await DockerProvider.preflight(spec(options={"run_args": ["--shm-sise", "1g"]}))


async def test_a_throttled_pull_is_repeated_and_shared(docker, tmp_path, caplog):
    caplog.set_level("INFO", "uni_agent")
    image = "swebench/sweb.eval.x86_64.throttled"
    registry = f"""case $1 in
    pull) mkdir {tmp_path}/once && {{ echo 'toomanyrequests: You have reached your pull rate limit' >&2; exit 1; }}
      echo FROM {DEBIAN} | {shutil.which("docker")} build -q -t docker.io/{image} - ; exit;; esac"""
    options, calls = watched_client(tmp_path, registry)

    async def use():
        async with Sandbox(spec(image, options)) as sandbox:
            return (await sandbox.exec("true")).ok

    assert await asyncio.gather(use(), use(), use()) == [True] * 3
    assert calls("pull") == [f"pull --platform linux/amd64 docker.io/{image}"] * 2
    assert caplog.text.count(f"pulling {image}: done") == 1


async def test_a_dockerfile_is_built_once_for_each_content(docker, tmp_path):
    options, calls = watched_client(tmp_path)

    async def use(word):
        build = {"Dockerfile": f"FROM {DEBIAN}\nCOPY bin/say /say\nUSER nobody\n".encode()}
        async with Sandbox(
            spec(None, options, build={**build, "bin/say": b"#!/bin/sh\necho %b $(id -u)" % word})
        ) as box:
            return (await box.exec("/say")).text

    assert await asyncio.gather(use(b"a"), use(b"a"), use(b"b")) == ["a 0\n", "a 0\n", "b 0\n"]
    assert len(calls("build")) == 2
    with pytest.raises(Fault, match="does not build") as failure:
        await Sandbox(spec(None, build={"Dockerfile": f"FROM {DEBIAN}\nCOPY absent /\n".encode()})).__aenter__()
    assert failure.value.kind is Kind.SETUP_FAILED


async def test_kits_are_shared_read_only_even_if_fetched_after_the_start(docker, tmp_path):
    async with Sandbox(spec(kits=tmp_path / "kits")) as sandbox:
        (tmp_path / "kits/cli").mkdir()
        (tmp_path / "kits/cli/file").write_text("shared")
        assert await sandbox.provider.share_kit("cli")
        assert not await sandbox.provider.share_kit("unseen")
        assert await sandbox.read_file(f"{KITS}/cli/file") == b"shared"
        assert not (await sandbox.exec(f"echo changed >{KITS}/cli/file")).ok


@pytest.mark.parametrize("verb", [["rm", "--force"], ["kill"]])
async def test_a_container_taken_away_is_a_fault_and_not_output(docker, verb):
    async with Sandbox(spec()) as sandbox:
        shell = Shell(sandbox)
        await shell.run("true", timeout=60, limit=100)
        docker.run(*verb, sandbox.provider.name)
        with pytest.raises(Fault) as failure:
            await shell.run("echo step 2", timeout=60, limit=100)
    assert failure.value.kind is Kind.SANDBOX_DIED
    assert not docker.containers()


async def test_a_container_ends_by_itself_whatever_was_killed_in_it(docker):
    async with Sandbox(spec(lifetime=2)) as sandbox:
        with contextlib.suppress(Fault):
            await sandbox.exec("kill -9 -1")
        assert docker.run("wait", sandbox.provider.name) == "0"
        with pytest.raises(Fault, match="lifetime of 2 s is over"):
            await sandbox.exec("true")


async def test_what_the_agent_deletes_is_its_own_doing(docker):
    async with Sandbox(spec()) as sandbox:
        await sandbox.exec("rm -rf /testbed")
        assert (await sandbox.exec("pwd; rm /bin/bash")).text == "/\n"
        with pytest.raises(Wrecked, match="bash does not start"):
            await sandbox.exec("true")


@contextlib.asynccontextmanager
async def relay(docker, path, monkeypatch, edit=lambda data: data):
    """Stand between the provider and the daemon. Yields the connections to the daemon."""
    links = []

    async def copy(reader, writer, change):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(change(data))
        writer.close()

    async def serve(reader, writer):
        theirs, link = await asyncio.open_unix_connection(docker.socket)
        links.append(link)
        await asyncio.gather(copy(reader, link, bytes), copy(theirs, writer, edit))

    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    async with await asyncio.start_unix_server(serve, path):
        yield links


async def test_a_dropped_link_is_a_fault_though_the_container_is_sound(docker, monkeypatch):
    async with relay(docker, docker.socket.with_name("drops"), monkeypatch) as links, Sandbox(spec()) as sandbox:
        with pytest.raises(Fault, match="link to the container broke") as failure:
            async with sandbox.start_process("echo started; sleep 999") as process:
                await process.read()
                links[-1].transport.abort()
                await process.drain(print)
        assert failure.value.kind is Kind.SANDBOX_DIED
        await sandbox.check()


async def test_out_of_memory_is_what_the_daemon_reports(docker, monkeypatch):
    def report(data):
        return data.replace(b'"OOMKilled":false', b'"OOMKilled":true ')

    async with relay(docker, docker.socket.with_name("oom"), monkeypatch, report), Sandbox(spec()) as sandbox:
        await sandbox.check()  # a process was killed for its memory, and the container lives
        docker.run("kill", sandbox.provider.name)
        docker.run("wait", sandbox.provider.name)
        with pytest.raises(Wrecked) as wreck:
            await sandbox.exec("true")
    assert wreck.value.flag == "out_of_memory"


@pytest.mark.parametrize("name", ["many small ones", "processes", "files"])
async def test_limits_hold_on_an_engine_without_cgroups(docker, name):
    limits, flag, command = GREEDY[name]
    async with Sandbox(spec(options=limits)) as sandbox:
        assert "no cgroups" in sandbox.provider.describe_limits()
        with pytest.raises(Wrecked) as wreck:
            await sandbox.exec(f"{command}\nsleep 999", timeout=300)
    assert wreck.value.flag == flag and not docker.containers()


async def test_default_limits_are_asked_for_unless_run_args_sets_them(docker, tmp_path):
    options, calls = watched_client(tmp_path)
    for run_args in ([], ["-m", "9g", "--pids-limit=77"]):
        async with Sandbox(spec(options={**options, "run_args": run_args, "disk_gb": 1})) as sandbox:
            assert (await sandbox.exec("ulimit -f; cat /proc/self/oom_score_adj")).text == "1048576\n1000\n"
    default, overridden = calls("run")
    assert "--memory=" in default and "--pids-limit=" in default
    assert "--memory" not in overridden and overridden.count("--pids-limit=") == 1


async def test_an_engines_cgroups_enforce_the_limits_and_tell_whose_they_were(docker_with_cgroups):
    for name in ("many small ones", "processes"):
        limits, flag, command = GREEDY[name]
        async with Sandbox(spec(options=limits)) as sandbox:
            assert "the engine's cgroups" in sandbox.provider.describe_limits()
            await sandbox.exec(command)
            assert await limits_reached(sandbox) == [flag]


async def test_a_container_that_can_start_no_process_is_wrecked(docker_with_cgroups):
    async with Sandbox(spec(options={"pids": 30})) as sandbox:
        with pytest.raises(Wrecked):
            await sandbox.exec(f'python3 -c "{FILL_PROCESSES}" &')
            async with asyncio.timeout(300):
                while True:
                    await sandbox.exec("sleep 0.1")
        assert sandbox.provider.limits_reached() == ["too_many_processes"]
