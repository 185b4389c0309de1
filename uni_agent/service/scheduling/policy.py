"""Decides which rollouts of one endpoint may call the model, and on which replica. It does no I/O and has no clock."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from uni_agent.service.scheduling.history import Average, Survival, ToolTimes
from uni_agent.service.scheduling.replica import Entry, Load, Replica, State

FILL = 0.95  # of a cache. The rest is for the blocks of finished rollouts, which the engine does not evict first
PLANNED_FILL = 0.9  # up to which the forecast of growth may go when one more is admitted
LONG_TOOL = 4  # a tool call is long if it has this many model calls' time left
SIBLING_LEAD = 16  # a replica takes a row's further rollouts until it has this many more than another
MIN_AHEAD = 8  # sandboxes that are started ahead of need

_by_rank = attrgetter("rank")


class Policy:
    """Tell it what each rollout does, then call `decide`."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        self.replicas = list(replicas)
        self.entries: dict[str, Entry] = {}
        self._turn_tokens = Average(256, 256)  # that a turn adds to a context
        self._survival = Survival()
        self._model_seconds = Average(0, 64)
        self._setup_seconds, self._agent_seconds = Average(0, 64), Average(0, 64)
        self._tool_times = ToolTimes()
        self._changed: dict[str, Entry] = {}

    def add(self, entry: Entry) -> None:
        self.entries[entry.id] = entry

    def ready(self, entry: Entry, now: float) -> None:
        """Its sandbox is set up, and it waits to be admitted."""
        self._setup_seconds.add(now - entry.since)
        entry.state, entry.since = State.HELD, now

    def wants_model(self, entry: Entry, now: float) -> None:
        if entry.in_tools:
            self._tool_times.add(now - entry.since)
            entry.in_tools, entry.since = False, now

    def replied(self, entry: Entry, prompt_tokens: int, completion_tokens: int) -> None:
        if not entry.turns:  # the first prompt's true size takes the place of the estimate
            entry.row_tokens = min(entry.row_tokens, prompt_tokens)
            entry.prefix_tokens = prompt_tokens - entry.row_tokens
        own = max(prompt_tokens + completion_tokens - entry.prefix_tokens - entry.row_tokens, 0)
        if entry.turns and own > entry.own_tokens:
            self._turn_tokens.add(own - entry.own_tokens)
        entry.own_tokens, entry.side_tokens, entry.turns = own, 0, entry.turns + 1
        self._survival.reached(entry.turns)

    def replied_without_usage(self, entry: Entry) -> None:
        """The turn still counts, so that the forecast learns how long rollouts are. Its size is taken as average."""
        self.replied(entry, entry.tokens, int(self._turn_tokens.value))

    def replied_aside(self, entry: Entry, tokens: int) -> None:
        """A reply outside its main conversation says nothing of how that grows. The larger of the two counts."""
        entry.side_tokens = max(entry.side_tokens, tokens - entry.tokens)

    def runs_tools(self, entry: Entry, now: float) -> None:
        if not entry.in_tools:
            self._model_seconds.add(now - entry.since)
            entry.in_tools, entry.since = True, now

    def remove(self, entry: Entry, now: float) -> None:
        """Its agent has ended."""
        del self.entries[entry.id]
        if entry.replica:
            entry.replica.admitted.pop(entry.id, None)
        if entry.admitted_at is not None:
            self._survival.ended(entry.turns)
            self._agent_seconds.add(now - entry.admitted_at)

    def decide(self, now: float) -> list[Entry]:
        """Returns the entries whose state or replica has changed."""
        usable = [replica for replica in self.replicas if replica.up] or self.replicas
        for replica in self.replicas:
            for entry in [] if replica in usable else list(replica.admitted.values()):
                self._hold(entry, None)
        loads = {replica: Load(replica, self._turn_tokens.value, self._survival) for replica in usable}
        for replica, load in loads.items():
            self._make_fit(replica, load, now)
        if self._admit_waiting(loads, now):
            self._set_aside_long_tool_calls(loads, now)
            self._admit_waiting(loads, now)
        self._start_sandboxes(loads, now)
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def _make_fit(self, replica: Replica, load: Load, now: float) -> None:
        """Hold the rollouts that cost least to prefill again, until the rest fit. The oldest is never held."""
        if load.next_turn <= FILL * replica.capacity:
            return
        oldest = min(replica.admitted.values(), key=_by_rank)
        candidates = [each for each in replica.admitted.values() if each is not oldest and _may_hold(each)]
        candidates.sort(
            key=lambda each: (
                not self._in_long_tool_call(each, now),
                each.own_tokens,
                -each.rank,
            )
        )
        for entry in candidates:
            if load.next_turn <= FILL * replica.capacity:
                break
            self._hold(entry, load)

    def _set_aside_long_tool_calls(self, loads: dict[Replica, Load], now: float) -> None:
        for replica, load in loads.items():
            for entry in list(replica.admitted.values()):
                if _may_hold(entry) and self._in_long_tool_call(entry, now):
                    self._hold(entry, load)

    def _in_long_tool_call(self, entry: Entry, now: float) -> bool:
        return entry.in_tools and self._tool_times.remaining(now - entry.since) > LONG_TOOL * self._model_seconds.value

    def _admit_waiting(self, loads: dict[Replica, Load], now: float) -> bool:
        """In order of rank. One that does not fit keeps its place, so that a large context is not passed over for ever.

        Returns whether any still waits.
        """
        waiting = [each for each in self.entries.values() if each.state is State.HELD and not each.in_tools]
        waiting.sort(key=lambda each: (each.admitted_at is None, each.rank))
        reserved: set[Replica] = set()
        left = []
        for entry in waiting:
            overdue = entry.held_seconds + now - entry.since >= entry.max_held
            if len(reserved) == len(loads) and not overdue:
                left.append(entry)
                continue
            replica = self._home(entry, loads) or _least_loaded(loads, () if overdue else reserved)
            if overdue or (replica not in reserved and _fits(entry, replica, loads[replica])):
                self._admit(entry, replica, loads[replica], now)
            else:
                reserved.add(replica)
                left.append(entry)
        for entry in list(left) if len(reserved) < len(loads) else ():  # a replica with room has nothing else to do
            replica = _least_loaded(loads, reserved)
            if not _fits(entry, replica, loads[replica]):
                break
            self._admit(entry, replica, loads[replica], now)
            left.remove(entry)
        return bool(left)

    def _home(self, entry: Entry, loads: dict[Replica, Load]) -> Replica | None:
        """The replica that is likely to have its context, or its row's prompt, in the cache."""
        if entry.replica in loads:
            return entry.replica
        fewest = min(len(replica.admitted) for replica in loads)
        homes = (each for each, load in loads.items() if load.has_row(entry))
        return next((each for each in homes if len(each.admitted) < fewest + SIBLING_LEAD), None)

    def _start_sandboxes(self, loads: dict[Replica, Load], now: float) -> None:
        """Enough to fill the caches, and to replace the rollouts that will end while these are set up."""
        queued = [each for each in self.entries.values() if each.state is State.QUEUED]
        if not queued:
            return
        queued.sort(key=_by_rank)
        admitted = sum(len(replica.admitted) for replica in loads)
        ahead = sum(each.admitted_at is None for each in self.entries.values()) - len(queued)
        room = sum(max(FILL * replica.capacity - load.peak, 0) for replica, load in loads.items())
        fitting = room / max(next(iter(loads.values())).cost(queued[0]))
        turnover = self._setup_seconds.value / self._agent_seconds.value if self._agent_seconds.value else 1
        wanted = fitting + max(MIN_AHEAD * len(loads), (admitted + fitting) * (0.25 + 2 * turnover))
        for entry in queued[: max(int(wanted) - ahead, 0)]:
            entry.state, entry.since = State.STARTING, now
            self._changed[entry.id] = entry

    def _admit(self, entry: Entry, replica: Replica, load: Load, now: float) -> None:
        entry.held_seconds += now - entry.since
        entry.state, entry.replica, entry.since = State.ADMITTED, replica, now
        entry.admitted_at = now if entry.admitted_at is None else entry.admitted_at
        replica.admitted[entry.id] = self._changed[entry.id] = entry
        load.add(entry)

    def _hold(self, entry: Entry, load: Load | None) -> None:
        assert entry.replica
        entry.state = State.HELD
        self._changed[entry.id] = entry.replica.admitted.pop(entry.id)
        if load:
            load.remove(entry)


def _may_hold(entry: Entry) -> bool:
    return entry.can_hold and entry.held_seconds < entry.max_held


def _fits(entry: Entry, replica: Replica, load: Load) -> bool:
    return not replica.admitted or load.peak_with(entry) <= PLANNED_FILL * replica.capacity


def _least_loaded(loads: dict[Replica, Load], without: Iterable[Replica]) -> Replica:
    replicas = [replica for replica in loads if replica not in without]
    return min(replicas, key=lambda replica: loads[replica].peak / replica.capacity)
