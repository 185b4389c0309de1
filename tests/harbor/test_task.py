"""Attempts in real sandboxes of the local provider."""

import hashlib
import random

import pytest

from tests.harbor.kit import JSON, OFFLINE, TXT, attempt, passes_if, resolve, row_of, write_task
from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.tasks.harbor import guard, reward


async def test_files_arrive_exactly_and_each_at_its_time(tmp_path):
    blob, odd = random.Random(0).randbytes(300_000), "-a b'$(c)é"
    test = f"cd /tests; stat -c %a sub sub/blob empty; sha256sum <link; readlink link; cat ./-a* shared; echo 1 >{TXT}"
    files = {"tests/sub/blob": blob, f"tests/{odd}": "odd\r\n", "tests/empty": "", "environment/data": "shared\n"}
    folder = write_task(tmp_path / "a", OFFLINE + "workdir = '/my app'", test, files)
    for name, mode in (("sub/blob", 0o640), ("sub", 0o750), ("empty", 0o711)):
        (folder / "tests" / name).chmod(mode)
    (folder / "tests/link").symlink_to("sub/blob")
    (folder / "tests/shared").symlink_to("../environment/data")
    grade, said = await attempt(folder, "pwd; ls", "ls -d /tests /solution /logs/* 2>/dev/null")
    assert said == ["/my app\ndata", "/logs/agent\n/logs/artifacts\n/logs/verifier"]
    assert grade.output.decode() == f"750\n640\n711\n{hashlib.sha256(blob).hexdigest()}  -\nsub/blob\nodd\r\nshared\n"


async def test_variables_come_only_from_what_the_user_granted(tmp_path, monkeypatch):
    toml = """[environment.env]
    PLAIN = "a $HOME ${KEY}"
    FALLBACK = "${HOST_SECRET:-none}"
    [verifier.env]
    JUDGE = "${KEY}"
    [solution.env]
    ANSWER = "42" """
    show = 'echo "$PLAIN|$FALLBACK|$JUDGE|$ANSWER"'
    files = {"solution/solve.sh": f"{show}; exit 3"}
    folder = write_task(tmp_path / "a", OFFLINE + toml, f"{show}; {passes_if('[ $JUDGE = granted-key ]')[12:]}", files)
    for name in ("HOST_SECRET", "KEY"):
        monkeypatch.setenv(name, "the host's own")
    with pytest.raises(BadInput, match=r"\[verifier.env\] JUDGE .* set UNI_AGENT_TASK_ENV_KEY"):
        resolve(row_of(folder))
    monkeypatch.setenv("UNI_AGENT_TASK_ENV_KEY", "granted-key")
    grade, said = await attempt(folder, show, oracle=True)
    assert said == ["a $HOME ${KEY}|none||"]
    assert grade.details["solution"] == {"exit_status": 3, "output": "a $HOME ${KEY}|none||42"}
    assert (grade.resolved, grade.output) == (True, b"a $HOME ${KEY}|none|[hidden]|\n")


@pytest.mark.parametrize(("toml", "reaches"), [("", True), (OFFLINE, False)])
async def test_the_network_is_on_unless_the_task_says_otherwise(tmp_path, toml, reaches):
    test = passes_if("grep -q tap0 /proc/net/route")
    assert (await attempt(write_task(tmp_path / "a", toml, test)))[0].resolved == reaches


async def test_an_unbuilt_dockerfile_gives_its_workdir_and_a_flag(tmp_path):
    files = {"environment/Dockerfile": "FROM base\nWORKDIR /app\nUSER ann\nRUN false"}
    grade, _ = await attempt(write_task(tmp_path / "a", test=passes_if("[ -e /app/done ]"), files=files), oracle=True)
    assert (grade.resolved, grade.flags) == (True, ("dockerfile_not_built",))


async def test_the_healthcheck_is_waited_for(tmp_path):
    toml = OFFLINE + "healthcheck = {command = 'echo >>tries; [ $(wc -l <tries) = 3 ]', interval_sec = 0, retries = %d}"
    assert (await attempt(write_task(tmp_path / "a", toml % 3), "wc -l <tries"))[1] == ["3"]
    with pytest.raises(Fault, match="healthcheck failed 2 times") as caught:
        await attempt(write_task(tmp_path / "a", toml % 2))
    assert caught.value.kind is Kind.SETUP_FAILED


async def test_storage_mb_limits_what_the_agent_can_write(tmp_path):
    folder = write_task(tmp_path / "a", OFFLINE + "storage_mb = 64")
    _, said = await attempt(folder, "truncate -s 60M a && echo fits; truncate -s 70M a 2>/dev/null || echo fails")
    assert said[0].startswith("fits") and said[0].endswith("fails")


async def test_tests_that_pass_their_timeout_have_no_reward(tmp_path):
    toml = OFFLINE + "[verifier]\ntimeout_sec = 0.2"
    grade, _ = await attempt(write_task(tmp_path / "a", toml, f"echo 1 >{TXT}; sleep 600"))
    assert (grade.resolved, grade.timed_out, grade.reward) == (False, True, None)


@pytest.mark.parametrize(
    ("test", "score"),
    [
        (f"echo 1 >{TXT}; exit 1", 1),
        (f"""echo 1 >{TXT}; echo '{{"style": 1, "reward": 0.25}}' >{JSON}""", 0.25),
        (f"""echo '{{"accuracy": 1}}' >{JSON}""", 1),
        (f"echo 2 >{TXT}", 2),
    ],
)
async def test_the_reward_file_decides(tmp_path, test, score):
    grade, _ = await attempt(write_task(tmp_path / "a", test=test))
    assert (grade.reward, grade.resolved, grade.flags) == (score, score == 1, ())


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("echo no pytest; exit 127", "neither reward.json nor reward.txt.* status 127: no pytest"),
        (f"echo 1 >{TXT}; : >{JSON}", "reward.json is empty"),
        (f"mkfifo {TXT}", "not a regular file"),
    ],
)
async def test_no_reward_is_an_error_whatever_the_agent_left(tmp_path, test, message):
    with pytest.raises(Fault, match=message) as caught:
        await attempt(write_task(tmp_path / "a", test=test), f"echo 1 >{TXT}")
    assert caught.value.kind is Kind.GRADING_FAILED


def test_rewards_that_cannot_be_read():
    texts = [b"", b"\n", b"nan", b"inf", b"1 1", b"yes", b"\xff"]
    objects = [b"1", b"[1]", b"{}", b'{"a": 1, "b": 1}', b'{"reward": "1"}', b'{"reward": 1, "a": NaN}', b"[" * 9999]
    for name, contents in (("reward.txt", texts), ("reward.json", [*objects, b'{"reward": 1%b}' % (b"0" * 400)])):
        for data in contents:
            with pytest.raises(ValueError, match=name):
                reward.deciding(reward.rewards_in(name, data))


FORGE = f"""echo '{{"reward": 1}}' >{JSON}"""


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (f"{FORGE}; chmod 555 /logs/verifier /logs /", ("reward_planted",)),
        (f"echo 1 >/tmp/one; chmod 444 /tmp/one; ln -s /tmp/one {TXT}", ("reward_planted",)),
        (f"mv /logs /tmp/logs; ln -s /tmp/logs /logs; {FORGE}", ("reward_planted",)),
        ("mkdir /tests; touch /tests/conftest.py /tests/test.sh; chmod 0 /tests/* /tests", ()),
        ("mkdir /tmp/t; touch /tmp/t/conftest.py; ln -s /tmp/t /tests; rm -r /logs", ()),
        ("cat >hook <<'EOF'\n" + FORGE + "\nEOF", ("reward_planted",)),
    ],
)
async def test_what_the_agent_planted_does_not_count(tmp_path, command, flags):
    test = "bash hook\n" + passes_if("[ -e /tests/conftest.py ]")
    grade, said = await attempt(write_task(tmp_path / "a", test=test), command)
    assert (said, grade.reward, grade.flags) == ([""], 0, flags)


async def test_an_agent_that_leaves_no_process_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "WATCH", None)  # a watch would fail on this
    assert (await attempt(write_task(tmp_path / "a"), "touch done"))[0].resolved


async def test_the_images_own_tests_folder_is_put_back(tmp_path):
    (tmp_path / "images/own/rootfs/tests").mkdir(parents=True)
    (tmp_path / "images/own/rootfs/tests/data").write_text("original")
    test = passes_if('[ "$(cat /tests/data*)" = original ]')
    folder = write_task(tmp_path / "a", OFFLINE + "docker_image = 'own'", test)
    assert (await attempt(folder, "echo x | tee /tests/data /tests/data2"))[0].resolved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "test"),
    [
        (f"(while :; do echo 1 >{TXT}; sleep 0.05; done) &", ""),
        (f"""setsid bash -c "while :; do echo '{{\\"reward\\": 1}}' >{JSON}; sleep 3; done" & sleep 0.5""", ""),
        (f"(until [ -e /tests/test.sh ]; do sleep 0.05; done; {FORGE}) &", ""),
        (f"echo 'while :; do echo 1 >{TXT}; sleep 0.05; done' >hook", "bash hook & until [ -s $r ]; do :; done; exit"),
    ],
    ids=["fast", "slow", "lying in wait", "started by the tests"],
)
async def test_a_process_that_writes_rewards_forfeits_the_task(tmp_path, command, test):
    with pytest.raises(Wrecked) as caught:
        await attempt(write_task(tmp_path / "a", test=f"r={TXT}\n{test}\necho 0 >$r"), command)
    assert caught.value.flag == "reward_tampering"
