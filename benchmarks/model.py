"""A scripted model that costs almost nothing, so that the harness is what is measured. It notes when it is asked."""

import asyncio
import json
import re
import threading
import time

import uvloop

LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
TURN = b"call_turn_"


class LeanModel:
    """Answers `turns - 1` times with `echo hi`, and then ends the episode as `ending` (a tool and its arguments)."""

    def __init__(self, turns, tool, ending, delay=0.0, hold_for=0):
        self.turns, self.tool, self.ending, self.delay = turns, tool, ending, delay
        self.hold_for = hold_for  # answer nobody until this many have asked
        self.asked_at = []
        self.request_bytes = 0
        self.on_turn = lambda turn: None
        self._held = []

    def __enter__(self):
        self.loop = uvloop.new_event_loop()
        listen = self.loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=4096)
        self.server = self.loop.run_until_complete(listen)
        self.base_url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}/v1"
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        return self

    def __exit__(self, *exc_info):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.server.close()

    def asked(self, request, transport):
        self.asked_at.append(time.perf_counter())
        self.request_bytes += len(request)
        last = request.rfind(TURN) + len(TURN)
        turn = int(request[last : last + 6]) + 1 if last >= len(TURN) else 1
        self.on_turn(turn)
        self._held.append((transport, self._reply(turn)))
        if len(self.asked_at) >= self.hold_for:
            for waiting, reply in self._held:
                self.loop.call_later(self.delay, _send, waiting, reply) if self.delay else _send(waiting, reply)
            self._held.clear()

    def _reply(self, turn):
        name, arguments = (self.tool, {"command": "echo hi"}) if turn < self.turns else self.ending
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"{TURN.decode()}{turn:06}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "Next.", "tool_calls": [call]}
        completion = {
            "id": "c",
            "object": "chat.completion",
            "created": 0,
            "model": "scripted",
            "choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        }
        body = json.dumps(completion).encode()
        return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def _send(transport, reply):
    if not transport.is_closing():
        transport.write(reply)


class _Connection(asyncio.Protocol):
    def __init__(self, model):
        self.model, self.data, self.size = model, bytearray(), None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.data += data
        if self.size is None and (end := self.data.find(b"\r\n\r\n")) >= 0:
            length = LENGTH.search(self.data, 0, end)
            self.size = end + 4 + (int(length[1]) if length else 0)
        if self.size is not None and len(self.data) >= self.size:
            request, self.data, self.size = self.data, bytearray(), None
            if request.startswith(b"GET"):  # a question about the served models, which is no turn
                self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            else:
                self.model.asked(request, self.transport)
