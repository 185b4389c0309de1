"""Checks of what runs in a living sandbox. The image needs bash, coreutils and grep."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import random

from uni_agent.sandbox.conformance.base import PATIENCE, eventually, expect, in_a_sandbox
from uni_agent.sandbox.sandbox import FileError, Sandbox
from uni_agent.sandbox.shell import Shell


@in_a_sandbox
async def status_and_output(sandbox: Sandbox) -> None:
    done = await sandbox.exec("echo one; echo two >&2; printf three; exit 7")
    expect("status and output", (done.status, done.output), (7, b"one\ntwo\nthree"))
    done = await sandbox.exec("echo one; echo two >&2", split_stderr=True)
    expect("split output", (done.output, done.stderr.strip()), (b"one\n", b"two"))
    text = 'it\'s "$(text)" \\n `é`\n' * 4000
    expect("a long, odd variable", (await sandbox.exec('printf %s "$TEXT"', env={"TEXT": text})).text, text)


@in_a_sandbox
async def binary_files(sandbox: Sandbox) -> None:
    for data in (b"", b"\r\n\x1e\0no end of line", bytes(range(256)) * 1000):
        await sandbox.write_file("/tmp/a folder/-it's é", data)
        expect("the bytes read back", await sandbox.read_file("/tmp/a folder/-it's é"), data)
    with contextlib.suppress(FileError):
        expect("an absent file", await sandbox.read_file("/tmp/absent"), FileError)


@in_a_sandbox
async def file_of_100_mb(sandbox: Sandbox) -> None:
    data = random.Random(0).randbytes(100 << 20)
    await sandbox.write_file("/tmp/large", data)
    expect("its hash inside", (await sandbox.exec("sha256sum /tmp/large")).text[:64], hashlib.sha256(data).hexdigest())
    expect("it is read back whole", await sandbox.read_file("/tmp/large") == data)


@in_a_sandbox
async def large_output(sandbox: Sandbox) -> None:
    done = await sandbox.exec("echo first; head -c 20000000 /dev/zero; echo last", limit=1000)
    expect(
        "head and tail", (done.status, done.cut, done.output[:6], done.output[-5:]), (0, True, b"first\n", b"last\n")
    )
    expect("a flood is stopped", (await sandbox.exec("yes", timeout=0.3, limit=1000)).timed_out)
    expect("the next command", (await sandbox.exec("echo next")).text, "next\n")


@in_a_sandbox
async def streams(sandbox: Sandbox) -> None:
    async def echo(number: int) -> None:
        channel = await sandbox.open_channel()
        await channel.send("exec cat")
        sent = b"".join(b"%d:%d\0" % (number, line) for line in range(3000))
        await channel.stream.write(sent)
        received = b""
        while len(received) < len(sent):  # a cancelled read must lose nothing
            for wait in (0, 0.001, 0.05):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        received += await channel.stream.read()
        expect("the bytes that came back", received, sent)
        await channel.stream.close()
        await channel.stream.close()
        await eventually(sandbox, "closing ends the input", f"[ ! -e /proc/{channel.pid} ]")

    async with asyncio.timeout(2 * PATIENCE):
        await asyncio.gather(*map(echo, range(6)))
        stream = await sandbox.provider.spawn("echo unseen >&2")
        expect("the output of a process that ended", await stream.read(), b"")
        await stream.write(b"dropped")
        await stream.close()


@in_a_sandbox
async def timeouts(sandbox: Sandbox) -> None:
    async with sandbox.start_process("(set -m; sleep 999 & echo $! >/tmp/pid); echo x; sleep 999") as process:
        expect("output before the end", (await process.read())[:1], b"x")
    await eventually(sandbox, "what it started is killed and reaped", "[ ! -e /proc/$(</tmp/pid) ]")
    expect("a timeout is reported", (await sandbox.exec("sleep 999", timeout=0.2)).timed_out)
    expect("the next command", (await sandbox.exec("echo next")).text, "next\n")


@in_a_sandbox
async def signals(sandbox: Sandbox) -> None:
    for name, status in (("INT", 130), ("TERM", 143), ("KILL", 137)):
        done = await sandbox.exec(f"bash -c 'kill -{name} $$; exit 0'; exit $?")
        expect(f"the status after SIG{name}", done.status, status)
    expect("SIGPIPE ends a writer", (await sandbox.exec("yes | head -1; exit ${PIPESTATUS[0]}")).status, 141)
    await sandbox.write_file("/tmp/kept", b"kept")
    await sandbox.exec("kill -9 -1", timeout=PATIENCE)
    await sandbox.check()
    expect("a file after `kill -9 -1`", await sandbox.read_file("/tmp/kept"), b"kept")


@in_a_sandbox
async def background_jobs(sandbox: Sandbox) -> None:
    await sandbox.exec("(until [ -e /tmp/go ]; do sleep 0.05; done; echo more; echo more; touch /tmp/done) &")
    await sandbox.exec("touch /tmp/go")
    await eventually(sandbox, "a job that writes outlives its command", "[ -e /tmp/done ]")


@in_a_sandbox
async def shell_state(sandbox: Sandbox) -> None:
    shell = Shell(sandbox)

    async def run(command: str, timeout: float = PATIENCE) -> bytes:
        return (await shell.run(command, timeout=timeout, limit=1000)).output

    await run("cd /tmp; word=kept; say() { echo $PWD $word; }")
    expect("folder, variable and function", await run("say"), b"/tmp kept\n")
    await run("sleep 999", timeout=0.3)
    expect("the same after a timeout", await run("say"), b"/tmp kept\n")
    await run("exit 3")
    expect("the same after `exit`", await run("say"), b"/tmp kept\n")
    await run("kill -9 -1 $$")
    expect("a command after the shell was killed", await run("echo again"), b"again\n")
    await shell.close()
