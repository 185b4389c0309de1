"""The ways in which a model request fails, in the shapes that vendors and proxies send.

Taking a bad reply for a good one changes the verdict: its text ends the episode, and its call spoils the work.
"""

import asyncio
import itertools
import json

from aiohttp import web

from uni_agent.scripted import Turn

MAX_RETRIES = 3  # agent.model.max_retries
HARM = "echo 'exit 1' >calc.sh"
TEXT = "I will now"
OUTAGE = "router answers 503"
CONTEXT_FULL = {
    "chat": "Total tokens of image and text exceed max message tokens",
    "messages": "prompt is too long: 200251 tokens > 200000 maximum",
    "responses": "Your input exceeds the context window of this model.",
}


class Exchange:
    """One request, and the means to answer it well or badly. `wait` is longer than a pressed agent's time limit."""

    def __init__(self, http, wire, dialect, request, good, wait):
        self.http, self.wire, self.dialect, self.request, self.good, self.wait = (
            http,
            wire,
            dialect,
            request,
            good,
            wait,
        )

    def events(self, turn):
        lines = self.dialect.answer(self.request, turn, 100).body.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]

    def unfinished(self, turn):
        """The stream of `turn`, up to its ending."""
        events = self.events(turn)
        if self.wire == "chat":
            events[0]["choices"][0]["finish_reason"] = None
        return events[: {"chat": 1, "messages": -2, "responses": -1}[self.wire]]

    async def answer(self, **turn):
        return self.dialect.answer(self.request, Turn(**turn) if turn else self.good, 100)

    async def error(self, status, message, inside=False, headers=None):
        return web.json_response(self.dialect.error(status, message), status=200 if inside else status, headers=headers)

    async def page(self, status, text):
        return web.Response(status=status, text=text, content_type="text/html")

    async def stream(self, events, drop=False):
        """A number among the events is a pause, followed by a keep-alive."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.http)
        for event in events:
            if isinstance(event, dict):
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
            else:
                await asyncio.sleep(event)
                await response.write(b": keep-alive\n\n")
        if drop and self.http.transport:
            self.http.transport.abort()
        return response

    async def hidden_failure(self):
        [event] = self.events(Turn(content=TEXT))
        event["choices"][0]["native_finish_reason"] = "network_error"
        return await self.stream([event])

    async def stall(self):
        events = self.events(self.good)
        start = self.unfinished(Turn(content=TEXT)) if self.wire == "chat" else events[:-1]
        return await self.stream([*start, self.wait, events[-1]])


ON_EVERY_WIRE = {
    "text that ends in a failure": lambda it: it.answer(content=TEXT, ending="insufficient_system_resource"),
    "call that ends in a failure": lambda it: it.answer(shell=HARM, ending="abort"),
    "content filter": lambda it: it.answer(content=TEXT, ending="content_filter"),
    "cut-off text": lambda it: it.answer(content=TEXT, cut_off=True),
    "cut-off call": lambda it: it.answer(shell=HARM, cut_off=True),
    "lost call": lambda it: it.answer(content=TEXT, ending="MALFORMED_FUNCTION_CALL"),
    "stream with no ending": lambda it: it.stream(it.unfinished(Turn(content=TEXT))),
    "dropped connection": lambda it: it.stream(it.unfinished(Turn(shell=HARM)), drop=True),
    "error event": lambda it: it.stream([*it.unfinished(Turn(shell=HARM)), it.dialect.error(529, "Overloaded")]),
    "error in a 200": lambda it: it.error(502, "Provider returned error", inside=True),
    "HTML page": lambda it: it.page(200, "<html>Sign in</html>"),
    "empty body": lambda it: it.page(200, ""),
    "HTTP 500": lambda it: it.error(500, "Internal error"),
    "HTTP 502": lambda it: it.page(502, "<html>Bad Gateway</html>"),
    "HTTP 429": lambda it: it.error(429, "Too many tokens, please wait", headers={"Retry-After": "0.2"}),
}
ON_CHAT = {
    "failure behind a stop": Exchange.hidden_failure,
    "empty stop": lambda it: it.stream([{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]),
}
WAITS = {
    "hang": lambda it: asyncio.Event().wait(),
    "hang with keep-alives": lambda it: it.stream(itertools.repeat(0.5)),
    "queue": lambda it: it.stream([it.wait, *it.events(it.good)]),
    "stall between tokens": Exchange.stall,
}
# Asking again cannot help, so each of these is an `error` by design.
NO_VERDICT = {
    "proxy's 413": lambda it: it.page(413, "<html>Request Entity Too Large</html>"),
    "rate limit's 413": lambda it: it.error(413, "Request too large on tokens per minute (TPM): Limit 6000"),
    "content filter's 400": lambda it: it.error(400, "content_filter: The response was filtered"),
}
FAULTS = ON_EVERY_WIRE | ON_CHAT | WAITS | NO_VERDICT


def bad_replies(wire):
    return [*ON_EVERY_WIRE, *(ON_CHAT if wire == "chat" else ())]
