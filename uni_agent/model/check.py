"""Tries an endpoint with one real tool call, for `doctor`."""

from __future__ import annotations

from uni_agent.errors import Fault, Kind
from uni_agent.model.chat import Chat
from uni_agent.model.dialects import DIALECTS, Ending
from uni_agent.model.endpoint import Endpoint, ModelConfig
from uni_agent.model.link import ModelLink
from uni_agent.model.pool import ModelPool
from uni_agent.model.server import SHELL_TOOL
from uni_agent.timeouts import Timeout

TIMEOUT = 300
ASK = [{"role": "user", "content": "Call the shell tool now, with the command `echo ok`."}]
SERVER_PARSER = "Check the server's tool parser (vLLM: --enable-auto-tool-choice --tool-call-parser)"
GATEWAY_PARSER = "Check that --tool-parser fits the model"


async def check_endpoint(endpoint: Endpoint, config: ModelConfig, wire: str = "chat") -> str:
    """Say what was found, or raise a Fault that names the cause. `wire` is a key of DIALECTS."""
    dialect, pool = DIALECTS[wire], ModelPool(outage_timeout=1)
    link = ModelLink(pool, endpoint, config.model_copy(update={"max_retries": min(config.max_retries, 1)}))
    try:
        async with Timeout(TIMEOUT):
            reply = await Chat(link, dialect, ASK, [SHELL_TOOL]).ask()
            server = await link.server(dialect.route)
    except TimeoutError:
        raise Fault(Kind.MODEL_CONNECTION, f"it gave no reply in {TIMEOUT} s") from None
    finally:
        await pool.close()
    if reply.ending is Ending.CUT_OFF:
        raise Fault(Kind.SETUP_FAILED, "the model's reply was cut off. Raise agent.model.max_tokens_per_turn")
    if not reply.calls or any(call.problem for call in reply.calls):
        fix = GATEWAY_PARSER if server.is_gateway else SERVER_PARSER
        raise Fault(Kind.SETUP_FAILED, f"the model replied, but with no tool call that can be used. {fix}")
    context = f", and its context is {server.context:,} tokens" if server.context else ""
    return f"the model called a tool over /{dialect.route}{context}"
