"""The real scheduling policy against simulated engines, in simulated time: exact, repeatable and quick."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass

from benchmarks.scheduling.engine import BLOCK, Engine, Request
from benchmarks.scheduling.workloads import SYSTEM_TOKENS
from uni_agent.service.scheduling.policy import Policy
from uni_agent.service.scheduling.replica import Entry, Replica, State

DECIDE_EVERY = 0.02


@dataclass(frozen=True)
class Outcome:
    seconds: float
    hit_rate: float


class Simulation:
    """With no policy, each rollout starts on the least busy replica and stays there, as the gateway alone has it."""

    def __init__(self, workload, plans, cache_tokens, concurrency=None, scheduled=False, speed=None):
        self.workload, self.now = workload, 0.0
        self.engines = {str(number): Engine(cache_tokens, speed) for number in range(workload.replicas)}
        self.policy = Policy(Replica(name, cache_tokens) for name in self.engines) if scheduled else None
        self.homes = dict.fromkeys(self.engines, 0)
        self._timers, self._order, self._blocked = [], itertools.count(), {}
        self._todo, self._left = deque(enumerate(plans)), len(plans)
        for _ in range(min(concurrency or len(plans), len(plans))):
            self._start_next()

    def run(self):
        if self.policy:
            self._decide()
        while self._left:
            self.now, _, action = heapq.heappop(self._timers)
            action()
        engines = self.engines.values()
        return Outcome(self.now, sum(each.hits for each in engines) / sum(each.queries for each in engines))

    def _later(self, seconds, action):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action))

    def _decide(self):
        for entry in self.policy.decide(self.now):
            if entry.state is not State.HELD and entry.id in self._blocked:
                self._advance(self._blocked.pop(entry.id))
        self._later(DECIDE_EVERY, self._decide)

    def _start_next(self):
        if self._todo:
            self._advance(self._rollout(*self._todo.popleft()))

    def _advance(self, rollout, value=None):
        """A rollout is a generator that yields what it waits for: seconds, the policy's leave, or a request."""
        try:
            wait = rollout.send(value)
        except StopIteration:
            self._left -= 1
            return self._start_next()
        if isinstance(wait, float):
            return self._later(wait, lambda: self._advance(rollout))
        if isinstance(wait, Entry):
            self._blocked[wait.id] = rollout
            return None
        engine, *request = wait
        if not engine.busy:
            self._later(0, lambda: self._step(engine))
        return engine.waiting.append(Request(*request, lambda _: self._later(0, lambda: self._advance(rollout))))

    def _step(self, engine, done=()):
        for request in done:
            engine.finish(request)
        if engine.busy:
            seconds, done = engine.step()
            self._later(seconds, lambda: self._step(engine, done))

    def _rollout(self, number, plan):
        policy, entry = self.policy, Entry(str(number), plan.row, "system", SYSTEM_TOKENS, plan.row_tokens, number)
        if policy:
            policy.add(entry)
            yield entry
        yield float(self.workload.setup_seconds)
        if policy:
            policy.ready(entry, self.now)
        home = min(self.engines, key=lambda name: (len(self.engines[name].running), self.homes[name]))
        self.homes[home] += 1
        tokens = SYSTEM_TOKENS + plan.row_tokens
        keys = [*range(SYSTEM_TOKENS // BLOCK), *((plan.row + 1 << 20) + at for at in range(plan.row_tokens // BLOCK))]
        for turn in plan.turns:
            if policy:
                policy.wants_model(entry, self.now)
                if entry.state is State.HELD:
                    yield entry
            keys += [(number + 1 << 40) + at for at in range(len(keys), (tokens + turn.output_tokens - 1) // BLOCK)]
            yield self.engines[entry.replica.name if policy else home], keys, tokens, turn.output_tokens
            if policy:
                policy.replied(entry, tokens, turn.output_tokens)
                policy.runs_tools(entry, self.now)
            tokens += turn.output_tokens + turn.result_tokens
            yield turn.tool_seconds
        self.homes[home] -= 1
        if policy:
            policy.remove(entry, self.now)
        yield float(self.workload.grading_seconds)
