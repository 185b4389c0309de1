"""Find and stop the processes that an agent has left running in a sandbox that its tests share."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass

from uni_agent.errors import Wrecked
from uni_agent.sandbox import Sandbox

# Lists every process but those that carry this very command, which it does not know by name, since any process can
# take a name. They are the channel's bash, its ancestors, a `cat` beside it, or on veFaaS a process group of relays.
# A process that keeps moving to a new id can slip through a pass, so passes repeat until two in a row see no fork.
_SCAN = r"""{
read_stat() { line=; read -r -d '' line </proc/$1/stat; f=(${line##*) }); }
read_stat $$; parent=${f[1]} group=${f[2]} ours=" $BASHPID $$ " relayed=0 found= before=none
while ((f[1] > 0)); do ours+="${f[1]} "; read_stat ${f[1]}; done
[[ /proc/$group/fd/1 -ef /proc/$$/fd/0 ]] && relayed=1
for ((SECONDS = 0, pass = 0, quiet = 0; quiet < 2 && (pass < 10 || SECONDS < 2); pass++)); do
  ((pass)) || read -r before </proc/sys/kernel/ns_last_pid
  ((quiet)) || found=
  for p in /proc/[0-9]*; do
    id=${p#/proc/} idle=0 words=; read_stat $id
    [[ ! $line || $ours == *" $id "* ]] && continue
    [[ ${f[0]} == [ZX] ]] || ((f[6] & 4)) && ((f[17] < 2)) && continue  # it is exiting, and has no other thread
    ((f[1] == parent && parent > 1)) && [[ $p/fd/0 -ef /proc/$$/fd/1 ]] && continue
    ((relayed && f[2] == group)) && continue
    while IFS= read -r -d '' word; do words+="$word "; done <$p/cmdline
    case $words in
      'bash -c set -- '*uni-agent-ready* | 'dd '*of=/.uni-agent/*) idle=$relayed ;;
      *uni-agent-ready* | 'cat ' | *'--noediting +m -i ') [[ -p $p/fd/0 || -S $p/fd/0 ]] && idle=1 ;;
    esac
    found+="$id:${f[19]} ${f[1]} ${f[2]} $idle"$'\n'
  done
  now=none; read -r now </proc/sys/kernel/ns_last_pid
  if [[ $now == "$before" ]]; then ((++quiet)); else quiet=0 before=$now; fi
done; } 2>/dev/null
echo "${found}scanned $group $relayed $((quiet < 2))"
"""
_PROCESS = re.compile(r"^((\d+):\d+) (\d+) (\d+) ([01])$", re.MULTILINE)
_END = re.compile(r"^scanned (\d+) ([01]) ([01])$", re.MULTILINE)
TIMEOUT = 60
ROUNDS = 10  # a process may fork between being found and being stopped


@dataclass(frozen=True)
class Process:
    name: str  # "id:start time", since ids alone are used again
    id: int
    parent: int
    group: int
    idle: bool  # it looks like a shell or a pipe that waits for a command, which a job of the agent's can do too


@dataclass(frozen=True)
class Leftovers:
    processes: list[Process]
    groups: Set[int]  # the process groups that hold nothing else
    forking: bool  # some process never stopped forking, so the list may lack it

    @property
    def busy(self) -> bool:
        return self.forking or not all(process.idle for process in self.processes)

    def signal(self, name: str) -> str:
        """A script. A signal to a group also reaches the members that were forked after the search."""
        targets = [*(-group for group in self.groups), *(process.id for process in self.processes)]
        return f"kill -{name} -- {' '.join(map(str, targets))}"


async def running(sandbox: Sandbox) -> frozenset[str]:
    return frozenset(process.name for process in (await find(sandbox)).processes)


async def find(sandbox: Sandbox, known: Set[str] = frozenset(), services: Set[str] = frozenset()) -> Leftovers:
    """Every process but the `known` ones, and the `services` with their descendants."""
    done = await sandbox.exec(_SCAN, user="", timeout=TIMEOUT, tidy=True)
    if not (end := _END.search(done.text)):
        await sandbox.check()
        raise Wrecked("sandbox_wrecked", "the sandbox's processes cannot be listed")
    own_group, relayed, forking = map(int, end.groups())
    rows = {row[0]: row for row in _PROCESS.findall(done.text)}.values()
    listed = [Process(name, int(pid), int(parent), int(group), idle == "1") for name, pid, parent, group, idle in rows]
    spared = {each.id for each in listed if each.name in services}
    while children := {each.id for each in listed if each.parent in spared} - spared:
        spared |= children
    spared |= {each.id for each in listed if each.name in known}
    shared = {0, 1, own_group} | {each.group for each in listed if each.id in spared}
    # Where commands are relayed, a server in the sandbox runs a short process in its own group for each poll.
    others = [each for each in listed if each.id not in spared and not (relayed and each.group in shared)]
    return Leftovers(others, {each.group for each in others} - shared, bool(forking))


async def stop(sandbox: Sandbox, found: Leftovers, known: Set[str], services: Set[str] = frozenset()) -> Leftovers:
    """Kill what `find` has found, idle shells included, and what it finds next. Returns what is still left."""
    for _ in range(ROUNDS):
        if not found.processes:
            break
        await sandbox.control(found.signal("KILL"))
        found = await find(sandbox, known, services)
    return found
