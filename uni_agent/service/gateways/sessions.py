"""An attempt's side of the gateways: its session, and the token files that it leaves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from uni_agent.config import RolloutConfig
from uni_agent.errors import Fault
from uni_agent.gateway import Admin, Grant, SessionOptions, Trajectory
from uni_agent.gateway.wire.fields import SAMPLING
from uni_agent.model import Endpoint, ModelConfig
from uni_agent.results import layout
from uni_agent.results.recorder import Recorder

FORMAT_VERSION = 1  # of tokens.json and token_texts.json
DROP_TIMEOUT = 5


def session_options(model: ModelConfig) -> SessionOptions:
    """The task config's values. A session's beat its client's, so they hold for an agent that we cannot configure."""
    extra = {name: value for name, value in model.extra_body.items() if name in SAMPLING}
    return SessionOptions(model.sampling() | extra, model.max_total_tokens, model.max_tokens_per_turn)


@dataclass(frozen=True)
class GatewaySessions:
    """Where to ask for a session: the address of a `GatewayPool`. It can be pickled."""

    url: str
    admin_key: str = field(repr=False)
    timeout: float

    async def open(self, config: RolloutConfig, limits: Mapping[str, Any]) -> GatewaySession:
        options = dataclasses.replace(session_options(config.agent.model), **limits)
        async with _PoolClient(self.url, self.admin_key, self.timeout) as client:
            return GatewaySession(self, await client.create(options), config.agent.model.model_name)


class GatewaySession:
    def __init__(self, source: GatewaySessions, grant: Grant, model_name: str | None) -> None:
        self._source = source
        self._id = grant.session_id
        self._gateway = grant.base_url.rpartition("/sessions/")[0]
        # The pool's health, not this gateway's: a dead engine holds the run back, and a dead gateway costs a retry.
        self.endpoint = Endpoint(grant.base_url, grant.api_key, model_name, f"{source.url}/health", direct=True)

    async def finish(self, recorder: Recorder) -> list[Trajectory]:
        async with Admin(self._gateway, self._source.admin_key) as gateway:
            trajectories = await gateway.finalize(self._id)
        if recorder.folder:
            await self._save(trajectories, recorder)
        return trajectories

    async def move(self, replica: str) -> None:
        with contextlib.suppress(Fault):  # the next request will meet the same fault, and knows what to do
            async with Admin(self._gateway, self._source.admin_key, DROP_TIMEOUT) as gateway:
                await gateway.move(self._id, replica)

    async def drop(self) -> None:
        with contextlib.suppress(Fault):
            async with Admin(self._gateway, self._source.admin_key, DROP_TIMEOUT) as gateway:
                await gateway.delete(self._id)

    async def _save(self, trajectories: Sequence[Trajectory], recorder: Recorder) -> None:
        # Expert routing is hundreds of numbers a token, and only a trainer reads it.
        kept = [{key: value for key, value in each.items() if key != "routed_experts"} for each in trajectories]
        recorder.save(layout.TOKENS, orjson.dumps({"format_version": FORMAT_VERSION, "trajectories": kept}))
        ids = set[int]().union(*(each[part] for each in trajectories for part in ("prompt_ids", "response_ids")))
        try:
            async with _PoolClient(self._source.url, self._source.admin_key) as client:
                texts = await client.texts(sorted(ids))
        except Fault as fault:  # they are only for reading, and must not cost the agent's work
            recorder.log("tokens", f"{layout.TOKEN_TEXTS} is left out: {fault}")
        else:
            recorder.save(layout.TOKEN_TEXTS, orjson.dumps({"format_version": FORMAT_VERSION, "texts": texts}))


class _PoolClient(Admin):
    async def texts(self, ids: Sequence[int]) -> Any:
        return await self._call("POST", "/texts", orjson.dumps(ids))
