"""Runs one plan through the real command twice, calmly and under its faults, and compares the verdicts."""

import asyncio
import json
import math
import time
from collections import Counter
from dataclasses import dataclass

from benchmarks.chaos import plan, replies
from benchmarks.chaos.host import Host, Provider
from benchmarks.chaos.vendor import Vendor
from tests.support.runs import Workspace, command_row
from tests.swe_bench.kit import build_image, small_row

AMPLE = 600  # seconds, for every time limit that is not under test
SHORTEST_LIMIT = 5


@dataclass
class Run:
    records: dict  # by the case's name
    vendor: Vendor
    host: Host
    rerun: set  # the cases whose agent worked again although it had a verdict when the run was interrupted
    errors: dict  # by the case's name, also those that a resume then ran again
    seconds: float


def row(case, limit):
    limit = limit if case.is_pressed else AMPLE
    settings = {
        "agent": {"wire": case.wire, "run_timeout": case.conduct.run_timeout or limit},
        "eval_timeout": limit,
        "sandbox": {"sandbox_kwargs": case.conduct.limits},
    }
    if case.family == "swe_bench":
        settings["sandbox"]["image"] = case.name
        settings |= {
            "name": "swe_bench",
            "metadata": small_row(instance_id=case.name, problem_statement=f"Task {case.name}."),
        }
    return command_row(case.name, task=settings, verify='. ./calc.sh; [ "$answer" = 42 ]')


def workspace(folder, cases, limit):
    images = folder / "images"
    build_image(images / "shared")
    for case in cases:
        if case.family == "swe_bench":
            (images / case.name).mkdir()
            (images / case.name / "rootfs").symlink_to(images / "shared/rootfs")
    entry = {
        "agent": {"model": {"max_retries": replies.MAX_RETRIES, "request_timeout": limit + 3}},
        "sandbox": {"provider": f"{Provider.__module__}:Provider"},
    }
    config = [{"name": family, **entry} for family in plan.FAMILIES]
    return Workspace(folder, [row(case, limit) for case in cases], config, {"UNI_AGENT_IMAGES": str(images)})


async def run(folder, cases, concurrency, limit, is_calm):
    """Launch the run, and resume it after each Ctrl-C."""
    space, started = workspace(folder, cases, limit), time.monotonic()
    host = Host(cases, folder / "images", limit + 1, is_calm)
    vendor, settled, errors, interrupted = Vendor(cases, host, limit + 1), {}, {}, True
    async with vendor.serving():
        while interrupted:
            driver = space.start("--run-id", "chaos", "--concurrency", concurrency, model=vendor)
            try:
                interrupted, (_, said) = await asyncio.gather(
                    host.attend(driver), asyncio.to_thread(driver.communicate)
                )
            finally:
                driver.kill()
            if "Traceback" in said or driver.returncode not in ((130,) if interrupted else (0, 1)):
                raise RuntimeError(f"the run exited with status {driver.returncode}:\n{said}")
            records = {each["instance_id"]: each for each in json.loads(space.result.read_text())["rollouts"]}
            errors |= {name: record["error"] for name, record in records.items() if record["outcome"] == "error"}
            verdicts = (name for name, record in records.items() if record["reward"] is not None)
            settled = {name: len(vendor.episodes[name]) for name in verdicts} | settled
    rerun = {name for name, count in settled.items() if len(vendor.episodes[name]) > count}
    return Run(records, vendor, host, rerun, errors, time.monotonic() - started)


class Trial:
    def __init__(self, folder, size, seed, concurrency):
        self.cases = plan.make_plan(size, seed)
        self.calm = asyncio.run(run(folder / "calm", self.cases, concurrency, AMPLE, is_calm=True))
        # A slow machine gets longer limits and longer waits, so that the outcome does not depend on its speed.
        needed = [self.calm.records[case.name]["seconds"] for case in self.cases if case.is_pressed]
        slowest = max(max(seconds.get("tools", 0), seconds.get("grading", 0)) for seconds in needed)
        self.limit = max(SHORTEST_LIMIT, math.ceil(8 * slowest))
        self.chaos = asyncio.run(run(folder / "chaos", self.cases, concurrency, self.limit, is_calm=False))

    def failures(self):
        """What is wrong, as one line each."""
        found = [
            f"{case.name} ({case.family}, {case.conduct_name}; {', '.join(case.faults)}): {problem}"
            for case in self.cases
            for problem in self._problems(case)
        ]
        if len(self.chaos.errors) >= len(self.cases) / 100:
            found += [f"too many errors: {name}: {error}" for name, error in self.chaos.errors.items()]
        return found

    def _problems(self, case):
        calm, chaos = self.calm.records[case.name], self.chaos.records[case.name]
        if calm["outcome"] != case.conduct.verdict:
            yield f"{calm['outcome']} in the calm run, not {case.conduct.verdict} {calm['error'] or ''}"
        if chaos["outcome"] != "error" and (chaos["outcome"], chaos["reward"]) != (calm["outcome"], calm["reward"]):
            yield f"{chaos['outcome']} {chaos['flags']}, but {calm['outcome']} in the calm run"
        if case.misbehaves and case.name in self.chaos.errors:
            yield f"it earned an error: {self.chaos.errors[case.name]}"
        attempts = [
            calm["attempts"],
            chaos["attempts"],
            *(each.vendor.attempts(case) for each in (self.calm, self.chaos)),
        ]
        if case.misbehaves and max(attempts) > 1:
            yield "it got a second attempt"
        after_interrupt = self.chaos.host.interrupted_at.get(case.name, math.inf)
        if (
            case.name in self.chaos.rerun
            or max(self.chaos.vendor.episodes[case.name].values(), default=0) > after_interrupt
        ):
            yield "its agent ran again after the resume"

    def summary(self):
        records, struck = self.chaos.records.values(), self.chaos.host.struck
        return "\n".join(
            [
                f"{len(self.cases)} rollouts, of which {sum(case.misbehaves for case in self.cases)} misbehave",
                f"Calm: {self.calm.seconds:.0f} s. Chaos: {self.chaos.seconds:.0f} s, with limits of {self.limit} s",
                f"{struck.total()} faults: {_listed(struck)}",
                f"Outcomes: {_listed(Counter(record['outcome'] for record in records))}",
                f"Flags: {_listed(Counter(flag for record in records for flag in record['flags']))}",
                f"Rollouts with more than one attempt: {sum(record['attempts'] > 1 for record in records)}",
                *(f"Error in {name}: {error}" for name, error in self.chaos.errors.items()),
            ]
        )


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())
