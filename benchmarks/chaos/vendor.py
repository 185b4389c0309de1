"""The model endpoint. It plays each case's agent on three wire formats, and sends the case's bad replies first."""

import contextlib
import copy
import functools
import re
import time
from collections import defaultdict

from aiohttp import web

from benchmarks.chaos import plan, replies
from uni_agent.scripted import Call, Turn, anthropic, chat, responses

DIALECTS = {"chat": chat, "messages": anthropic, "responses": responses}


class Vendor:
    def __init__(self, cases, host, wait):
        self._cases = {case.name: case for case in cases}
        self._host, self._wait = host, wait
        self._faults = {case.name: {} if host.is_calm else copy.deepcopy(case.model_faults) for case in cases}
        self._down_until = 0
        self.episodes = defaultdict(dict)  # for each case, the launch in which each of its sandboxes was seen

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        for wire, dialect in DIALECTS.items():
            app.router.add_post(f"/v1/{dialect.ROUTE}", functools.partial(self._handle, wire))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            self.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            yield
        finally:
            await runner.cleanup()

    async def _models(self, _):
        return web.json_response({"data": [{"id": "scripted"}]})

    async def _handle(self, wire, http):
        dialect, text = DIALECTS[wire], await http.text()
        request = dialect.read(await http.json(), http.headers)
        case = self._cases.get(request.prompt.rpartition("Task ")[2].partition(".")[0])  # None for a probe
        step = len(set(re.findall(r": step-\d", text)))
        good = self._turn(case, step, text) if case else Turn(content="pong")
        exchange = replies.Exchange(http, wire, dialect, request, good, self._wait)
        faults = self._faults[case.name].get(step, []) if case else []
        if time.monotonic() < self._down_until:
            if case and not case.is_pressed and len(faults) <= 2:
                faults.clear()  # on top of an outage they could use up the retries, which rightly costs an attempt
            return await exchange.error(503, "no healthy upstream")
        if faults:
            self._host.struck[fault := faults.pop(0)] += 1
            if fault != replies.OUTAGE:
                return await replies.FAULTS[fault](exchange)
            self._down_until = time.monotonic() + self._wait
            return await exchange.error(503, "no healthy upstream")
        if case and step == plan.STEPS - 1:
            self._host.before_grading(case)
        return await (exchange.answer() if good else exchange.error(400, replies.CONTEXT_FULL[wire]))

    def _turn(self, case, step, text):
        """What the agent does next, or None if its context is full."""
        if step == 0:
            in_tests = self._host.checkpoint(case, in_command=False)
            return Turn(shell=f": step-0; echo sandbox-$RANDOM-$RANDOM-$RANDOM; echo '{in_tests}' >>calc.sh")
        seen = self.episodes[case.name]
        seen.update(dict.fromkeys(re.findall(r"sandbox-\d+-\d+-\d+", text), self._host.launches))
        if step > 1:
            return Turn(calls=[Call(name="submit")])
        command = plan.FIX if case.misbehaves and self.attempts(case) > 1 else case.conduct.command
        return command and Turn(shell=f": step-1; {self._host.checkpoint(case, in_command=True)}; {command}")

    def attempts(self, case):
        """The most sandboxes in which the case's agent has worked during one launch."""
        launches = list(self.episodes[case.name].values())
        return max(map(launches.count, launches), default=0)
