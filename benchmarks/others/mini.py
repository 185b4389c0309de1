"""Usage: mini.py BASE_URL ROLLOUTS FOLDER. One thread for each rollout, as mini-swe-agent's own batch runner has."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

url, count, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
os.environ.update(
    MSWEA_CONFIGURED="true",
    MSWEA_COST_TRACKING="ignore_errors",
    MSWEA_GLOBAL_CONFIG_DIR=str(folder),
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_API_KEY="none",
    OPENAI_API_BASE=url,
)


def main():
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    config = get_config_from_spec("mini.yaml")
    # Among hundreds of threads a request now and then hangs, which by default would add ten minutes.
    config["model"].setdefault("model_kwargs", {})["timeout"] = 60

    def rollout(number):
        settings = {**config["agent"], "step_limit": 0, "cost_limit": 0, "output_path": folder / f"{number}.json"}
        agent = DefaultAgent(
            get_model("openai/scripted", config["model"]), LocalEnvironment(cwd=str(folder)), **settings
        )
        return agent.run("Say hi.")["exit_status"]

    with ThreadPoolExecutor(count) as threads:
        sys.exit(set(threads.map(rollout, range(count))) != {"Submitted"})


main()
