"""How the service watches and holds one attempt's model calls."""

from __future__ import annotations

import contextlib

from uni_agent.usage import Usage


class Supervisor:
    """This one lets every request through, and keeps nothing. The service passes a subclass."""

    def request(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Goes around each HTTP request for a reply, retries included, until the reply has been read to its end.

        Entering waits during a pause or a hold, with the agent's clock stopped. It raises a Fault if that is too long.
        """
        return contextlib.nullcontext()

    def replied(self, usage: Usage) -> None:
        """Called for each reply."""
