"""What the tests plug into verl mode: an engine that follows a script, an agent that forks, and a judge."""

import asyncio
import json
import os
import random
import re
from pathlib import Path

import numpy

from tests.support.engine import Record, ScriptedEngine
from tests.support.qwen import IM_END, call_text
from uni_agent.agents import Agent
from uni_agent.gateway import Engine, Output
from uni_agent.model.chat import Chat
from uni_agent.model.dialects import DIALECTS
from uni_agent.results.record import Stop

ENGINE = "tests.verl_mode.scripted:Scripted"
FOLDER = "SCRIPTED_FOLDER"  # the variable that names where records.jsonl, fix.diff and `go` lie


def routing(ids):
    """Two layers of two experts, which follow from each token. Like a real engine's, it leaves out the last token."""
    return (numpy.array(ids[:-1])[:, None, None] + numpy.arange(4).reshape(2, 2)) % 300


def records(folder, marker):
    """What was sampled for the prompts that hold `marker`."""
    path = Path(folder, "records.jsonl")
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])  # whole lines only
    return [Record(**line["record"]) for line in lines if marker in line["text"]]


class Scripted(Engine):
    """It runs one command, and then says that it is done. Words in the task's name change that."""

    @classmethod
    def from_settings(cls, settings):
        engine = cls()
        engine.speller, engine.folder = ScriptedEngine(model_path=settings.model_path), Path(os.environ[FOLDER])
        return engine

    async def generate(self, generation):
        prompt = generation.prompt.tolist()
        text = self.speller.tokenizer.decode(prompt, skip_special_tokens=False)
        task = "".join(re.findall(r"Task ([\w-]+)\.", text))
        first = text.count("<|im_start|>assistant") == 1
        whole = [*self.speller.split(self._reply(text, task, first)), IM_END]
        ids = whole[: generation.max_tokens]
        record = Record(prompt, dict(generation.sampling), ids, [-random.randint(1, 999) / 256 for _ in ids])
        with open(self.folder / "records.jsonl", "a") as log:
            log.write(json.dumps({"text": text, "record": vars(record)}) + "\n")
        while "held" in task and not first and not (self.folder / "go").exists():
            await asyncio.sleep(0.05)
        finish = "abort" if "aborted" in task and not first else "stop" if ids == whole else "length"
        yield Output(ids, record.logprobs, finish, routed_experts=routing(prompt + ids))

    def _reply(self, text, task, first):
        if "wordy" in task or "At length" in text:
            return "On and on. " * 300
        if not first or "<tools>" not in text:
            return "Done."
        command = "touch done" if task else f"git apply <<'END'\n{(self.folder / 'fix.diff').read_text()}END"
        return call_text("qwen3_coder", "Bash" if "<name>Bash</name>" in text else "shell", command=command)


class TwoTalks(Agent):
    """Two conversations that share nothing, of which the first is the longer."""

    async def run(self, episode):
        for question in ("At length, please.", "Briefly."):
            await Chat(episode.model, DIALECTS["chat"], [{"role": "user", "content": question}], []).ask()
        await episode.sandbox.exec("touch /testbed/done")
        return Stop.FINISHED


def judge(data_source, solution_str, ground_truth, extra_info):
    if "unjudged" in str(extra_info):
        raise RuntimeError("the judge is out")
    return {"score": 0.25, "read": solution_str[-5:], "task_reward": extra_info.get("task_reward")}
