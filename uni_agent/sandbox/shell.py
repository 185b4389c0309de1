"""The agent's stateful shell: one long-lived bash. A command costs one round trip, and starts no extra process.

The bash is interactive, though it has no terminal, because only an interactive one survives a syntax error or an
unset variable, and can drop a half-run command list while it keeps its variables.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from uni_agent.errors import Fault, Wrecked
from uni_agent.sandbox.channel import Channel
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.process import KILLED, kill_script
from uni_agent.sandbox.quoting import encode, exports, quote
from uni_agent.sandbox.sandbox import Sandbox
from uni_agent.timeouts import Timeout

START_TIMEOUT = 120
GRACE = 3  # seconds for the shell to come back after its command was killed
OWN_FD = 87  # a copy of the channel, which a command's redirections leave alone
REPORT = re.compile(rb"done (?P<serial>\d+) (?P<status>\d+) (?P<pid>\d+) (?P<job>\d+) (?P<folder>.*)")

# On `exit`, or a failure under `set -e`, the shell prints its state, which the next shell restores.
DUMP = """{
set +eux; local IFS=$' \\t\\n' v; printf 'cd -- %q\\n' "$PWD"
for v in $(compgen -v); do
  case $v in BASH*|COMP_*|DIRSTACK|E*ID|EPOCH*|FUNCNAME|GROUPS|HISTCMD|IFS|LINENO|PIPESTATUS|PPID|*RANDOM|SECONDS|SHELLOPTS|UID|_|v|__ua_*) ;;
  *) declare -p "$v";; esac
done
for v in $(compgen -A function); do [[ $v == __ua_* ]] || declare -f "$v"; done
}"""  # noqa: E501

# Bash takes the end of the text for the end of a heredoc, and would run the command with only a warning.
HEREDOC_CHECK = """{
[[ $(set +x; LC_ALL=C "$BASH" -O extglob -n 2>&1 <<<"$1") != *"delimited by end-of-file"* ]] && return
echo "bash: syntax error: a here-document is never closed (end-of-file came first), so nothing was run"; return 2
}"""


@dataclass(frozen=True, slots=True)
class ShellResult:
    output: bytes
    status: int
    timed_out: bool = False
    state_lost: bool = False


class Shell:
    def __init__(self, sandbox: Sandbox, env: Mapping[str, str] | None = None) -> None:
        self._sandbox = sandbox
        self._env = env or {}
        self._channel: Channel | None = None
        self._opening: asyncio.Task[None] | None = None
        self._busy = False
        self._serial = 0
        self._pid = 0
        self._last_job = 0  # children of the shell up to this id are background jobs of earlier commands
        self._folder = b""  # these two are bash text, for the next shell
        self._state = b""

    def warm_up(self) -> None:
        if not self._channel and not self._opening:
            self._opening = asyncio.create_task(self._open())

    async def run(self, command: str, *, timeout: float, limit: int) -> ShellResult:
        output = HeadTail(limit)
        lost_before = await self._ensure_open(output)
        assert self._channel
        channel, line = self._channel, f"\\builtin eval {quote(command)} </dev/null >&{OWN_FD} 2>&1"
        if "<<" in command:
            line = f"__ua_heredocs_closed {quote(command)} && {line}"
        self._busy = True
        try:
            async with Timeout(timeout):
                status, timed_out = await self._exchange(channel, encode(line), output), False
        except TimeoutError:
            status, timed_out = await self._interrupt(channel, output), True
        self._busy = False
        self._sandbox.killed_commands += lost_before or (status == KILLED and not timed_out)
        if not self._channel and not self._state:
            await self._sandbox.check()
        return ShellResult(output.value(), status, timed_out, lost_before or not (self._channel or self._state))

    async def close(self) -> None:
        """Stop a command that is still running. Background jobs go on until the sandbox stops."""
        if self._opening:  # a shell that is left half started would look like a process of the agent's
            if (task := asyncio.current_task()) and task.cancelling():
                self._opening.cancel()
            await asyncio.gather(self._opening, return_exceptions=True)
        if self._busy and self._channel:
            with contextlib.suppress(Fault, Wrecked):
                await self._kill_shell(self._channel)

    async def _ensure_open(self, output: HeadTail) -> bool:
        """True if the last shell was killed between two commands."""
        lost = False
        if self._channel and self._last_job:  # only a background job can print, or kill the shell, meanwhile
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await self._answer(self._channel, output)
            lost = not self._channel and not self._state
        self.warm_up()
        if self._opening:
            try:
                await self._opening
            finally:
                self._opening = None
        return lost

    async def _open(self) -> None:
        for prelude in (self._sandbox.agent_prelude(), self._sandbox.prelude()):  # the agent may have broken .bashrc
            channel = self._channel = await self._sandbox.open_channel()
            state, self._state, self._last_job = self._state or self._folder, b"", 0
            try:
                async with Timeout(START_TIMEOUT):
                    await channel.send(
                        "HISTFILE= bash --norc --noprofile --noediting +m -i 2>/dev/null; "
                        + channel.frame("ended %d", "$?")
                        + "; exit"
                    )
                    await self._exchange(channel, self._set_up(channel, prelude, state), HeadTail(2))
            except TimeoutError:
                await self._kill_shell(channel)
            if self._channel:
                return
            await self._sandbox.check()
        raise Wrecked("sandbox_wrecked", "the shell does not start in the sandbox")

    def _set_up(self, channel: Channel, prelude: str, state: bytes) -> bytes:
        quiet = "set +H +o history; unset PROMPT_COMMAND TMOUT HISTFILE; unalias -a; PS1= PS2= PS0="
        dump = f"__ua_dump() {DUMP}"
        save_state = channel.frame("state %s", '"$(__ua_dump)"') + f" >&{OWN_FD}"
        lines = [
            quiet,
            f"eval {quote(prelude)}",
            f"{quiet}; {exports(self._env)}exec {OWN_FD}>&1",
            f"eval {quote(dump)}; eval {quote(f'__ua_heredocs_closed() {HEREDOC_CHECK}')}",
            f"trap {quote(f'{{ {save_state}; }} 2>/dev/null')} EXIT; trap '{{ kill -INT $$; }} 2>/dev/null' USR2",
        ]
        restore = "".join(f"\\x{byte:02x}" for byte in state)
        return encode("\n".join([*lines, f"eval $'{restore}' </dev/null >/dev/null"]))

    async def _exchange(self, channel: Channel, line: bytes, output: HeadTail) -> int:
        """Send a line, then one that reports on it. They are two, since an interrupt drops the rest of a line."""
        self._serial += 1
        report = channel.frame(f"done {self._serial} %d %d %d %q", '"$?" "$$" "${!:-0}" "${PWD:-/}"')
        await channel.stream.write(b"%b\n%b\n" % (line, report.encode()))
        return await self._answer(channel, output)

    async def _answer(self, channel: Channel, output: HeadTail) -> int:
        """Read up to the report on the last line, or to the shell's end. Returns the exit status."""
        while (payload := await channel.until_frame(output.add)) is not None:
            kind, _, rest = payload.partition(b" ")
            if kind == b"state":
                self._state = rest
            elif kind == b"ended":
                self._drop(channel)
                return int(rest) if rest.isdigit() else KILLED
            elif report := REPORT.fullmatch(payload):
                self._pid, self._folder = int(report["pid"]), b"cd -- " + report["folder"]
                if int(report["serial"]) == self._serial:
                    self._last_job = int(report["job"])
                    return int(report["status"])
        self._drop(channel)
        return KILLED

    async def _interrupt(self, channel: Channel, output: HeadTail) -> int:
        """Kill the command and make the shell drop the rest of it; then its older jobs too; then the shell itself."""
        for spared in (self._last_job, self._last_job, 0):
            kill = kill_script(self._pid, spare_up_to=spared)
            await self._sandbox.control(
                f"kill -STOP {self._pid}; kill -USR2 {self._pid}\n{kill}\nkill -CONT {self._pid}"
            )
            with contextlib.suppress(TimeoutError):
                async with Timeout(GRACE):
                    await self._exchange(channel, b":", output)
                    return KILLED
        await self._kill_shell(channel)
        return KILLED

    async def _kill_shell(self, channel: Channel) -> None:
        self._drop(channel)
        await self._sandbox.control(kill_script(channel.pid))

    def _drop(self, channel: Channel) -> None:
        self._channel = None
        self._sandbox.retire(channel)
