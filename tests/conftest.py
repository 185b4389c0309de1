import os

# A missing image must not send the local provider to Docker Hub. Tests with a registry of their own turn pulls on.
os.environ["UNI_AGENT_PULL_POLICY"] = "never"


def pytest_collection_modifyitems(items):
    """The files with the longest tests go first, so that no process ends the suite alone."""
    longest = ("servers/", "training/", "install/", "verl_mode/", "chaos", "instances", "end_to_end", "cluster/")
    items.sort(key=lambda item: not any(part in item.nodeid.partition("::")[0] for part in longest))
