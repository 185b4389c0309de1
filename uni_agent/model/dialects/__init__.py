"""The wire formats of model APIs. A `Dialect` says what a request and a reply mean in one of them."""

from uni_agent.model.dialects.base import Call, Dialect, Ending, Json, Reply
from uni_agent.model.dialects.chat import ChatDialect
from uni_agent.model.dialects.messages import MessagesDialect
from uni_agent.model.dialects.responses import ResponsesDialect

DIALECTS: dict[str, Dialect] = {"chat": ChatDialect(), "messages": MessagesDialect(), "responses": ResponsesDialect()}
BY_ROUTE = {dialect.route: dialect for dialect in DIALECTS.values()}

__all__ = ["BY_ROUTE", "DIALECTS", "Call", "Dialect", "Ending", "Json", "Reply"]
