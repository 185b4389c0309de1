"""Progress on standard error: a live bar on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta

from uni_agent.batch.events import Planned
from uni_agent.cli.throughput import Throughput
from uni_agent.results.record import Outcome
from uni_agent.service import events
from uni_agent.usage import Usage

PLAIN_INTERVAL = 15


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end a run
        print(text, file=sys.stderr, flush=True)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


@contextlib.contextmanager
def log_to_terminal() -> Iterator[None]:
    """Show the library's log on standard error, above the progress bar if there is one."""
    log, handler = logging.getLogger("uni_agent"), _Terminal()
    level, log.propagate = log.level, False  # verl gives the root logger a handler too
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


class Progress:
    """Counts a run's events, and shows the counts."""

    def __init__(self, outage_timeout: float) -> None:
        self.total = 0
        self.counts = Counter[Outcome]()
        self.throughput = Throughput()
        self._earlier_usage = Usage()
        self._outage_timeout = outage_timeout
        self._running: set[str | None] = set()
        self._down: set[str] = set()  # endpoints
        self._workers = ""
        self._planned = asyncio.Event()
        self._started = 0.0

    def on_event(self, event: events.Event) -> None:
        self.throughput.on_event(event)
        match event:
            case Planned():
                self.total, self.counts, self._started = event.total, event.earlier, time.monotonic()
                self._earlier_usage = event.usage
                self._planned.set()
            case events.Started():
                self._running.add(event.id)
            case events.Cancelled():
                self._running.discard(event.id)
            case events.Finished():
                self._running.discard(event.id)
                self.counts[event.record.outcome] += not (event.fault and event.fault.policy.halts)
            case events.EndpointChanged(change) if change.state == "down":
                self._down.add(change.endpoint)
            case events.EndpointChanged(change) if change.state == "back":
                self._down.discard(change.endpoint)
            case events.WorkersChanged(ready, wanted):
                self._workers = f"(only {ready} of {wanted} Ray workers are ready)" if ready < wanted else ""

    def note(self) -> str:
        """A few words on why nothing moves."""
        return f"(the endpoint is down; waiting up to {self._outage_timeout:g} s)" if self._down else self._workers

    def _text(self, separator: str = "; ") -> str:
        counts = ", ".join(
            f"{self.counts[each]} {each.replace('_', ' ')}" for each in Outcome if each is not Outcome.PENDING
        )
        elapsed = timedelta(seconds=int(time.monotonic() - self._started))
        line = f"{self.counts.total()}/{self.total}: {counts}; {len(self._running)} running, {elapsed}"
        usage = self._earlier_usage + self.throughput.usage
        return separator.join(
            filter(None, [line, str(usage) if usage.prompt_tokens else "", *self.throughput.lines(), self.note()])
        )

    async def show(self) -> None:
        """Runs until it is cancelled."""
        await self._planned.wait()
        if not sys.stderr.isatty():
            due, noted = time.monotonic() + PLAIN_INTERVAL, ""
            while True:
                await asyncio.sleep(1)
                if time.monotonic() >= due or self.note() != noted:
                    due, noted = time.monotonic() + PLAIN_INTERVAL, self.note()
                    say(self._text())
        await asyncio.sleep(0.1)  # the first rollouts start before rich is loaded
        with self._bar() as draw:
            while True:
                draw()
                await asyncio.sleep(0.25)

    @contextlib.contextmanager
    def _bar(self) -> Iterator[Callable[[], None]]:
        """The words go below the bar and wrap, so that a narrow terminal loses none."""
        from rich import console, live, progress_bar, text

        with live.Live(console=console.Console(stderr=True), auto_refresh=False) as screen:

            def draw() -> None:
                bar = progress_bar.ProgressBar(self.total, self.counts.total(), width=76)
                words = text.Text(self._text("\n"))
                screen.update(console.Group(bar, console.NewLine(), words), refresh=True)

            try:
                yield draw
            finally:
                draw()
