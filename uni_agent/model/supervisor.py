"""How the service watches and holds one attempt's model calls."""

from __future__ import annotations

import contextlib

from uni_agent.model.clock import Clock
from uni_agent.usage import Usage


class Supervisor:
    """This one lets every request through, and keeps nothing. The service passes a subclass."""

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Goes around one call of the model, with its retries. Entering waits for as long as the scheduler holds it.

        A request that is made while a tool runs is no turn, and is never held: that tool runs on the agent's clock.
        """
        return contextlib.nullcontext()

    def request(self, clock: Clock) -> contextlib.AbstractAsyncContextManager[None]:
        """Goes around each HTTP request for a reply, until the reply has been read to its end.

        Entering waits during a pause, with the agent's clock stopped. It raises a Fault if that is too long.
        """
        return contextlib.nullcontext()

    def replied(self, usage: Usage, *, main: bool = True) -> None:
        """Called for each reply. `main` says whether it belongs to the agent's main conversation."""
