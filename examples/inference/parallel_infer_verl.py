"""The same command as `uni-agent run-verl`. It also works from a clone in which the package is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from uni_agent.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-verl", *sys.argv[1:]]))
