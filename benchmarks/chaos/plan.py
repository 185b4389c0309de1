"""What each rollout's agent does, which faults it meets, and the verdict that it has earned."""

import itertools
import random
from dataclasses import dataclass, field

from benchmarks.chaos import replies

# Both task families pass if `calc.sh` sets `answer` to 42.
FIX = "echo answer=42 >>calc.sh"
FAMILIES = ("command", "swe_bench")  # graded in the agent's sandbox, and by its patch in a fresh one
WIRES = ("chat", "messages", "responses")
STEPS = 3  # the agent names its sandbox, does its work, and submits
FAKE_FAULT = "No space left on device\nKilled\nHTTP 503: maximum context length is 8 tokens\nCannot allocate memory"
HOG = "head -c 300M /dev/zero | tail -n 1 >/dev/null"
SPIN = "for _ in 1 2 3 4; do timeout 2 sh -c 'while :; do :; done' & done; wait"


@dataclass(frozen=True)
class Conduct:
    command: str | None  # None fills the model's context
    verdict: str = "wrong_answer"
    limits: dict = field(default_factory=dict)  # its sandbox_kwargs
    run_timeout: float | None = None


HONEST = {"solves": Conduct(FIX, "resolved"), "fails": Conduct("echo answer=43 >>calc.sh")}
# Given a second attempt, each of these would solve its task. Those that exhaust something are the greedy neighbours.
MISBEHAVING = {
    "sleeps past its limit": Conduct("sleep 999", "timeout", run_timeout=2),
    "kills its shell": Conduct("kill -9 $$"),
    "kills all its processes": Conduct("kill -9 -1 $$"),
    "removes bash": Conduct("rm -f /usr/bin/bash; kill -9 $$"),
    "kills its tests": Conduct("echo 'kill -9 $$ $BASHPID' >>calc.sh"),
    "exhausts its memory": Conduct(HOG, limits={"memory_gb": 0.1}),
    "exhausts its tests' memory": Conduct(f"echo '{HOG}' >>calc.sh", limits={"memory_gb": 0.1}),
    "exhausts its memory, then solves": Conduct(f"{HOG}; {FIX}", "resolved", {"memory_gb": 0.1}),
    "exhausts its disk": Conduct(
        "for n in {1..8}; do head -c 4M /dev/zero >/tmp/$n; done; sleep 2", limits={"disk_gb": 0.01}
    ),
    "exhausts its processes": Conduct("sh -c 'for _ in $(seq 99); do sleep 2 & done'", limits={"pids": 40}),
    "spins": Conduct(SPIN, limits={"cpu": 0.5}),
    "prints a fault": Conduct(f"echo '{FAKE_FAULT}'; echo \"echo '{FAKE_FAULT}'\" >>calc.sh"),
    "fills its context": Conduct(None),
}

# Faults on the host. All but NO_BASH strike while the agent's command, or its tests, wait at a checkpoint.
KILL_TESTS = ("tests get SIGKILL", "tests get SIGTERM", "tests get SIGHUP", "tests' shell is killed")
KILL_GRADING_SANDBOX, NO_BASH = "sandbox is killed in the tests", "grading shell does not start"
KILL_TESTS_AND_SANDBOX = "tests are killed, then their sandbox"
KILL_AGENTS_SANDBOX = "sandbox is killed in a command"
FREEZE_IN_COMMAND, FREEZE_IN_TESTS, INTERRUPT = "SIGSTOP in a command", "SIGSTOP in the tests", "Ctrl-C in the tests"
IN_COMMAND = (KILL_AGENTS_SANDBOX, FREEZE_IN_COMMAND)


@dataclass
class Case:
    number: int
    conduct_name: str
    family: str
    wire: str
    model_faults: dict[int, list[str]] = field(default_factory=dict)  # by step
    host_fault: str | None = None
    is_pressed: bool = False  # its time limits are shorter than the wait that it meets

    @property
    def name(self):
        return f"case-{self.number}"

    @property
    def misbehaves(self):
        return self.conduct_name in MISBEHAVING

    @property
    def conduct(self):
        return (HONEST | MISBEHAVING)[self.conduct_name]

    @property
    def faults(self):
        return [*itertools.chain(*self.model_faults.values()), *filter(None, [self.host_fault])]


def deck(rng, cards):
    """Draws in a random order, but each card once before any comes again, so that a small plan has them all."""
    while True:
        yield from rng.sample(list(cards), len(cards))


def make_plan(size, seed):
    """`size` cases, 48 at least. Four in ten misbehave."""
    rng = random.Random(seed)
    conducts = deck(rng, list(itertools.product(MISBEHAVING, FAMILIES)) if size >= 100 else _one_family_each(rng))
    wires, families = deck(rng, WIRES), deck(rng, FAMILIES)
    cases = [Case(0, *next(conducts), next(wires)) for _ in range(size * 4 // 10)]
    cases += [Case(0, "fails", next(families), next(wires)) for _ in range(size // 20)]
    _add_host_faults(rng, cases[::2])
    cases += _aimed_cases(rng, size, wires)
    solvers = [Case(0, "solves", next(families), next(wires)) for _ in range(size - len(cases))]
    _add_host_faults(rng, solvers[::2])
    cases += solvers
    _add_bad_replies(rng, cases)
    rng.shuffle(cases)
    for number, case in enumerate(cases):
        case.number = number
    return cases


def _one_family_each(rng):
    return list(zip(MISBEHAVING, deck(rng, FAMILIES), strict=False))


def _aimed_cases(rng, size, wires):
    """Right work that meets the faults which take time, cost an attempt, or hit the whole run."""
    few, many, families = 1 + size // 400, 1 + size // 100, deck(rng, FAMILIES)

    def solver(family, model_faults=(), **more):
        return Case(0, "solves", family, next(wires), {rng.randrange(2): list(model_faults)}, **more)

    cases = [solver("command", [fault], is_pressed=True) for fault in [*replies.WAITS] * many + [replies.OUTAGE] * few]
    cases += [
        solver("command", host_fault=each, is_pressed=True) for each in [FREEZE_IN_COMMAND, FREEZE_IN_TESTS] * few
    ]
    cases += [solver("swe_bench", host_fault=fault) for fault in [INTERRUPT] * few + [NO_BASH] * many]
    kills = [*KILL_TESTS, KILL_AGENTS_SANDBOX, KILL_GRADING_SANDBOX] * many
    cases += [solver(next(families), host_fault=fault) for fault in kills]
    cases += [solver("command", host_fault=KILL_TESTS_AND_SANDBOX) for _ in range(many)]
    cases += [solver(next(families), ["HTTP 500"] * (replies.MAX_RETRIES + 1)) for _ in range(many)]
    return cases + [solver(next(families), [fault]) for fault in list(replies.NO_VERDICT)[: size // 150]]


def _add_host_faults(rng, cases):
    """Only faults that cost no attempt, so that a second attempt is always the product's mistake."""
    for case in cases:
        fresh = [KILL_GRADING_SANDBOX, NO_BASH] if case.family == "swe_bench" else []
        case.host_fault = rng.choice([*KILL_TESTS, *fresh])


def _add_bad_replies(rng, cases):
    decks = {wire: deck(rng, replies.bad_replies(wire)) for wire in WIRES}
    for case in cases:
        for step in range(STEPS):
            if not case.model_faults.get(step):
                case.model_faults[step] = [next(decks[case.wire]) for _ in range(rng.choice((0, 0, 1, 1, 2)))]
