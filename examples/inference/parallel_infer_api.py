"""The same command as `uni-agent run`. It also works from a clone in which the package is not installed."""

import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - no installer has checked it
    print(f"error: {sys.executable} is older than Python 3.11. Use a newer one, on every Ray node.", file=sys.stderr)
    sys.exit(2)

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from uni_agent.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
