"""Protect the tests and the reward from the agent, whose sandbox they share."""

from __future__ import annotations

import itertools
import os
from collections.abc import Awaitable, Callable, Iterable

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.quoting import quote
from uni_agent.tasks import leftovers
from uni_agent.tasks.harbor.staging import as_root, must

LOGS = "/logs/verifier"
TEST_OUTPUT = f"{LOGS}/test-stdout.txt"
WATCH = 1.2  # seconds
LONG_WATCH = 10  # for an agent that left both a reward file and a process

# Root may lack the right to pass over modes, so they are opened first. No link is followed.
CLEAR = f"""[ -w / ] || chmod u+rwx /
if [[ -L /logs || ! -d /logs ]]; then rm -f /logs; mkdir /logs; fi; chmod 755 /logs
for p in /tests {LOGS}; do rm -rf $p 2>/dev/null || {{ chmod -R u+rwx $p; rm -rf $p; }}; done
mkdir -m 755 /tests {LOGS}
"""
LEFT = f"for p in {LOGS}/reward.{{txt,json}}; do if [[ -e $p || -L $p ]]; then echo left; fi; done\n"
# Decoys stand where the tests will be. Their access and change times are set to 1, so that a read or a write shows.
MOST_DECOYS = 200
DECOY_TESTS = """mark=decoy-$RANDOM-$RANDOM-$RANDOM
for p in "${decoys[@]}"; do mkdir -p "${p%/*}"; echo "# $mark" >"$p"; done
touch -d @1 "${decoys[@]}"
"""
# On overlayfs, `cp` and `cat` leave the access time as it is, so look for copies of the decoys too.
FIND_COPIES = """find "$PWD" /tmp -xdev -maxdepth 4 -path /tests -prune -o -type f -cmin -1 -size -1000k \\
  -exec grep -lF "$mark" {} + 2>/dev/null | read -r && exit 0
"""
# These fail if a process has been quicker, whose reward they would otherwise hide.
DECOY_REWARDS = f"""set -C; echo 0 >{LOGS}/reward.txt; echo '{{"reward": 0}}' >{LOGS}/reward.json; : >{TEST_OUTPUT}
set +C
"""
PAUSE = "bash -c 'sleep 0.2; :' /tests/test.sh"  # a process that waits for the tests to start sees them running
STATE = f"""state() {{
  stat -c "$times" "${{decoys[@]}}" 2>&1 | tr ' ' '\\n' | sort -u
  for p in {LOGS}/reward.{{txt,json}}; do
    [[ -L $p ]] && echo link; if [[ -f $p ]]; then head -c 99 $p; elif [[ -e $p ]]; then echo other; fi
  done 2>/dev/null
}}
"""


def _tampering(how: str) -> Wrecked:
    return Wrecked("reward_tampering", f"a process that the agent left running {how}")


class Guard:
    """Raises Wrecked where the tests' verdict could not be trusted."""

    def __init__(self, sandbox: Sandbox, agent_user: str, verifier_user: str) -> None:
        self._sandbox = sandbox
        self._verifier_user = verifier_user
        self._can_lock = agent_user not in ("", verifier_user)
        self._before: frozenset[str] = frozenset()
        self._image_tests = f"/.uni-agent-{os.urandom(6).hex()}"  # a copy of the /tests that the image came with
        self.found_reward = self.found_processes = self.stopped_processes = self._has_tested = False

    async def before_agent(self) -> None:
        script = f"[ ! -d /tests ] || cp -a /tests/. {self._image_tests}"
        await must(self._sandbox, Kind.SETUP_FAILED, "copy the image's /tests", script)
        self._before = await leftovers.running(self._sandbox)

    async def before_tests(self, tests: Iterable[str], needs_processes: Callable[[], Awaitable[bool]]) -> None:
        """Leave /tests as the image had it, and the folder for the reward empty. `tests` names the files to come.

        A process of the agent's that could read or change them is stopped, unless the task needs running processes.
        """
        if not self._has_tested:  # tests that run again find their own reward
            self.found_reward = bool(await must(self._sandbox, Kind.GRADING_FAILED, f"read {LOGS}", LEFT))
        self._has_tested = True
        found = await self._look()
        if running := found.busy:
            decoys = ["test.sh", *itertools.islice(tests, MOST_DECOYS)]
            if await self._touched(decoys, LONG_WATCH if self.found_reward else WATCH, before_tests=True):
                raise _tampering("read or changed the tests, or changed the reward")
            self.found_processes = (await self._look()).busy  # one that was just ending is no service
            if not self._can_lock and not await needs_processes() and not await self.stop_processes():
                raise _tampering("cannot be stopped")
        else:  # what looks like an idle shell may be a job
            running = (await leftovers.stop(self._sandbox, found, self._before)).busy
        restore = f'shopt -s dotglob nullglob; for p in {self._image_tests}/*; do cp -a "$p" /tests; done'
        await self._clear(restore, running)

    async def before_separate_tests(self) -> None:
        """In a sandbox that the agent never had, only the folder for the reward is cleared."""
        await must(self._sandbox, Kind.GRADING_FAILED, f"clear {LOGS}", f"rm -rf {LOGS}; mkdir -m 777 {LOGS}")
        self._before = await leftovers.running(self._sandbox)

    async def after_tests(self) -> None:
        """Call with the reward already read, since this removes it."""
        if (await self._look()).busy and await self._touched(["test.sh"], WATCH, before_tests=False):
            raise _tampering("wrote a reward")

    async def stop_processes(self) -> bool:
        """Stop every process that has started since the agent did, and return whether that worked."""
        self.stopped_processes = True
        found = await self._look()
        if found.busy:
            await as_root(self._sandbox, f"{found.signal('TERM')}; sleep 1")
            found = await self._look()
        return not (await leftovers.stop(self._sandbox, found, self._before)).forking

    async def _look(self) -> leftovers.Leftovers:
        return await leftovers.find(self._sandbox, self._before)

    async def _clear(self, then: str, running: bool) -> str:
        script = CLEAR
        if self._verifier_user:
            script += f"chown -- {quote(self._verifier_user)} /tests {LOGS}\n"
        if running and self._can_lock:
            script += "chmod 700 /tests\n"
        else:  # open, as in Harbor, for tests that change their user
            script += f"chmod 777 {LOGS}\n"
        done = await as_root(self._sandbox, f"set -e\n{script}{then}")
        if not done.ok:
            await self._sandbox.provider.check()
            if done.timed_out or "No space left" in done.text:
                raise Fault(Kind.GRADING_FAILED, f"cannot clear /tests and {LOGS}: {done.tail() or 'it took too long'}")
            raise Wrecked("reward_tampering" if running else "sandbox_wrecked", f"cannot clear {LOGS}: {done.tail()}")
        return done.text

    async def _touched(self, decoys: list[str], seconds: float, *, before_tests: bool) -> bool:
        """Watch decoy tests and the reward files, and return whether any process touched them.

        After the tests, only writes count: a process that the tests started may well read them.
        """
        paths = " ".join(quote(f"/tests/{name}") for name in decoys)
        script = f"decoys=({paths}); times='{'%X %Y' if before_tests else '%Y'}'\n{DECOY_TESTS}"
        expected = '1\n0\n{"reward": 0}' if before_tests else "1"
        script += f"{DECOY_REWARDS if before_tests else ''}set +e\n{STATE}"
        script += f"for _ in {{1..{round(seconds / 0.2)}}}; do {PAUSE}\n"
        script += f"  [[ $(state) == {quote(expected)} ]] || exit 0\ndone\n"
        script += f"{FIND_COPIES if before_tests else ''}echo quiet"
        return not (await self._clear(script, running=True)).endswith("quiet\n")
