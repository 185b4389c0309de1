import base64
import gzip
import io
import json
import os
import tarfile

import pytest

from tests.harbor.kit import OFFLINE, SAMPLES, preprocess, resolve, row_of, task_of, write_task
from uni_agent.errors import BadInput
from uni_agent.tasks.harbor import archive, metadata
from uni_agent.tasks.harbor.dockerfile import read_startup
from uni_agent.tasks.harbor.metadata import Startup

DOCKERFILE = {"environment/Dockerfile": "FROM base\nWORKDIR /app\n"}


def test_settings_reach_the_config_through_parquet_and_json_lines(tmp_path, capsys):
    toml = """version = "1.0"
    agent = {timeout_sec = 90}
    verifier = {timeout_sec = 30.5, env = {A = "1"}}
    environment = {docker_image = "org/image:1", cpus = 2, memory = "512M", storage = "10G", allow_internet = false}"""
    instruction = "<!-- canary GUID 1 -->\n# Canary\n\n# Title {x}\r\n"
    write_task(tmp_path / "tasks/old", toml, files={"instruction.md": instruction, **DOCKERFILE})
    write_task(tmp_path / "tasks/plain", "environment.alow_internet = false", files={"solution/solve.sh": None})
    (tmp_path / "tasks/.git").mkdir()
    (tmp_path / "tasks/README.md").touch()
    status, rows = preprocess(tmp_path / "tasks", tmp_path, "--timeout-multiplier", "2")
    assert status == 0
    warnings = capsys.readouterr().err
    assert "environment.alow_internet has no effect here (task.toml of plain)" in warnings
    assert "storage" not in warnings
    old, plain = (resolve(json.loads(json.dumps(row)), "docker") for row in rows)
    assert old.messages == [{"role": "user", "content": "# Title {x}\n"}]
    assert (old.instance_id, old.run_timeout, old.options.eval_timeout) == ("old", 180, 61)
    assert (old.sandbox.image, old.sandbox.build, old.sandbox.network) == ("org/image:1", None, False)
    assert (old.sandbox.options.cpu, old.sandbox.options.memory_gb, old.sandbox.options.disk_gb) == (2, 0.5, 10)
    assert (plain.run_timeout, plain.options.eval_timeout) == (7200, 1200)
    assert (plain.sandbox.image, plain.sandbox.network, plain.metadata.settings.verifier_env) == (None, True, {})
    with pytest.raises(BadInput, match="no reference solution"):
        resolve(rows[1], agent={"name": "oracle"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    texts = {"task.toml": OFFLINE, "instruction.md": "Café\nnow.\n"}
    saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in texts.items()}
    assert row_of(write_task(tmp_path / "1/a", files=saved)) == row_of(write_task(tmp_path / "2/a", files=texts))


def test_one_task_and_a_first_few(tmp_path):
    for tasks, flags in ((SAMPLES / "health-server", ()), (SAMPLES, ("--max-instances=1",))):
        _, rows = preprocess(tasks, tmp_path, *flags)
        assert [task_of(row)["metadata"]["instance_id"] for row in rows] == ["health-server"]


INVALID = [
    ({"instruction.md": None, "tests/test.sh": None}, "lacks instruction.md, tests/test.sh"),
    ({"task.toml": None}, "lacks task.toml"),
    ({"instruction.md": "# canary\n\n"}, "instruction.md is empty"),
    ({"instruction.md": b"caf\xe9"}, "instruction.md is not UTF-8"),
    ({"instruction.md": "x" * (1 << 20) + "x"}, "instruction.md is larger than 1 MiB"),
    ({"task.toml": "[agent\n"}, "task.toml is not valid TOML"),
    ({"task.toml": "a = " + "[" * 5000}, "task.toml is nested too deep"),
    ({"task.toml": "agent.timeout_sec = -1"}, "task.toml: agent.timeout_sec"),
    ({"task.toml": "agent.user = '--x; y'"}, "task.toml: agent.user"),
    ({"task.toml": "environment.memory = 'lots'"}, "task.toml: environment.memory: must be a size"),
    ({"task.toml": "environment = {memory = '1G', memory_mb = 5}"}, "task.toml: environment: memory and memory_mb"),
    ({"task.toml": "environment = {storage = '1G', storage_mb = 5}"}, "task.toml: environment: storage and"),
    ({"task.toml": "environment.workdir = 'app'"}, "task.toml: environment.workdir: must be an absolute"),
    ({"task.toml": "environment.network_mode = 'off'"}, "task.toml: environment.network_mode"),
    ({"task.toml": "environment.env = {'a b' = 'c'}"}, "task.toml: environment.env: 'a b' is not a variable"),
    ({"task.toml": "artifacts = ['/a/../b']"}, "task.toml: artifacts"),
    ({"task.toml": "verifier = {environment_mode = 'shared', environment = {}}"}, "task.toml: verifier: environment_"),
    ({"tests/test.sh": "#!/bin/bash\r\ntrue\r\n"}, "tests/test.sh would not run"),
    ({"environment/dockerfile": "FROM base"}, "environment/dockerfile would not be built"),
]


def test_every_invalid_folder_is_skipped_named_and_counted(tmp_path, capsys):
    write_task(tmp_path / "tasks/good", files={"environment/docker-compose.yml": "the task's data"})
    (tmp_path / "tasks/no\ntask").mkdir()
    for number, (files, _) in enumerate(INVALID):
        write_task(tmp_path / f"tasks/{number}", files=files)
    status, (row,) = preprocess(tmp_path / "tasks", tmp_path)
    assert (status, list(archive.unpack(task_of(row)["metadata"]["files"]))) == (0, ["docker-compose.yml"])
    said = capsys.readouterr().out
    assert f"Skipped {len(INVALID) + 1} of {len(INVALID) + 2} folders" in said
    for number, (_, message) in enumerate(INVALID):
        assert f"tasks/{number}: {message}" in said


UNSUPPORTED = [
    ({"environment/docker-compose.yaml": "services: {}"}, "compose files"),
    ({"task.toml": "environment.gpus = 1"}, "GPUs"),
    ({"task.toml": "[[steps]]\nname = 'a'", "instruction.md": None}, "multi-step tasks"),
    ({"task.toml": "environment.tpu = {type = 'v4', topology = '2x2'}"}, "TPUs"),
    ({"task.toml": "environment.os = 'Windows'", "tests/test.sh": None}, "Windows"),
    ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "MCP servers"),
    ({"task.toml": "environment.skills_dir = '/skills'"}, "skills"),
    ({"task.toml": "environment.network_mode = 'allowlist'"}, "a network allowlist"),
    ({"task.toml": "agent.network_mode = 'no-network'"}, "a network that differs"),
    ({"task.toml": "[verifier.environment]\ngpus = 1"}, "GPUs"),
    ({"task.toml": "[verifier.environment]", "tests/docker-compose.yaml": ""}, "compose files (tests/"),
    ({"task.toml": "[[verifier.collect]]\ncommand = 'true'\nservice = 'db'"}, "other services"),
    ({"trajectory.json": "{}"}, "an earlier conversation"),
    ({"tests/.harborignore": "*.log"}, "ignore files"),
    ({"environment/Dockerfile": "FROM base\nUSER $NB_UID"}, "a USER that the base image names"),
]


def test_unsupported_features_are_refused_by_name_or_skipped_and_listed(tmp_path, capsys):
    write_task(tmp_path / "tasks/good", "environment = {gpus = 0, mcp_servers = []}")
    for number, (files, _) in enumerate(UNSUPPORTED):
        write_task(tmp_path / f"tasks/{number}", files=files)
    assert preprocess(tmp_path / "tasks", tmp_path) == (2, None)
    refusal = capsys.readouterr().err
    assert "--skip-unsupported" in refusal
    status, rows = preprocess(tmp_path / "tasks", tmp_path, "--skip-unsupported")
    assert (status, len(rows)) == (0, 1)
    listed = capsys.readouterr().out
    for number, (_, feature) in enumerate(UNSUPPORTED):
        assert all(f"tasks/{number}: not supported: {feature}" in text for text in (refusal, listed))


def test_a_wrong_tasks_dir(tmp_path, capsys):
    write_task(tmp_path / "outer/set/a")
    (tmp_path / "empty").mkdir()
    for name, message in (("none", "No such file"), ("empty", "no task folders"), ("outer", "holds tasks itself")):
        assert preprocess(tmp_path / name, tmp_path) == (2, None)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("instruction.md", "../secret", "leads out of"),
        ("tests/key", "../../secret", "leads out of"),
        ("environment/answer", "../solution/solve.sh", "leads out of"),
        ("tests/up", "..", "a folder that holds it"),
        ("environment/loop", "loop", "broken link"),
    ],
)
def test_links_reach_neither_the_host_nor_the_answer(tmp_path, name, target, message):
    (tmp_path / "secret").write_text("key")
    folder = write_task(tmp_path / "a", files={**DOCKERFILE, name: None})
    (folder / name).symlink_to(target)
    with pytest.raises(BadInput, match=message):
        row_of(folder)


def test_a_pipe_and_a_folder_past_the_limit(tmp_path):
    os.mkfifo(write_task(tmp_path / "a") / "tests/pipe")
    with pytest.raises(BadInput, match="a pipe"):
        row_of(tmp_path / "a")
    os.truncate(write_task(tmp_path / "b", files={"tests/big": ""}) / "tests/big", archive.MAX_BYTES + 1)
    with pytest.raises(archive.Unsupported, match="more than 64 MiB"):
        row_of(tmp_path / "b")


def packed(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            tar.addfile(member)
    return base64.b64encode(gzip.compress(buffer.getvalue())).decode()


FILE, LINK = tarfile.REGTYPE, tarfile.SYMTYPE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tests": "not base64"}, "metadata.tests: is not a packed folder"),
        ({"tests": packed(("other.sh", FILE))}, "has no test.sh"),
        ({"build": packed(("../Dockerfile", FILE))}, "out of place"),
        ({"build": packed(("a", LINK), ("a/b", FILE))}, "out of place"),
        ({"build": packed(("Dockerfile", LINK))}, "holds a link"),
        ({"files": packed(("a", tarfile.LNKTYPE))}, "not a file, a folder or a link"),
        ({"tests": None}, "has no tests"),
        ({"settings": "{"}, "metadata.settings"),
        ({"format_version": 2}, "metadata.format_version"),
    ],
)
def test_a_damaged_row_is_refused_before_the_run(tmp_path, change, message):
    row = row_of(write_task(tmp_path))
    task_of(row)["metadata"] |= change
    with pytest.raises(BadInput, match=message):
        resolve(row, "docker")


def test_an_archive_is_unpacked_once_however_often_its_row_is_read(tmp_path, monkeypatch):
    row, unpacked = row_of(write_task(tmp_path, files={"tests/unique": str(tmp_path), "solution/solve.sh": None})), []
    monkeypatch.setattr(metadata, "unpack", lambda text: unpacked.append(text) or archive.unpack(text))
    assert resolve(row) == resolve(row)
    assert len(unpacked) == 1


def test_templates_see_the_instruction_and_no_answer(tmp_path):
    row = row_of(write_task(tmp_path))
    assert resolve(row, prompt_template=[{"role": "user", "content": "{instruction}"}]).messages == row["prompt"]
    for field in ("tests", "solution", "settings"):
        with pytest.raises(BadInput, match="holds the answer"):
            resolve(row, prompt_template=[{"role": "user", "content": f"{{{field}}}"}])


@pytest.mark.parametrize(("provider", "builds"), [("docker", True), ("modal", True), ("local", False)])
def test_a_dockerfile_comes_before_the_configured_image_where_it_can_be_built(tmp_path, provider, builds):
    spec = resolve(row_of(write_task(tmp_path, files=DOCKERFILE)), sandbox={"provider": provider, "image": "a"}).sandbox
    assert (spec.image, list(spec.build or ())) == ((None, ["Dockerfile"]) if builds else ("a", []))


def test_local_refuses_another_user(tmp_path):
    assert resolve(row_of(write_task(tmp_path, "agent.user = 'root'\nverifier.user = 0")))
    with pytest.raises(BadInput, match=r"user 'ann'.*sandbox.provider=docker"):
        resolve(row_of(write_task(tmp_path, "verifier.user = 'ann'")))


def test_a_dockerfile_that_docker_would_refuse_is_named_with_its_line(tmp_path):
    with pytest.raises(BadInput, match=r"environment/Dockerfile is not valid.*line 2"):
        row_of(write_task(tmp_path, files={"environment/Dockerfile": "FROM a\nENV NO_VALUE"}))


def test_the_start_of_a_dockerfile():
    text = """FROM --platform=linux/amd64 base AS first
    ARG NAME=ann
    ENV HOME_DIR /home/$NAME
    workdir ${HOME_DIR}
    FROM other
    USER nobody
    FROM first
    USER ${NAME}:staff
    WORKDIR src
    RUN echo \\
    # a comment
      USER one
    COPY <<EOF /query.sql
    FROM people\nEOF
    ENTRYPOINT ["/start", "$NAME"]"""
    assert read_startup(text) == Startup(workdir="/home/ann/src", user="ann", entrypoint=("/start", "$NAME"))
    assert read_startup("FROM a\nUSER b\nFROM c\nENTRYPOINT go on") == Startup(entrypoint=("/bin/sh", "-c", "go on"))
