import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pyarrow.parquet
import pytest

from tests.support.parts import shared
from tests.swe_bench.kit import preprocess, small_row, verified
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.preprocess import FILE_NAME, main


def written(folder):
    return pyarrow.parquet.read_table(folder / FILE_NAME).to_pylist()


def task_of(row):
    return row["extra_info"]["tools_kwargs"]["task"]


def lines(*rows):
    return "".join(json.dumps(row) + "\r\n" for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["verified.parquet", "verified_v5.parquet"])
def test_all_500_rows_in_classic_and_5_x_columns(tmp_path, name):
    done = preprocess("--local-save-dir", tmp_path / "new", "--dataset", shared(f"swe-bench/{name}"))
    assert done.returncode == 0, done.stderr
    assert "500 rows" in done.stdout
    assert "100%" in done.stderr
    for source, row in zip(verified(name), written(tmp_path / "new"), strict=True):
        task = task_of(row)
        ours, theirs = map(SweBenchMetadata.model_validate, (task["metadata"], source))
        assert ours.model_dump().items() <= theirs.model_dump().items()
        assert task["sandbox"] == {"image": f"swebench/sweb.eval.x86_64.{ours.instance_id.replace('__', '_1776_')}"}
        assert source["problem_statement"] in row["prompt"][0]["content"]


def test_json_lines_as_people_save_them(tmp_path):
    script = ": '>>>>> Start Test Output'\nt\n: '>>>>> End Test Output'"
    rows = small_row(instance_id="A__b-1"), small_row(eval_script=script, image="mine:latest", patch=None), {}
    (tmp_path / "rows.jsonl").write_text(lines(*rows), encoding="utf-16")
    assert (
        main(["--local-save-dir", str(tmp_path), "--dataset", str(tmp_path / "rows.jsonl"), "--max-instances=2"]) == 0
    )
    first, second = written(tmp_path)
    (message,) = first["prompt"]
    assert message["role"] == "user"
    assert "/testbed" in message["content"]
    assert "The answer is {wrong}." in message["content"]
    assert [task_of(row)["sandbox"]["image"] for row in (first, second)] == [
        "swebench/sweb.eval.x86_64.a_1776_b-1",
        "mine",
    ]
    assert task_of(second)["metadata"]["eval_script"] == script


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "rows.jsonl"),
        ("", "no rows"),
        (lines(small_row()) + "{broken", "line 2"),
        (lines(small_row(), small_row(test_patch=None)), "line 2: test_patch: is missing"),
        (lines(small_row(problem_statement=" ")), "Left out 1 row: an empty problem statement"),
        (lines(small_row(), small_row()), "line 2: instance_id 'small' is also that of"),
        (lines({"extra_info": {}}), "already preprocessed"),
    ],
)
def test_a_bad_source_exits_2_and_leaves_the_old_file(tmp_path, capsys, text, message):
    (tmp_path / FILE_NAME).write_text("old")
    if text is not None:
        (tmp_path / "rows.jsonl").write_text(text)
    assert main(["--local-save-dir", str(tmp_path), "--dataset", str(tmp_path / "rows.jsonl")]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / FILE_NAME).read_text() == "old"


def test_a_folder_that_cannot_be_written_exits_2_and_leaves_no_draft(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(lines(small_row()))
    (tmp_path / FILE_NAME).mkdir()
    assert main(["--local-save-dir", str(tmp_path), "--dataset", str(tmp_path / "rows.jsonl")]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["rows.jsonl", FILE_NAME]


def test_the_source_is_never_overwritten(tmp_path, capsys):
    (tmp_path / FILE_NAME).write_text(lines(small_row()))
    with pytest.raises(SystemExit, match="2"):
        main(["--local-save-dir", str(tmp_path), "--dataset", str(tmp_path / FILE_NAME)])
    assert "would be overwritten" in capsys.readouterr().err


def test_it_does_not_import_the_runner():
    code = "import sys, uni_agent.tasks.swe_bench.preprocess; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"uni_agent.batch", "aiohttp", "ray", "huggingface_hub"} & set(modules)


class Hub(http.server.BaseHTTPRequestHandler):
    """Hugging Face's routes for one data set, as the real client uses them."""

    def do_GET(self):
        data, commit, name = self.server.parquet, "c" * 40, "data/test-00000-of-00001.parquet"
        path = self.path.partition("?")[0]
        status, body = 200, data
        if "/princeton-nlp/SWE-bench_Verified" not in path:
            status, body = 404, b"{}"
        elif "/tree/" in path:
            body = json.dumps([{"type": "file", "path": name, "size": len(data), "oid": commit}]).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "x", "sha": commit, "siblings": [{"rfilename": name}]}).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        for header in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.mark.slow
def test_the_default_data_set_comes_from_the_hub_then_from_the_cache_else_exits_2(tmp_path):
    def run(port, cache, *arguments):
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path / cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        return preprocess("--local-save-dir", tmp_path, "--max-instances", 3, *arguments, env=env)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.parquet = shared("swe-bench/verified.parquet").read_bytes()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        done, unknown = run(hub.server_port, "warm"), run(hub.server_port, "warm", "--dataset", "nobody/nothing")
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    assert [row["data_source"] for row in written(tmp_path)] == ["princeton-nlp/SWE-bench_Verified"] * 3
    assert (unknown.returncode, "neither a file nor" in unknown.stderr) == (2, True), unknown.stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cached, offline = (run(closed.getsockname()[1], cache) for cache in ("warm", "cold"))
    assert cached.returncode == 0, cached.stderr
    assert offline.returncode == 2
    assert "cannot download" in offline.stderr
    assert "Traceback" not in offline.stderr
