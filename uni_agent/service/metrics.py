"""A service's events as Prometheus metrics."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import get_args

import prometheus_client as prometheus
from aiohttp import web

from uni_agent.errors import BadInput
from uni_agent.service import events
from uni_agent.service.activity import Activity


class Metrics:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._registry = prometheus.CollectorRegistry()
        self._finished = self._counter("rollouts", "Rollouts that have ended.", "outcome")
        self._errors = self._counter("errors", "Rollouts that have ended in an error.", "kind")
        self._retries = self._counter("retries", "Attempts that a fault ended and another followed.", "kind")
        self._tokens = self._counter("tokens", "Tokens of model replies; `prompt` includes `cached`.", "kind")
        self._seconds = self._counter("rollout_seconds", "Where finished rollouts' time went.", "part")
        self._replies = self._counter("replies", "Model replies.")
        self._cost = self._counter("cost_dollars", "The known cost of model replies.")
        self._running = prometheus.Gauge("uni_agent_running", "Rollouts in flight.", ["phase"], registry=self._registry)
        for outcome in ("resolved", "wrong_answer", "timeout", "error"):
            self._finished.labels(outcome)

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"uni_agent_{name}", meaning, labels, registry=self._registry)

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Replied(usage):
                self._replies.inc()
                self._cost.inc(usage.cost or 0)
                self._tokens.labels("prompt").inc(usage.prompt_tokens)
                self._tokens.labels("cached").inc(usage.cached_tokens)
                self._tokens.labels("completion").inc(usage.completion_tokens)
            case events.Retried(fault):
                self._retries.labels(fault.kind.value).inc()
            case events.Finished(record):
                self._finished.labels(record.outcome.value).inc()
                if record.error_kind:
                    self._errors.labels(record.error_kind).inc()
                for part in record.seconds.keys() - {"total"}:
                    self._seconds.labels(part).inc(max(record.seconds[part], 0))

    @contextlib.asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/metrics", self.respond)
        async with listening(app, host, port, "--metrics-port") as url:
            logging.getLogger("uni_agent").info("Metrics: %s/metrics", url)
            yield

    async def respond(self, _: web.Request) -> web.Response:
        phases = [each.phase for each in self._activity.running.values()]
        for phase in ("waiting", *get_args(events.PhaseName)):
            self._running.labels(phase).set(phases.count(phase))
        text = prometheus.generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int, flag: str) -> AsyncIterator[str]:
    """Serve an application, and yield its URL. `flag` names the port in the error."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise BadInput(f"cannot listen on {host}, port {port}: {error.strerror}. Choose another {flag}.") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
