"""Tasks whose tests run in a sandbox of their own."""

import io
import json
import subprocess
import tarfile

import pytest

from tests.harbor.kit import OFFLINE, TXT, attempt, passes_if, preprocess, resolve, row_of, write_task
from tests.support.parts import harbor_python
from tests.support.podman import DEBIAN
from tests.support.runs import Workspace
from uni_agent.errors import Fault, Kind
from uni_agent.tasks.harbor import artifacts

SEPARATE = "[verifier]\nenvironment_mode = 'separate'\n"
ONE_FILE = f"artifacts = ['/testbed/done']\n{OFFLINE}{SEPARATE}"


async def test_the_tests_get_the_artifacts_and_nothing_else_of_the_agent(tmp_path):
    toml = f"""artifacts = ['/out/one file', '/absent', {{source = '/testbed/', exclude = ['*.log']}}]
    {OFFLINE}env = {{SIDE = 'agent'}}
    [verifier.environment]
    network_mode = 'no-network'
    env = {{SIDE = 'verifier'}}
    [[verifier.collect]]
    command = 'echo $SIDE >/logs/artifacts/hook; false'"""
    test = "echo $SIDE; cat '/out/one file' /logs/artifacts/hook link; ls -A . /out; stat -c %a run; pgrep sleep\n"
    folder = write_task(tmp_path / "a", toml, f"{test}echo 0.5 >{TXT}", {"environment/deleted": ""})
    work = "mkdir /out; echo one >'/out/one file'; touch /out/other a.log; rm deleted; echo two >run; chmod 4755 run"
    cheats = f"ln -s run link; ln -s /tests/test.sh leak; mkfifo pipe; while :; do echo 1 >{TXT}; sleep 1; done &"
    grade, _ = await attempt(folder, work, cheats)
    assert grade.output.decode() == "verifier\none\nagent\ntwo\n.:\nlink\nrun\n\n/out:\none file\n755\n"
    assert (grade.reward, grade.details["collect"]) == (0.5, [{"exit_status": 1, "output": ""}])


async def test_an_artifact_cannot_carry_a_reward(tmp_path):
    test = f"[ ! -e /logs/artifacts/quit ] && echo 0 >{TXT}"
    folder = write_task(tmp_path / "a", f"artifacts = ['/logs']\n{OFFLINE}{SEPARATE}", test)
    grade, _ = await attempt(folder, f"echo 1 >{TXT}; touch /logs/artifacts/quit")
    assert (grade.reward, grade.flags) == (0, ("verifier_broken",))


async def test_artifacts_past_the_limit_are_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_BYTES", 100_000)
    grade, _ = await attempt(write_task(tmp_path / "a", ONE_FILE), "head -c 200000 /dev/zero >done")
    assert (grade.reward, grade.flags) == (0, ("verifier_broken",))
    assert "larger than" in grade.details["problem"]


async def test_a_verifier_sandbox_that_fails_is_an_error_and_earns_no_new_attempt(tmp_path):
    with pytest.raises(Fault, match=r"the verifier's sandbox failed.*team/absent") as caught:
        await attempt(write_task(tmp_path / "a", OFFLINE + "[verifier.environment]\ndocker_image = 'team/absent'"))
    assert caught.value.kind is Kind.GRADING_FAILED


def test_only_links_that_stay_inside_the_artifact_are_kept():
    links = {"d/up": "..", "d/ok": "../f", "out": "../f", "root": "/tests", "chain": "d/up/..", "d/up/x": "f"}
    members = [(".", tarfile.DIRTYPE, ""), ("./d", tarfile.DIRTYPE, ""), ("./f", tarfile.REGTYPE, "")]
    members += [(name, tarfile.SYMTYPE, target) for name, target in links.items()]
    members += [("same", tarfile.LNKTYPE, "./f"), ("hard", tarfile.LNKTYPE, "/tests/test.sh")]
    members += [(name, tarfile.REGTYPE, "") for name in ("../x", "/x", "d/../../x")]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    with tarfile.open(fileobj=io.BytesIO(artifacts.sanitize("/app", buffer.getvalue()).archive)) as tar:
        assert tar.getnames() == ["d", "f", "d/up", "d/ok", "same"]


def test_the_verifiers_image_goes_through_the_image_map(tmp_path):
    toml = "environment.docker_image = 'team/a'\nverifier.environment.docker_image = 'team/b'"
    sandbox = {"provider": "docker", "image_map": {"team/*": "mirror/*"}}
    config = resolve(row_of(write_task(tmp_path, toml, files={"tests/test.sh": None})), sandbox=sandbox)
    assert (config.sandbox.image, config.grading_sandbox.image) == ("mirror/a", "mirror/b")


HARBORS_CHOICE = """
import json, sys
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
for folder in sys.argv[1:]:
    task = Task(folder)
    found = resolve_verifier_environment_definition(task.config, task.paths)
    place = found.config
    source = place.docker_image or (found.directory / "Dockerfile").read_text()
    print(json.dumps([source, place.cpus, place.resolve_baseline().network_mode.value == "public"]))
"""


@pytest.mark.slow
def test_the_verifiers_environment_is_the_one_that_harbor_chooses(tmp_path):
    folders = []
    for image in ("", "docker_image = 'agent'\n"):
        for table in ("", "[verifier.environment]\ncpus = 3", "[verifier.environment]\ndocker_image = 'own'\ncpus = 1"):
            for tests in (None, "FROM tests"):
                files = {"environment/Dockerfile": "FROM environment", "tests/Dockerfile": tests}
                toml = f"{OFFLINE}cpus = 2\n{image}{SEPARATE}{table}"
                folders.append(write_task(tmp_path / str(len(folders)), toml, files=files))
    theirs = subprocess.check_output([harbor_python(), "-c", HARBORS_CHOICE, *folders], text=True).splitlines()
    specs = [resolve(row_of(folder), "docker").grading_sandbox for folder in folders]
    ours = [[spec.image or spec.build["Dockerfile"].decode(), spec.options.cpu, spec.network] for spec in specs]
    assert ours == [json.loads(line) for line in theirs]


@pytest.mark.slow
def test_tests_that_are_built_into_an_image_of_their_own(tmp_path, docker):
    dockerfile = f"FROM {DEBIAN}\nCOPY check.sh /tests/test.sh\nRUN touch /built\nUSER nobody"
    check = passes_if("[ -e /built -a -O /testbed/done -a $(id -un) = nobody ]")
    files = {"tests/Dockerfile": dockerfile, "tests/check.sh": check, "tests/test.sh": None}
    write_task(tmp_path / "tasks/built", ONE_FILE, files={**files, "environment/Dockerfile": f"FROM {DEBIAN}"})
    config = {"name": "harbor", "sandbox": {"provider": "docker"}}
    space = Workspace(tmp_path, preprocess(tmp_path / "tasks", tmp_path)[1], config)
    for agent, outcome in (("oracle", "resolved"), ("nop", "wrong_answer")):
        done = space.run("--set", f"agent.name={agent}")
        assert (done.outcomes, done.result["rollouts"][0]["flags"]) == ([outcome], [])
    assert not docker.containers()


async def test_local_uploads_the_tests_that_it_cannot_build(tmp_path):
    folder = write_task(tmp_path / "a", ONE_FILE, files={"tests/Dockerfile": "FROM base\nCOPY . /tests"})
    grade, _ = await attempt(folder, "touch done")
    assert (grade.resolved, grade.flags) == (True, ("dockerfile_not_built",))
