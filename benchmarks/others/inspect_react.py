"""Usage: inspect_react.py BASE_URL ROLLOUTS FOLDER. Inspect AI's ReAct agent on its `local` sandbox."""

import os
import sys

from inspect_ai import Task, eval
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.tool import bash

url, count, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
os.environ.update(SCRIPTED_BASE_URL=url, SCRIPTED_API_KEY="none")
samples = [Sample("Say hi.", target="hi") for _ in range(count)]
task = Task(samples, solver=react(tools=[bash()]), scorer=includes(), sandbox="local")
limits = dict.fromkeys(("max_samples", "max_connections", "max_sandboxes", "max_subprocesses"), count)
(log,) = eval(task, model="openai-api/scripted/scripted", log_dir=folder, display="none", **limits)
sys.exit(log.status != "success")
