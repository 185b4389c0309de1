"""Find and stop the processes that an agent has left running in a sandbox that its tests share."""

from __future__ import annotations

from collections.abc import Set

from uni_agent.sandbox import Sandbox

# Leaves out this script, and the idle shells and pipes through which commands arrive.
_FOR_EACH = """for p in /proc/[0-9]*; do
  line=; read -r -d '' line <$p/stat; fields=(${line##*) })
  [[ ${fields[0]:-Z} == Z || $p == /proc/$BASHPID || $p == /proc/$$ ]] && continue
  words=; while IFS= read -r -d '' word; do words+="$word "; done <$p/cmdline
  case $words in %s) [[ -p $p/fd/0 || -S $p/fd/0 ]] && continue; esac
  echo "${p#/proc/}:${fields[19]}%s"
done 2>/dev/null
"""
_CHANNELS = "*uni-agent-ready*|'cat '"
_AGENTS_SHELL = "*'--noediting +m -i '"
# Prints "id:start time" of each process. Ids alone are used again.
PROCESSES = _FOR_EACH % (f"{_CHANNELS}|{_AGENTS_SHELL}", "")
_WITH_SHELLS_AND_PARENTS = _FOR_EACH % (_CHANNELS, " ${fields[1]}")
TIMEOUT = 60
ROUNDS = 20  # a process may fork between being found and being stopped


async def running(sandbox: Sandbox) -> frozenset[str]:
    return frozenset(await _lines(sandbox, PROCESSES))


async def stop_others(sandbox: Sandbox, known: Set[str], services: Set[str]) -> bool:
    """Kill every process but the `known` ones, and the `services` with their descendants.

    The agent's idle shell goes too, since a job of its may look the same. Returns whether there was anything else.
    """
    busy, stopped = await running(sandbox), set[str]()
    for _ in range(ROUNDS):
        parents = dict(line.partition(" ")[::2] for line in await _lines(sandbox, _WITH_SHELLS_AND_PARENTS))
        spared = parents.keys() & services
        while children := {name for name in parents.keys() - spared if parents[name] in map(_id, spared)}:
            spared |= children
        if not (others := {name for name in parents.keys() - known - spared if _id(name).isdigit()}):
            break
        await sandbox.control(f"kill -KILL {' '.join(map(_id, others))}")
        stopped |= others
    return bool(stopped & busy)


async def _lines(sandbox: Sandbox, script: str) -> list[str]:
    return (await sandbox.exec(script, user="", timeout=TIMEOUT, tidy=True)).text.splitlines()


def _id(name: str) -> str:
    return name.partition(":")[0]
