import sys

from uni_agent.cli.main import main

sys.exit(main())
