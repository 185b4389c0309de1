"""Connects the user's terminal to an interactive bash in a sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import sys
import termios
import tty
from collections.abc import Iterator

from uni_agent.sandbox import Sandbox, Stream
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.tunnel import Tunnel

# A provider gives only pipes, so the terminal is made inside the sandbox. This runs on Python 3.6 and later.
ON_A_TERMINAL = """
import os, pty, select, signal, sys
pid, terminal = pty.fork()
if not pid:
    for name in ("SIGINT", "SIGQUIT", "SIGTSTP", "SIGPIPE", "SIGXFSZ"):  # an ignored signal stays ignored in bash
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp("bash", ["bash", "-c", sys.argv[1]])
try:
    while True:
        for source in select.select([0, terminal], [], [])[0]:
            data = os.read(source, 65536)
            if not data:
                raise OSError
            while data:
                data = data[os.write(1 if source else terminal, data):]
except OSError:
    os.close(terminal)
status = os.waitpid(pid, 0)[1]
sys.exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
"""


async def interact(sandbox: Sandbox) -> int:
    """Returns the shell's exit status."""
    python, (columns, rows) = await Tunnel.find_python(sandbox), shutil.get_terminal_size()
    status_file = f"/tmp/.uni-agent-status-{os.urandom(4).hex()}"
    start = f"stty cols {columns} rows {rows}; TERM={quote(os.environ.get('TERM', 'xterm'))} exec bash --norc -i"
    channel = await sandbox.open_channel()
    await channel.send(
        f"{sandbox.prelude()}{sandbox.agent_prelude()}\n"
        f"printf '\\r'; {quote(python)} -I -S -c {quote(ON_A_TERMINAL)} {quote(start)}; echo $? >{status_file}; exit"
    )
    with _raw_terminal() as typed:
        output = await channel.stream.read()  # keys sent before this would be read as part of the script
        typing = asyncio.create_task(_send_keys(typed, channel.stream))
        try:
            while output:
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
                output = await channel.stream.read()
        finally:
            typing.cancel()
    status = (await sandbox.exec(f"cat {status_file}")).text.strip()
    return int(status) if status.isdecimal() else 1


async def _send_keys(typed: asyncio.Queue[bytes], stream: Stream) -> None:
    while keys := await typed.get():
        await stream.write(keys)


@contextlib.contextmanager
def _raw_terminal() -> Iterator[asyncio.Queue[bytes]]:
    """Every key, Ctrl-C included, goes into the queue."""
    loop, keyboard, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Queue[bytes]()
    before = termios.tcgetattr(keyboard)
    tty.setraw(keyboard, termios.TCSANOW)
    loop.add_reader(keyboard, lambda: typed.put_nowait(os.read(keyboard, 65536)))
    try:
        yield typed
    finally:
        loop.remove_reader(keyboard)
        with contextlib.suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(keyboard, termios.TCSADRAIN, before)
