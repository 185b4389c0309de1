import http.client
import json
import os
import threading

import pytest

from tests.reading.journals import START, command, put, write_run
from uni_agent.results.claim import Claim
from uni_agent.viewer.server import Viewer


@pytest.fixture
def logs(tmp_path):
    write_run(tmp_path / "logs", "r", {"a": "R", "b": "E", "c": "."})
    put(tmp_path / "logs", "r", "a", "task.log", b"<script>0123456789")
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/task.log").write_text("outside")
    return tmp_path / "logs"


@pytest.fixture
def viewer(logs):
    with Viewer(logs) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def get(viewer):
    def request(path, method="GET", prefix=f"/{viewer.token}", **headers):
        connection = http.client.HTTPConnection(*viewer.server_address, timeout=60)
        connection.request(method, prefix + path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        response.json = json.loads(response.text) if response.headers["Content-Type"] == "application/json" else None
        connection.close()
        return response

    return request


@pytest.mark.parametrize("path", ["/", "/static/app.js", "/api/runs", "/api/run/r", "/files/r@a.0/task.log"])
def test_nothing_is_served_without_the_token_of_the_printed_link(viewer, logs, get, path):
    assert get(path).status == 200
    with Viewer(logs) as another:
        for prefix in ("", "/", f"/{viewer.token[:-1]}", f"/{another.token}", "/%C3%A9"):
            refused = get(path, prefix=prefix)
            assert (refused.status, viewer.token in refused.text) == (401, False)


def test_it_listens_on_loopback_and_only_reads(viewer, get):
    assert viewer.server_address[0] == "127.0.0.1"
    assert get("/").status == 200
    assert get("/api/runs", "POST").status == 501


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1234", 200), ("[::1]", 200), ("rebound.invalid", 403), ("localhost.rebound.invalid", 403), ("", 403)],
)
def test_the_host_header_is_checked(get, host, status):
    assert get("/api/runs", Host=host).status == status


def test_files_are_plain_text_under_a_strict_policy(get):
    response = get("/files/r@a.0/task.log")
    assert response.text == "<script>0123456789"
    assert response.headers["Content-Type"].startswith("text/plain")
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    policy = get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    parts = [
        get(f"/files/r@a.0/task.log?{query}").text
        for query in ("first=3", "from=15&first=9", "from=0", "from=99", "first=0")
    ]
    assert parts == ["<sc", "789", response.text, "", ""]


@pytest.mark.parametrize(
    "path",
    [
        "/files/r@a.0/../../secret/task.log",
        "/files/r@a.0/..%2f..%2fsecret/task.log",
        "/files/r@a.0/%2e%2e/%2e%2e/secret/task.log",
        "/files/r@a.0/link",
        "/files/r@b.0/task.log",
        "/files/r@a.0/pipe",
        "/files/r@a.0/loop",
        "/files/r@a.0/a%00b",
        "/files/r@a.0/task.log?first=-1",
        "/files/r@a.0/" + "x" * 300,
        "/files/r.json",
        "/static/../server.py",
        "/static/..%2fserver.py",
        "/api/run/..%2fsecret%2fs",
        "/api/run/s",
        "/api/rollout/r/..%2fsecret",
        "/api/compare/r/s",
    ],
    ids=lambda path: path[:50],
)
def test_nothing_outside_the_log_folder_is_served(logs, get, path):
    secret = logs.parent / "secret"
    write_run(secret, "s", {"outside": "R"})
    (logs / "s.journal.jsonl").symlink_to(secret / "s.journal.jsonl")
    (logs / "r@a.0/link").symlink_to(secret / "task.log")
    (logs / "r@a.0/loop").symlink_to("loop")
    (logs / "r@b.0").symlink_to(secret)
    os.mkfifo(logs / "r@a.0/pipe")
    response = get(path)
    assert response.status == 404
    assert "outside" not in response.text
    assert list(get("/api/rollout/r/r@a.0").json["files"]) == ["task.log"]
    assert get("/api/rollout/r/r@b.0").json["files"] == {}
    assert [run["run_id"] for run in get("/api/runs").json["runs"]] == ["r"]


def test_an_unchanged_answer_is_not_sent_again(get):
    for path in ("/api/runs", "/api/run/r", "/api/rollout/r/r@a.0", "/api/compare/r/r"):
        assert get(f"{path}?known={get(path).json['version']}").text == "null"


def outcomes(get):
    run = get("/api/run/r").json
    return [row[run["columns"].index("outcome")] for row in run["rows"]]


def test_a_run_that_is_removed_and_made_again_is_read_afresh(logs, get):
    assert outcomes(get) == ["resolved", "error", "pending"]
    (logs / "r.journal.jsonl").unlink()
    write_run(logs, "r", {"a": "W", "b": "W", "c": "W", "d": "T"})
    assert outcomes(get) == ["wrong_answer"] * 3 + ["timeout"]


def test_running_means_begun_by_the_launch_that_is_live(logs, get):
    os.utime(put(logs, "r", "c", "task.log", b""), (START + 70,) * 2)
    os.utime(put(logs, "r", "b", "task.log", b""), (START + 60,) * 2)
    assert outcomes(get) == ["resolved", "error", "pending"]
    with Claim(logs, "r"):
        assert outcomes(get) == ["resolved", "error", "running"]
        start = json.loads((logs / "r.journal.jsonl").read_text().splitlines()[0])
        with open(logs / "r.journal.jsonl", "a") as journal:
            print(json.dumps({**start, "time": START + 100}), file=journal)
        assert outcomes(get) == ["resolved", "error", "pending"]
        os.utime(logs / "r@b.0/task.log", (START + 101,) * 2)
        assert outcomes(get) == ["resolved", "running", "pending"]


def test_a_page_is_sent_only_the_rows_that_changed_since_its_version(logs, get):
    def since(answer):
        fresh = get(f"/api/run/r?known={answer['version']}").json
        return fresh, fresh["partial"], [(row[1], row[4]) for row in fresh["rows"]]

    def append(entry):
        with open(logs / "r.journal.jsonl", "a") as journal:
            print(json.dumps(entry), file=journal)

    start, _, error, *_ = map(json.loads, (logs / "r.journal.jsonl").read_text().splitlines())
    first = get("/api/run/r").json
    append({**error, "outcome": "timeout"})
    second, *sent = since(first)
    assert sent == [True, [("b", "timeout")]]
    os.utime(put(logs, "r", "c", "task.log", b""), (START + 70,) * 2)
    with Claim(logs, "r"):
        third, *sent = since(second)
        assert sent == [True, [("c", "running")]]
        assert since(first)[1:] == (True, [("b", "timeout"), ("c", "running")])  # a second tab
    assert since(third)[1:] == (True, [("c", "pending")])
    assert since({"version": "of-an-earlier-viewer"})[1:] == (
        False,
        [("a", "resolved"), ("b", "timeout"), ("c", "pending")],
    )
    append({**start, "n": 2})
    larger, partial, _ = since(third)
    assert (partial, len(larger["rows"])) == (False, 6)


def test_a_search_stops_when_its_time_is_up_and_says_where_to_go_on(logs, get, monkeypatch):
    monkeypatch.setattr("uni_agent.viewer.search.SECONDS_PER_REQUEST", 0)
    put(logs, "r", "b", "trajectory.json", b'{"steps": [{"message": "a message, a MESSAGE"}]}')
    assert get("/api/search/r?text=message").json == {"matches": [], "unread": 0, "searched": 1, "total": 3}
    match = {"log_id": "r@b.0", "count": 2, "excerpt": ["a ", "message", ", a MESSAGE"]}
    assert get("/api/search/r?text=message&start=1").json["matches"] == [match]
    assert get("/api/search/r?text=steps&start=1").json["matches"] == []
    for query in ("text=", "text=a&start=-1", "text=" + "a" * 1001):
        assert get(f"/api/search/r?{query}").status == 404


def test_bad_flags(viewer, logs, capsys):
    def refusal(*words):
        return command(capsys, "view", "--log-dir", logs, *words, status=2).err

    assert "already in use" in refusal("--port", viewer.server_address[1])
    assert "from 0 to 65535" in refusal("--port", 70000)
    assert "cannot name a file" in refusal("--run-id", "../x")
    assert "is not a folder" in refusal("--log-dir", logs / "r.json")
