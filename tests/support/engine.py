"""A scripted engine that speaks vLLM's and SGLang's wire formats, and samples its text in unusual token splits.

tests/servers/test_tokens.py checks its answers and its limits against the real servers'. In a test:

    async with ScriptedEngine(["first reply", Reply("second", finish="abort")]) as engine:   # or a callable
        ...  # engine.url, engine.records

As a process, which prints its URL, appends each record to a JSON Lines file and serves them at GET /records:

    python -m tests.support.engine --model-path FOLDER --replies FILE [--records FILE] [--port P]

FILE is a JSON list, where a prompt that holds N earlier replies gets entry N (so attempts can run side by side), or
a Python file with `def reply(prompt: str) -> str | Reply`.
"""

import argparse
import asyncio
import dataclasses
import inspect
import json
import random
import runpy
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from tests.support.qwen import IM_END, MAX_MODEL_LEN, load_tokenizer, spell
from uni_agent.gateway.logprobs import PROBE_PROMPT

SGLANG_KEYS = {
    *("max_new_tokens", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "sampling_seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
SGLANG_MARGIN = 6  # its longest prompt is so many tokens shorter than its context


@dataclass
class Reply:
    text: str = ""
    finish: str | dict = "stop"  # or "abort", "die" to drop the connection after the tokens, or SGLang's finish_reason
    status: int = 200  # any other is answered at once, with `text` as the message
    logprobs: str = "all"  # or "none", "fewer", "logits", or "floor" for vLLM's form of minus infinity
    gate: asyncio.Event | None = None  # it waits for this ...
    gate_at: int = 0  # ... after so many tokens
    ids: list[int] | None = None  # these very tokens, in place of `text` and a stop token


@dataclass
class Record:
    prompt: list[int]
    params: dict
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None  # "hung up" if the client did


def by_turn(replies):
    """A script that answers by how many replies the prompt holds already. The last entry repeats."""
    return lambda prompt: replies[min(prompt.count("<|im_start|>assistant") - 1, len(replies) - 1)]


def assert_exact(trajectory, records):
    """Every prompt is a prefix of the trajectory, and mask 1 and the logprobs lie on just the sampled ids."""
    ids = trajectory["prompt_ids"] + trajectory["response_ids"]
    mask, logprobs = [0] * len(ids), [0.0] * len(ids)
    assert trajectory["prompt_ids"] == records[0].prompt
    for record in records:
        start, end = len(record.prompt), len(record.prompt) + len(record.sampled)
        assert ids[:end] == record.prompt + record.sampled
        mask[start:end], logprobs[start:end] = [1] * len(record.sampled), record.logprobs
    assert end == len(ids)
    assert trajectory["response_mask"] == mask[len(records[0].prompt) :]
    assert trajectory["response_logprobs"] == logprobs[len(records[0].prompt) :]


def read_records(path):
    with open(path) as lines:
        return [Record(**json.loads(line)) for line in lines]


class ScriptedEngine:
    """`script` is a list of replies, used up in order, or a function (which may be async) of the prompt's text."""

    def __init__(self, script=(), model_path=None, *, port=0, max_model_len=MAX_MODEL_LEN, incremental=False, log=None):
        self.script = script if callable(script) else list(script)
        self.tokenizer = load_tokenizer(model_path)
        self.port = port
        self.max_model_len = max_model_len
        self.incremental = incremental  # SGLang's --incremental-streaming-output
        self.capacity = max_model_len  # the true limit, which a small KV cache puts below the one that SGLang lists
        self.truncate = False  # SGLang's --allow-auto-truncate
        self.logprobs_kind = None  # what the gateway's probe finds, if not the default of the server that it asks
        self.cached_tokens = None  # reported in each reply, as SGLang and vLLM's --enable-prompt-tokens-details do
        self.records = []
        self.aborted = []  # the ids given to SGLang's /abort_request
        self._log = log
        self._random = random.Random(0)

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/server_info", self._server_info)
        app.router.add_get("/records", self._records)
        app.router.add_post("/v1/completions", self._vllm)
        app.router.add_post("/generate", self._sglang)
        app.router.add_post("/abort_request", self._abort)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def split(self, text):
        """Ids that decode to `text`, and that the tokenizer would not choose: words, characters and tags come apart."""
        ids, tokenizer = [], self.tokenizer
        for token in tokenizer.encode(text, add_special_tokens=False).ids:
            spelled = tokenizer.id_to_token(token)
            at = self._random.randrange(len(spelled)) if self._random.random() < 0.5 and max(spelled) < "\u0200" else 0
            ids += [*spell(tokenizer, spelled[:at]), *spell(tokenizer, spelled[at:])] if at else [token]
        return ids

    async def _models(self, request):
        model = {"id": "scripted", "object": "model", "owned_by": "vllm", "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [model]})

    async def _server_info(self, request):
        return web.json_response({"max_req_len": self.capacity, "max_req_input_len": self.capacity - SGLANG_MARGIN})

    async def _records(self, request):
        return web.Response(body=orjson.dumps(self.records), content_type="application/json")

    async def _abort(self, request):
        self.aborted.append((await request.json())["rid"])
        return web.Response()

    async def _vllm(self, request):
        body = orjson.loads(await request.read())
        record = Record(body.pop("prompt"), body)
        if body.get("model", "scripted") != "scripted":
            return _error(404, "The model does not exist.")
        if body.get("temperature", 1) > 2:
            return _error(400, f"temperature must be in [0, 2], got {float(body['temperature'])}.")
        if problem := _vllm_overflow(len(record.prompt), body.get("max_tokens", 16), self.capacity):
            return _error(400, problem)
        max_tokens = min(body.get("max_tokens", 16), self.capacity - len(record.prompt))

        def event(start, end, finish, logprobs):
            choice = {"index": 0, "text": "", "finish_reason": finish, "logprobs": None}
            if body.get("logprobs") is not None and logprobs is not None:
                choice["logprobs"] = {"token_logprobs": logprobs[start:end]}
            if body.get("return_token_ids"):
                choice |= {"prompt_token_ids": None if start else record.prompt, "token_ids": record.sampled[start:end]}
            return {"object": "text_completion", "choices": [choice]} | ({} if body.get("stream") else self._usage())

        return await self._answer(request, record, max_tokens, body.get("stop_token_ids"), event)

    def _usage(self):
        return {"usage": {"prompt_tokens_details": self.cached_tokens and {"cached_tokens": self.cached_tokens}}}

    async def _sglang(self, request):
        body = orjson.loads(await request.read())
        record, sampling = Record(body.pop("input_ids"), body), body["sampling_params"]
        if unknown := set(sampling) - SGLANG_KEYS:
            return web.json_response({"error": f"unknown field `{min(unknown)}`"}, status=400)
        if sampling.get("top_k") == 0:
            message = "top_k must be -1 (disable) or at least 1, got 0."
            return web.json_response({"error": {"message": message}}, status=400)
        max_tokens = sampling.get("max_new_tokens", 128)
        if self.truncate:
            del record.prompt[self.capacity - SGLANG_MARGIN :]
            max_tokens = min(max_tokens, self.capacity - len(record.prompt))
        if message := _sglang_overflow(len(record.prompt), max_tokens, self.capacity):
            if not body.get("stream"):
                return web.json_response({"error": {"message": message}}, status=400)
            data = b"data: %b\n\ndata: [DONE]\n\n" % _error(400, message).body
            return web.Response(body=data, content_type="text/event-stream")

        def event(start, end, finish, logprobs):
            start = start if self.incremental else 0
            reason = {"type": finish} if isinstance(finish, str) else finish
            meta = {"id": body.get("rid"), "finish_reason": reason}
            meta |= {"prompt_tokens": len(record.prompt), "completion_tokens": end}
            meta["cached_tokens"] = self.cached_tokens or 0
            if body.get("return_logprob") and logprobs is not None:
                pairs = zip(logprobs[start:end], record.sampled[start:end], strict=False)
                meta["output_token_logprobs"] = [[logprob, token, None] for logprob, token in pairs]
            return {"text": "", "output_ids": record.sampled[start:end], "meta_info": meta}

        return await self._answer(request, record, max_tokens, sampling.get("stop_token_ids"), event)

    async def _choose(self, record):
        if callable(self.script):
            reply = self.script(self.tokenizer.decode(record.prompt, skip_special_tokens=False))
            reply = await reply if inspect.isawaitable(reply) else reply
        else:
            reply = self.script.pop(0) if self.script else Reply("The script has no more replies.", status=400)
        return Reply(reply) if isinstance(reply, str) else reply

    async def _answer(self, request, record, max_tokens, stop_ids, event):
        if tuple(record.prompt) == PROBE_PROMPT:
            return self._answer_probe(record, event)
        reply = await self._choose(record)
        if reply.status != 200:
            return _error(reply.status, reply.text)
        ids = reply.ids or self.split(reply.text) + (stop_ids or [IM_END])[: reply.finish == "stop"]
        finish = "length" if len(ids) > max_tokens else reply.finish
        record.sampled = ids[:max_tokens]
        record.logprobs = [-self._random.uniform(0.001, 5) for _ in record.sampled]
        self.records.append(record)
        if self._log:
            with open(self._log, "ab") as log:
                log.write(orjson.dumps(dataclasses.replace(record, finish=finish)) + b"\n")
        try:
            response = await self._send(request, record, reply, finish, event)
        except (asyncio.CancelledError, ConnectionError):
            record.finish = record.finish or "hung up"
            raise
        return response

    def _answer_probe(self, record, event):
        """The gateway's test of the kind of logprobs uses no reply of the script, and leaves no record."""
        sglang = "sampling_params" in record.params
        temperature = record.params.get("sampling_params", record.params)["temperature"]
        kind = self.logprobs_kind or ("temperature" if sglang else "raw")
        record.sampled = [0]
        logprob = {"raw": -2.0, "temperature": -2.0 * temperature, "processed": 0.0}[kind]
        return web.json_response(event(0, 1, "length", [logprob]))

    async def _send(self, request, record, reply, finish, event):
        total = len(record.sampled)
        faulty = {"none": None, "fewer": record.logprobs[:-1], "floor": [-9999.0] * total, "logits": [7.5] * total}
        logprobs = record.logprobs if reply.logprobs == "all" else faulty[reply.logprobs]
        if not record.params.get("stream"):
            if reply.gate:
                await reply.gate.wait()
            record.finish = finish
            if finish == "die":
                request.transport.close()
            return web.Response(body=orjson.dumps(event(0, total, finish, logprobs)), content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        start = 0
        while True:
            if reply.gate and start >= reply.gate_at:
                await reply.gate.wait()
            end = min(total, start + self._random.randint(1, 3))
            record.finish = finish if end == total else None
            data = event(start, end, None if finish == "die" else record.finish, logprobs)
            await response.write(b"data: %b\n\n" % orjson.dumps(data))
            await asyncio.sleep(0)
            if (start := end) == total:
                break
        if finish == "die":
            request.transport.close()
        else:
            if (record.params.get("stream_options") or {}).get("include_usage"):
                await response.write(b"data: %b\n\n" % orjson.dumps({"choices": [], **self._usage()}))
            await response.write_eof(b"data: [DONE]\n\n")
        return response


def _vllm_overflow(prompt, max_tokens, limit):
    if max_tokens > limit:
        return f"max_tokens={max_tokens} cannot be greater than max_model_len={limit}."
    if prompt > limit:
        return f"This model's maximum context length is {limit} tokens. However, your prompt contains at least"
    return "max_tokens must be at least 1, got 0." if prompt == limit or not max_tokens else None


def _sglang_overflow(prompt, max_tokens, limit):
    sentence = "This model's maximum context length is {} tokens on this server."
    if prompt > (most := limit - SGLANG_MARGIN):
        problem = f"Input length ({prompt} tokens) exceeds the maximum allowed length ({most} tokens)."
        return f"{problem} {sentence.format(most)}"
    if prompt + max_tokens > limit:
        return (
            f"Requested token count exceeds the model's maximum context length. {sentence.format(limit)} "
            f"You requested a total of {prompt + max_tokens} tokens: {prompt} tokens from the input messages and "
            f"{max_tokens} tokens for the completion."
        )
    return None


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


async def _serve(args):
    if args.replies.endswith(".py"):
        script = runpy.run_path(args.replies)["reply"]
    else:
        with open(args.replies) as file:
            script = by_turn([Reply(**each) if isinstance(each, dict) else each for each in json.load(file)])
    options = {"port": args.port, "max_model_len": args.max_model_len, "log": args.records}
    async with ScriptedEngine(script, args.model_path, **options) as engine:
        print(engine.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model-path")
    parser.add_argument("--replies", required=True)
    parser.add_argument("--records")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--max-model-len", type=int, default=MAX_MODEL_LEN)
    asyncio.run(_serve(parser.parse_args()))
