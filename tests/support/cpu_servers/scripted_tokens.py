"""Runs inside a server, and asks the test process which tokens to sample (see `Server.script`)."""

import json
import os
import urllib.request

SCRIPT_URL = os.environ.get("SCRIPT_URL")


def scripted_reply(prompt_ids):
    """The token ids of the scripted reply to this prompt, or None if the model is to sample its own."""
    if not SCRIPT_URL:
        return None
    with urllib.request.urlopen(SCRIPT_URL, json.dumps(prompt_ids).encode()) as response:
        return json.load(response)
