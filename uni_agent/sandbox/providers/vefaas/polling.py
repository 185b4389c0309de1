"""Byte streams over swe-rex, which has none.

Each process sits between two relays that turn its input and output into numbered files. One request at a time tells
all the processes of a sandbox of new input and fetches their output, and any request is safe to repeat.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.providers.streams import OutputBuffer
from uni_agent.sandbox.quoting import quote

Post = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]

SPOOL = "/.uni-agent/streams"
TOKEN = "UNI_AGENT_REX_TOKEN"
CHUNK_SIZE = 2 << 20
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 1.0

# Output file n is whole once file n + 1 exists. The process is held back while 256 of them wait to be fetched.
START = f"""
d={SPOOL}/$1; unset {TOKEN}; exec </dev/null >/dev/null 2>&1
mkdir -p {SPOOL} && mkdir $d && mkfifo $d/told && exec 3<>$d/told || exit; set -m
{{ n=0; while read -r -u 3 count last; do
    for ((; n < count; n++)); do base64 -d $d/i$n; rm $d/i$n; done
    [ $last = 0 ] || {{ rm -rf $d; exit; }}
  done
}} | bash -c "$2" bash 3<&- | {{ exec 3<&-; for ((n = 0; ; n++)); do
    : >$d/o$n || exit; while [ -e $d/o$((n - 256)) ]; do sleep 0.05; done
    dd bs=1M count=1 of=$d/o$n && [ -s $d/o$n ] || exit
  done
}} &
echo $! >$d/pid
"""
# `fetch ID FIRST` prints the id, the next file's number, whether that was all, and the files in base64.
EXCHANGE = f"""
tell() {{ [ -p {SPOOL}/$1/told ] && echo $2 $3 1<>{SPOOL}/$1/told; }}
fetch() {{
  local d={SPOOL}/$1 n=$2 over=1 files=() pid= stat=
  read -r pid <$d/pid && read -r stat </proc/$pid/stat && [[ ${{stat##*) }} != Z* ]] && over=0
  while [ -e $d/o$((n + 1)) ] || {{ ((over)) && [ -e $d/o$n ]; }}; do
    ((n - $2 < 64)) || {{ over=0; break; }}
    files+=($d/o$n); n=$((n + 1))
  done
  echo -n "$1 $n $over "; ((n == $2)) || cat "${{files[@]}}" | base64 -w0; echo
}}
"""


class PolledStream:
    def __init__(self, poller: Poller, number: int) -> None:
        self._poller = poller
        self._writing = asyncio.Lock()
        self.number = number
        self.buffer = OutputBuffer()
        self.readers = 0
        self.closed = False
        self.sent = self.told = 0  # input files that are there, and that the relay knows of
        self.fetched = self.deleted = 0  # output files

    async def read(self) -> bytes:
        self.readers += 1
        self._poller.wake.set()
        try:
            return await self.buffer.take()
        finally:
            self.readers -= 1

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for start in range(0, len(data), CHUNK_SIZE):
                if self.buffer.ended:
                    return
                content = base64.b64encode(data[start : start + CHUNK_SIZE]).decode()
                await self._poller.send("write_file", path=f"{SPOOL}/{self.number}/i{self.sent}", content=content)
                self.sent += 1
                self._poller.wake.set()

    async def close(self) -> None:
        self.closed = True
        self.buffer.end()
        self._poller.wake.set()

    @property
    def waits(self) -> bool:
        return self.closed or self.sent > self.told or (self.readers > 0 and not self.buffer.ended)

    def request(self) -> str:
        script = f"tell {self.number} {self.sent} {int(self.closed)}\n" if self.closed or self.sent > self.told else ""
        if self.fetched > self.deleted:
            script += f"rm -f {SPOOL}/{self.number}/o{{{self.deleted}..{self.fetched - 1}}}\n"
        self.told, self.deleted = self.sent, self.fetched
        return script if self.buffer.ended or self.buffer.full else f"{script}fetch {self.number} {self.fetched}\n"


class Poller:
    """The streams of one sandbox. It asks only while someone waits, and less often the longer nothing comes."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._streams: dict[int, PolledStream] = {}
        self._numbers = itertools.count()
        self.wake = asyncio.Event()
        self.fault: Fault | None = None  # once set, bytes may have been lost, and the sandbox is of no more use
        self._task = asyncio.create_task(self._poll())

    async def send(self, route: str, **body: Any) -> dict[str, Any]:
        if self.fault:
            raise Fault(self.fault.kind, self.fault.message)
        try:
            return await self._post(route, body)
        except Fault as fault:
            self._fail(fault)
            raise

    async def spawn(self, script: str) -> PolledStream:
        stream = PolledStream(self, next(self._numbers))
        await self._run(f"set -- {stream.number} {quote(script)}{START}")
        self._streams[stream.number] = stream
        if self.fault:
            stream.buffer.end(self.fault)
        return stream

    async def _run(self, script: str) -> str:
        return str((await self.send("execute", command=["bash", "-c", script], timeout=60)).get("stdout", ""))

    async def _poll(self) -> None:
        pause = SHORTEST_PAUSE
        try:
            while True:
                self.wake.clear()
                if not any(stream.waits for stream in self._streams.values()):
                    await self.wake.wait()
                elif await self._exchange():
                    pause = SHORTEST_PAUSE
                    continue
                else:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(pause):
                            await self.wake.wait()
                pause = SHORTEST_PAUSE if self.wake.is_set() else min(1.5 * pause, LONGEST_PAUSE)
        except Fault:
            return
        except (ValueError, KeyError):
            self._fail(Fault(Kind.SANDBOX_DIED, "swe-rex gave an answer that cannot be read"))

    async def _exchange(self) -> bool:
        """Send one request for all streams. Returns whether any output arrived."""
        asked = self._streams
        self._streams = {number: stream for number, stream in asked.items() if not stream.closed}
        answer = await self._run(EXCHANGE + "".join(stream.request() for stream in asked.values()) + "echo end")
        *lines, last = answer.splitlines() or [""]
        if last != "end":  # the agent killed the script or removed bash, so no process can be reached
            for stream in asked.values():
                await stream.close()
            return False
        received = False
        for line in lines:
            number, fetched, over, data = line.split(" ")
            stream = asked[int(number)]
            stream.fetched = int(fetched)
            stream.buffer.put(base64.b64decode(data))
            if over == "1":
                stream.buffer.end()
            received = received or bool(data)
        return received

    def _fail(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        for stream in self._streams.values():
            stream.buffer.end(self.fault)

    async def stop(self) -> None:
        self._fail(Fault(Kind.SANDBOX_DIED, "the sandbox has been stopped"))
        self._task.cancel()
        await asyncio.wait([self._task])
