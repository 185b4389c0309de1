"""`uni-agent serve`, over real HTTP."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.support.parts import UNI_AGENT
from tests.support.runs import SUBMIT, Workspace, command_row, processes_naming, replay, wait_for
from uni_agent.scripted import ScriptedModel

KEY = "an-admin-key"


class Client:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().split()[-1]

    def __call__(self, method, path, body=None, key=KEY):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"}, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return response.status, text if path == "/metrics" else json.loads(text)


@contextlib.contextmanager
def serving(folder, *flags):
    space = Workspace(folder, env={"UNI_AGENT_ADMIN_KEY": KEY})
    with ScriptedModel(replay("touch done", SUBMIT)) as model:
        words = [
            "serve",
            "--task-config",
            space.config,
            "--base-url",
            model.base_url,
            "--port",
            0,
            "--log-dir",
            space.log_dir,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*UNI_AGENT, *map(str, [*words, *flags])], env=space.env, **pipes)
        try:
            yield Client(process)
        finally:
            process.terminate()
            assert space.finish(process).status == 0
    assert not list(space.sandboxes.glob("*"))


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("serve"), "--max-body-mb", 1, "--price-input", 1, "--price-output", 2
    ) as client:
        yield client


def test_a_rollout_is_asked_for_once_read_and_forgotten(call):
    for _ in range(2):
        assert call("POST", "/rollouts", {"row": command_row("a"), "id": "one"}) == (200, {"id": "one"})
    status, done = call("GET", "/rollouts/one?wait=200")
    assert (status, done["status"], done["outcome"], done["reward"]) == (200, "done", "resolved", 1)
    assert len(done["messages"]) == 4 and len(done["tools"]) == 3 and done["trajectories"] == []
    assert done["record"]["usage"]["cost"] > 0
    assert call("GET", "/rollouts/one") == (200, done)
    assert 'uni_agent_rollouts_total{outcome="resolved"} 1.0' in call("GET", "/metrics")[1]
    assert [call("DELETE", "/rollouts/one")[0], call("GET", "/rollouts/one")[0]] == [200, 404]


def test_only_health_needs_no_key(call):
    assert call("GET", "/health", key="")[0] == 200
    routes = [("POST", "/rollouts"), ("GET", "/rollouts/x"), ("POST", "/pause"), ("GET", "/metrics")]
    assert [call(*route, key="wrong")[0] for route in routes] == [401] * 4


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"{", 400, "not valid JSON"),
        ([], 400, "row: is missing"),
        ({"row": command_row("a", verify="")}, 400, "metadata.verify"),
        ({"row": command_row("a", task={"agent": {"name": "os:system"}})}, 400, "a row may not set this"),
        ({"row": command_row("a"), "id": "../x"}, 400, "id: must be"),
        ({"row": command_row("a"), "sampling": {"top_p": 7}}, 400, "sampling.top_p"),
        ({"row": command_row("a"), "samplng": {}}, 400, "Did you mean 'sampling'"),
        ({"row": command_row("a", prompt="x" * 1_000_001)}, 413, "--max-body-mb"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(call, body, status, said):
    answer = call("POST", "/rollouts", body)
    assert answer[0] == status and said in answer[1]["error"]["message"]


def test_a_pause_lasts_until_resume(call):
    assert [call("POST", "/pause") for _ in range(2)] == [(200, {"paused": True})] * 2
    path = "/rollouts/" + call("POST", "/rollouts", {"row": command_row("a")})[1]["id"]
    assert call("GET", f"{path}?wait=1") == (200, {"status": "running"})
    assert call("POST", "/resume")[0] == 200 and call("GET", f"{path}?wait=200")[1]["outcome"] == "resolved"


def test_the_limits_hold_and_deleting_or_sigterm_stops_sandboxes(tmp_path):
    def post(name, **metadata):
        return call("POST", "/rollouts", {"row": command_row(name, **metadata), "id": name})[0]

    with serving(tmp_path, "--concurrency", 1, "--max-queued", 1, "--max-results", 1) as call:
        assert [post("stuck", setup="sleep 765431"), post("queued"), post("too-many")] == [200, 200, 429]
        wait_for(lambda: processes_naming("sleep\x00765431"))
        assert call("DELETE", "/rollouts/stuck")[0] == 200
        wait_for(lambda: 'outcome="resolved"} 1.0' in call("GET", "/metrics")[1])
        assert not processes_naming("sleep\x00765431") and post("while-unread") == 429
        assert call("GET", "/rollouts/queued")[1]["outcome"] == "resolved"
        assert post("last", setup="sleep 765432") == 200 and call("GET", "/rollouts/queued")[0] == 404
        wait_for(lambda: processes_naming("sleep\x00765432"))
    wait_for(lambda: not processes_naming("sleep\x00765432"))
