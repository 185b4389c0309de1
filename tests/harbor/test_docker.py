"""Builds and users, on a real podman."""

import pytest

from tests.harbor.kit import CONFIG, OFFLINE, SAMPLES, TXT, attempt, passes_if, preprocess, write_task
from tests.support.podman import DEBIAN
from tests.support.runs import Workspace
from uni_agent.errors import Wrecked

pytestmark = pytest.mark.slow


def test_oracle_resolves_all_samples_and_nop_none(tmp_path, docker):
    space = Workspace(tmp_path, preprocess(SAMPLES, tmp_path)[1])
    for agent, outcome in (("oracle", "resolved"), ("nop", "wrong_answer")):
        done = space.run("--task-config", CONFIG, "--set", f"agent.name={agent}")
        assert (done.status, done.outcomes) == (0, [outcome] * 3)
        assert not any(rollout["flags"] for rollout in done.result["rollouts"])
    assert not docker.containers()


async def test_a_dockerfile_is_built_once_with_its_files_user_and_entry_point(tmp_path, docker):
    dockerfile = f"""FROM {DEBIAN}
    COPY . /app
    RUN echo ann:x:1000:1000::/app:/bin/bash >>/etc/passwd && cat /proc/sys/kernel/random/uuid >/built
    RUN chown ann /app
    WORKDIR /app
    USER ann
    ENTRYPOINT ["/app/start"]"""
    files = {"environment/Dockerfile": dockerfile, "environment/start": '#!/bin/sh\nid -un >started; exec "$@"\n'}
    toml = OFFLINE + "healthcheck = {command = '[ -s started ]', interval_sec = 0.1, retries = 600}"
    folder = write_task(tmp_path / "a", toml, passes_if("[ $(id -un) = ann -a -O done ]"), files)
    (folder / "environment/start").chmod(0o705)
    (folder / "environment/empty").mkdir()
    (folder / "environment/link").symlink_to("start")
    look = "id -un; cat started; stat -c %a start; ls -d empty; cmp link start"
    grade, (built, seen) = await attempt(folder, "cat /built", look, provider="docker", oracle=True)
    assert (grade.resolved, seen.split()) == (True, ["ann", "ann", "705", "empty"])
    assert (await attempt(folder, "cat /built", provider="docker"))[1] == [built]


async def test_an_agent_of_another_user_cannot_write_the_reward(tmp_path, docker):
    toml = OFFLINE + f"docker_image = '{DEBIAN}'\nworkdir = '/new'\n[agent]\nuser = 'nobody'\n[verifier]\nuser = 1234"
    test = f"id -u; cat who; touch /tmp/go; until [ -e /tmp/tried ]; do sleep 0.05; done; [ -e {TXT} ] || echo 0 >{TXT}"
    wait = f"(until [ -e /tmp/go ]; do sleep 0.05; done; echo 1 >{TXT}; touch /tmp/tried) &"
    grade, _ = await attempt(write_task(tmp_path / "a", toml, test), "id -un >who", wait, provider="docker")
    assert (grade.reward, grade.output) == (0, b"1234\nnobody\n")


async def test_a_process_of_root_that_writes_rewards_forfeits_the_task(tmp_path, docker):
    with pytest.raises(Wrecked) as caught:
        await attempt(write_task(tmp_path / "a"), f"while :; do echo 1 >{TXT}; sleep 0.1; done &", provider="docker")
    assert caught.value.flag == "reward_tampering"


def test_a_failed_build_or_a_missing_user_is_an_error(tmp_path, docker):
    write_task(tmp_path / "tasks/a", files={"environment/Dockerfile": f"FROM {DEBIAN}\nRUN false"})
    write_task(tmp_path / "tasks/b", OFFLINE + "[verifier]\nuser = 'ann'")
    config = {"name": "harbor", "sandbox": {"provider": "docker"}, "agent": {"name": "oracle"}}
    done = Workspace(tmp_path, preprocess(tmp_path / "tasks", tmp_path)[1], config).run()
    assert (done.status, done.outcomes) == (1, ["error", "error"])
    first, second = (str(rollout["error"]) for rollout in done.result["rollouts"])
    assert "does not build" in first
    assert "user ann" in second


async def test_an_agent_of_another_user_cannot_read_the_tests(tmp_path, docker):
    toml = OFFLINE + f"docker_image = '{DEBIAN}'\nworkdir = '/new'\n[agent]\nuser = 'nobody'"
    test = "touch /tmp/go; until [ -e /tmp/tried ]; do sleep 0.05; done\n" + passes_if("cmp answer /tests/expected")
    wait = "(until [ -e /tmp/go ]; do sleep 0.05; done; cp /tests/expected answer; touch /tmp/tried) &"
    grade, _ = await attempt(write_task(tmp_path / "a", toml, test, {"tests/expected": "42"}), wait, provider="docker")
    assert grade.reward == 0
