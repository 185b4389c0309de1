"""`uni-agent shell`."""

import os
import pty
import select
import subprocess

import pytest

from tests.after_a_run.kit import uni_agent
from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace, command_row

pytestmark = pytest.mark.slow

PATCH = "--- a/note\n+++ b/note\n@@ -1 +1 @@\n-before\n+after\n"


@pytest.fixture
def space(tmp_path):
    space = Workspace(tmp_path, [command_row("a", setup="echo before >note"), command_row("b", setup="exit 3")])
    space.shell = ["shell", "--data-path", space.data, "--task-config", space.config, "--instance-ids"]
    yield space
    assert not list(space.sandboxes.glob("*"))


def test_a_command_runs_in_the_prepared_sandbox_with_or_without_a_patch(space, tmp_path):
    (patch := tmp_path / "patch.diff").write_text(PATCH)
    assert uni_agent(space, *space.shell, "a", "--", "sh", "-c", "cat note; exit 7", status=7) == "before\n"
    assert uni_agent(space, *space.shell, "a", "--patch", patch, "--", "cat", "note") == "after\n"
    assert uni_agent(space, *space.shell, "a", input="pwd\n") == "/testbed\n"
    patch.write_text(PATCH.replace("before", "other"))
    assert "does not apply" in uni_agent(space, *space.shell, "a", "--patch", patch, "--", "true", status=2)


def test_a_sandbox_that_fails_and_an_unclear_row_are_named(space):
    assert "`setup` exited with status 3" in uni_agent(space, *space.shell, "b", "--", "true", status=125)
    assert "exactly one row" in uni_agent(space, *space.shell, "a,b", "--", "true", status=2)


def test_on_a_terminal_it_is_interactive(space):
    ours, theirs = pty.openpty()
    command = ["env", "--ignore-signal=INT", *UNI_AGENT, *map(str, space.shell), "a"]  # as in a background job
    process = subprocess.Popen(command, env=space.env, stdin=theirs, stdout=theirs)

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], f"{text} did not come after {seen}"
            seen += os.read(ours, 4096)

    try:
        expect(b"# ")
        os.write(ours, b"yes | true; echo status ${PIPESTATUS[0]}\r")
        expect(b"status 141")
        os.write(ours, b"test -t 0 && cat note -\r")  # one program prints and waits, so Ctrl-C cannot fall between two
        expect(b"before")
        os.write(ours, b"\x03")
        expect(b"# ")
        os.write(ours, b"exit 5\r")
        assert process.wait(120) == 5
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
