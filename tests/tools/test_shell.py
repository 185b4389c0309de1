import asyncio
import os
import signal

import pytest

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox.shell import Shell


@pytest.fixture
async def sh(sandbox):
    shell = Shell(sandbox, {"GIVEN": "a 'b'"})

    async def run(command, timeout=60):
        return await shell.run(command, timeout=timeout, limit=10_000)

    await run("cd /tmp; plain=1; export shown=2; declare -A map=([k]='v w'); greet() { echo \"hi $1\"; }")
    yield run
    await shell.close()


async def assert_state_is_kept(sh):
    done = await sh('echo $PWD $plain $(printenv shown) "${map[k]}" $GIVEN; greet you')
    assert (done.output, done.status) == (b"/tmp 1 2 v w a 'b'\nhi you\n", 0)


async def test_status_and_both_streams_in_order(sh):
    done = await sh("echo a; echo b >&2; printf c; (exit 7)")
    assert (done.output, done.status) == (b"a\nb\nc", 7)
    await assert_state_is_kept(sh)


@pytest.mark.parametrize(
    "rest",
    [
        "sleep 999; echo after",
        "while :; do :; done; echo after",
        "for i in 1 2 3; do sleep 999; echo after; done",
        "f() { sleep 999 | cat; echo after; }; f; echo after",
        "bash -c 'trap \"\" INT TERM; sleep 999'; echo after",
        "x=$(sleep 999); echo after",
        "sleep 999 & wait; echo after",
        "mkfifo p; read x <>p; echo after",
    ],
)
async def test_timeout_keeps_output_and_state(sh, sandbox, rest):
    await sh("sleep 777 &")
    done = await sh(f"echo x; {rest}", timeout=0.4)
    assert done.timed_out and not done.state_lost
    assert done.output.startswith(b"x\n") and b"\nafter" not in done.output
    await assert_state_is_kept(sh)
    running = (await sandbox.exec("cat /proc/[0-9]*/cmdline")).output
    assert b"sleep\x00777" in running and b"sleep\x00999" not in running


@pytest.mark.slow
async def test_a_shell_that_cannot_be_interrupted_is_replaced(sh):
    done = await sh("trap '' USR2 INT; while :; do :; done", timeout=0.2)
    assert done.timed_out and done.state_lost
    assert (await sh("pwd")).output == b"/tmp\n"


@pytest.mark.parametrize(("command", "status"), [("exit 3", 3), ("set -e; false", 1), ("exit 4 >/dev/null", 4)])
async def test_exit_keeps_state(sh, command, status):
    done = await sh(command)
    assert (done.status, done.state_lost) == (status, False)
    await assert_state_is_kept(sh)


@pytest.mark.parametrize("command", ["kill -9 $$", "kill -9 -1; kill -9 $$", "exec true", "sleep 99 & kill -9 $$"])
async def test_a_killed_shell_is_reopened_in_its_folder(sh, command):
    assert (await sh(command)).state_lost
    assert (await sh("pwd; echo $GIVEN")).output == b"/tmp\na 'b'\n"


@pytest.mark.parametrize(
    "command",
    ["echo 'open", 'echo "open', "echo $(open", "echo `open", "if true; then", "cat <<EOF >made\nx", "}", "echo ${"],
)
async def test_broken_syntax_is_an_error_at_once(sh, command):
    done = await sh(command)
    assert done.status != 0 and not done.timed_out and done.output
    assert (await sh("test -e made")).status == 1
    await assert_state_is_kept(sh)


@pytest.mark.parametrize(
    "command",
    [
        "cat; read x; python3 -c 'input()'",
        "exec >/dev/null 2>&1 </dev/zero",
        "exec >&-",
        "set -u; echo $nothing",
        "set -x; true; set +x",
        "printf() { :; }; eval() { :; }; alias builtin=false",
        "PS1=x PROMPT_COMMAND=; IFS=:; IFS=' '",
        "echo wow!! !$; break; return",
        "kill -INT $$",
        "# only a comment \\",
        "",
    ],
)
async def test_odd_commands_do_no_harm(sh, command):
    assert not (await sh(command)).timed_out
    await assert_state_is_kept(sh)


async def test_text_arrives_as_typed(sh):
    text = "tab\there \\n 'q' \"d\" $x `y` é 漢 \x01\x7f\r !!"
    assert (await sh(f"cat <<'EOF'\n{text}\nEOF")).output == text.encode() + b"\n"
    assert (await sh(r"printf '\377\0\036x'")).output == b"\xff\0\x1ex"


async def test_huge_command(sh):
    assert (await sh("wc -c <<'EOF'\n" + ("x" * 99 + "\n") * 20_000 + "EOF")).output == b"2000000\n"


async def test_a_flood_keeps_head_and_tail(sh):
    done = await sh("echo first; head -c 20000000 /dev/zero; echo last")
    assert done.output.startswith(b"first\n") and done.output.endswith(b"last\n") and len(done.output) < 10_100
    assert (await sh("yes", timeout=0.3)).timed_out
    await assert_state_is_kept(sh)


async def test_bashrc_is_read_and_a_broken_one_is_survived(sandbox):
    await sandbox.write_file("/root/.bashrc", b'[ -z "$PS1" ] && return\necho noise; export FROM_RC=yes\n')
    shell = Shell(sandbox)
    assert (await shell.run("echo $FROM_RC; echo exit >~/.bashrc", timeout=60, limit=99)).output == b"yes\n"
    await shell.run("kill -9 $$", timeout=60, limit=99)
    assert (await shell.run("echo back", timeout=60, limit=99)).output == b"back\n"


async def test_a_dead_sandbox_is_a_fault_not_output(sh, sandbox):
    asyncio.get_running_loop().call_later(0.1, os.kill, sandbox.provider._init, signal.SIGKILL)
    with pytest.raises(Fault) as caught:
        await sh("sleep 999")
    assert caught.value.kind is Kind.SANDBOX_DIED


@pytest.mark.slow
async def test_removing_bash_is_the_agents_own_doing(sh):
    with pytest.raises(Wrecked):
        await sh("rm -f /usr/bin/bash /bin/bash; kill -9 $$")


async def test_the_tool_reports_status_and_timeouts(sandbox):
    from uni_agent.agents.react import ReactConfig
    from uni_agent.tools import Toolbox

    config = ReactConfig(name="react", tools=[{"name": "stateful_shell", "env_vars": {"N": 1}, "width": 99}])
    async with Toolbox(config.tools, sandbox, 0.5) as tools:
        assert (await tools.call("shell", {"command": "echo $N $COLUMNS; false"})).text == "1 99\n[exit status 1]"
        seen = await tools.call("shell", {"command": "echo x; sleep 999"})
        assert seen.timed_out and seen.text.startswith("x\n") and "timed out" in seen.text
