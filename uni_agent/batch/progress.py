"""Progress on standard error: a live bar on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta

from uni_agent.results.record import Outcome

PLAIN_INTERVAL = 15


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end a run
        print(text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, total: int, counts: Counter[Outcome]) -> None:
        self.total = total
        self.counts = counts
        self.running = 0
        self.note: Callable[[], str] = lambda: ""
        self._started = time.monotonic()

    def _text(self, before_note: str = " ") -> str:
        counts = ", ".join(
            f"{self.counts[each]} {each.replace('_', ' ')}" for each in Outcome if each is not Outcome.PENDING
        )
        elapsed = timedelta(seconds=int(time.monotonic() - self._started))
        line = f"{self.counts.total()}/{self.total}: {counts}; {self.running} running, {elapsed}"
        return f"{line}{before_note}{self.note()}".rstrip()

    async def show(self) -> None:
        """Runs until it is cancelled."""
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
