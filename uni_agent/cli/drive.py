"""Run a batch from a terminal. This handles signals, the summary, the command that resumes, and the exit status."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence

from uni_agent.batch.blocking import new_loop
from uni_agent.batch.job import Job
from uni_agent.batch.launch import BatchRunner
from uni_agent.batch.manifest import SECRET, URL_LOGIN
from uni_agent.cli.progress import Progress, log_to_terminal, say
from uni_agent.model.endpoint import SECRET_PARAMETER
from uni_agent.results.result import printable, summary


def drive(job: Job, argv: Sequence[str], *, id_flag: str = "--run-id", list_rollouts: bool = False) -> int:
    options, progress = job.options, Progress(job.options.outage_timeout)
    launch = BatchRunner(job, progress.on_event)
    with log_to_terminal(), asyncio.Runner(loop_factory=new_loop) as runner:
        interrupted = runner.run(_until_done_or_signalled(launch, progress))
    if not (result := launch.result):
        return 130
    for rollout in result["rollouts"] if list_rollouts else ():
        print(f"  {rollout['instance_id']:12}{rollout['outcome'].replace('_', ' '):14}{rollout['steps']} steps")
    print(summary(result), flush=True)
    for line in (*(f"  {line}" for line in progress.throughput.lines()), *job.notes):
        print(printable(line), flush=True)
    if options.result_path:
        say(f"Result: {options.result_path}")
    if result["stopped"]:
        say("Stopped: " + printable(result["stopped"]))
    unfinished = not result["complete"] or result["counts"]["error"] or result["stopped"]
    if unfinished and options.log_folder:
        command = resume_command(argv, id_flag, options.run_id, str(options.log_folder))
        say(f"To run what has no verdict yet:\n  {command}")
    return 130 if interrupted else int(bool(unfinished))


async def _until_done_or_signalled(launch: BatchRunner, progress: Progress) -> bool:
    task, showing = asyncio.create_task(launch.run()), asyncio.create_task(progress.show())

    def interrupt() -> None:
        if task.cancelling():
            say("Still stopping the sandboxes. If you kill this process, `uni-agent clean` removes what is left.")
        else:
            say("Stopping the sandboxes...")
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    showing.cancel()
    return task.cancelled()


def resume_command(argv: Sequence[str], id_flag: str, run_id: str, log_dir: str) -> str:
    """The command as typed, less any key, with the run named."""
    kept: list[str] = []
    words, had_key = iter(argv), False
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in ("--api-key", id_flag, "--log-dir", "--set"):
            kept.append(word)
            continue
        value = value if equals else next(words, "")
        name = value.partition("=")[0]
        if flag == "--api-key" or (flag == "--set" and name == "agent.model.api_key"):
            had_key = True
        elif flag == "--set":
            is_secret = SECRET.search(name.rpartition(".")[2]) or name.startswith("agent.model.headers.")
            kept += [flag, f"{name}=..." if is_secret else value]
    script = sys.argv[0]
    if script.endswith("__main__.py"):
        program = [sys.executable, "-m", "uni_agent"]
    elif os.path.basename(script).startswith("parallel_infer_"):
        program, kept = [sys.executable, script], kept[1:]
    else:
        program = [script if os.path.basename(script) == "uni-agent" else "uni-agent"]
    command = shlex.join([*program, *map(_without_url_keys, kept), "--log-dir", log_dir, id_flag, run_id])
    return command + ("  # with your key in API_KEY" if had_key else "")


def _without_url_keys(word: str) -> str:
    if "://" not in word:
        return word
    word = URL_LOGIN.sub("...", word)
    return re.sub(
        r"([?&][^=&]*=)[^&]*", lambda pair: f"{pair[1]}..." if SECRET_PARAMETER.search(pair[1]) else pair[0], word
    )
