"""One command in a sandbox: its script, its output as it comes, and the killing of all that it started."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from uni_agent.sandbox.channel import Channel
from uni_agent.sandbox.quoting import quote

KILLED = 137
BY_SIGNAL = {129, 130, KILLED, 143}  # the statuses after SIGHUP, SIGINT, SIGKILL and SIGTERM
TAG = "UNI_AGENT_JOB"  # in the environment of a command's processes, so that those which leave its tree are found


@dataclass(frozen=True)
class ExecResult:
    """The exit status and the output of a command."""

    status: int
    output: bytes  # with standard error mixed in, in order, unless it was split off
    stderr: bytes = b""
    timed_out: bool = False
    cut: bool = False  # the middle of the output was left out

    @property
    def ok(self) -> bool:
        """Whether the command succeeded."""
        return self.status == 0 and not self.timed_out

    @property
    def text(self) -> str:
        """The output, decoded."""
        return self.output.decode(errors="replace")

    def tail(self, size: int = 2000) -> str:
        """The end of the command's output, for an error message."""
        return (self.stderr or self.output)[-size:].decode(errors="replace").strip()


def wrap(channel: Channel, prelude: str, command: str, stdin_size: int, split_stderr: bool) -> str:
    """The script that runs `command` and then sends a frame with its status and, if split off, its standard error."""
    body = f"( unset __ua_script; {prelude}eval {quote(command)} )"
    if stdin_size:  # what the command leaves unread must not be taken for the next script
        body = f"head -c {stdin_size} | {{ {body}; __ua_s=$?; cat >/dev/null; exit $__ua_s; }}"
    else:
        body += " </dev/null"
    if not split_stderr:
        return f"{{ {body}; }} 2>&1; " + channel.frame("%d ", "$?")
    capture = f"{{ {body}; }} 2>&1 >&3 3>&- | tail -c 65536; exit ${{PIPESTATUS[0]}}"
    return f"{{ __ua_err=$({capture}); }} 3>&1; " + channel.frame("%d %s", "$?", '"$__ua_err"')


def kill_script(root: int, *, spare_up_to: int = 0, tag: str = "") -> str:
    """Kill what descends from `root`, less its children with ids up to `spare_up_to` and theirs, and all with `tag`.

    Each is stopped when found, and the search repeats, so that none escapes by forking meanwhile.
    """
    tagged = f"$(grep -lszxF {TAG}={tag} /proc/[0-9]*/environ)" if tag else ""
    return f"""
    declare -A victims=()
    for round in {{1..50}}; do
      before=${{#victims[@]}}
      for file in {tagged}; do pid=${{file//[^0-9]}}; victims[$pid]=1; kill -STOP $pid; done
      for file in /proc/[0-9]*/stat; do
        read -r -d '' line <$file; pid=${{file//[^0-9]}}; fields=(${{line##*) }}); parent=${{fields[1]:-0}}
        if [[ ${{victims[$parent]}} ]] || ((parent == {root} && pid > {spare_up_to})); then
          victims[$pid]=1; kill -STOP $pid
        fi
      done
      ((before == ${{#victims[@]}})) && break
    done 2>/dev/null
    kill -KILL ${{!victims[@]}} 2>/dev/null
    """


class Process:
    """A running command. `Sandbox.start_process` makes one."""

    def __init__(self, channel: Channel, tag: str) -> None:
        self.channel = channel
        self.tag = tag
        self.status: int | None = None  # set once the output has been read to its end
        self.stderr = b""
        self.lost = False  # its channel ended with no status: it was killed, or the sandbox died

    async def read(self) -> bytes:
        """The next output, or b"" once the command has ended."""
        while self.status is None:
            output, payload = await self.channel.next() or (b"", b"")
            if payload is not None:
                self._ended(payload)
            if output:
                return output
        return b""

    async def drain(self, sink: Callable[[bytes], None]) -> None:
        """Pass the rest of the output to `sink`."""
        if self.status is None:
            self._ended(await self.channel.until_frame(sink) or b"")

    def _ended(self, payload: bytes) -> None:
        status, _, self.stderr = payload.partition(b" ")
        self.lost = not status.isdigit()
        self.status = KILLED if self.lost else int(status)
