"""A scripted engine that speaks vLLM's and SGLang's wire formats, and samples its text in unusual token splits.

In a test:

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

from tests.support.qwen import MAX_MODEL_LEN, load_tokenizer, spell

SGLANG_KEYS = {
    *("max_new_tokens", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "sampling_seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


@dataclass
class Reply:
    text: str = ""
    finish: str | dict = "stop"  # or "abort", "die" to drop the connection after the tokens, or SGLang's finish_reason
    status: int = 200  # any other is answered at once, with `text` as the message
    logprobs: str = "all"  # or "none", "fewer", or "floor" for vLLM's form of minus infinity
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
        self.capacity = max_model_len  # SGLang's true limit, which a small KV cache puts below the one that it lists
        self.records = []
        self.aborted = []  # the ids given to SGLang's /abort_request
        self._log = log
        self._random = random.Random(0)

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/v1/models", self._models)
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
            at = self._random.randrange(len(spelled)) if self._random.random() < 0.5 else 0
            ids += [*spell(tokenizer, spelled[:at]), *spell(tokenizer, spelled[at:])] if at else [token]
        return ids

    async def _models(self, request):
        return web.json_response({"data": [{"id": "scripted", "max_model_len": self.max_model_len}]})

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
            return _error(400, "temperature must be in [0, 2].")

        def event(start, end, finish, logprobs):
            choice = {"index": 0, "text": "", "finish_reason": finish, "logprobs": None}
            if body.get("logprobs") is not None and logprobs is not None:
                choice["logprobs"] = {"token_logprobs": logprobs[start:end]}
            if body.get("return_token_ids"):
                choice |= {"prompt_token_ids": None if start else record.prompt, "token_ids": record.sampled[start:end]}
            return {"object": "text_completion", "choices": [choice]}

        return await self._answer(request, record, body.get("max_tokens", 16), body.get("stop_token_ids"), event)

    async def _sglang(self, request):
        body = orjson.loads(await request.read())
        record, sampling = Record(body.pop("input_ids"), body), body["sampling_params"]
        if unknown := set(sampling) - SGLANG_KEYS:
            return _error(400, f"Unexpected keyword arguments: {unknown}")
        if len(record.prompt) + sampling.get("max_new_tokens", 128) > self.capacity:
            message = (
                f"This model's maximum context length is {self.capacity} tokens on this server. "
                f"{len(record.prompt)} tokens from the input messages and more for the completion."
            )
            if not body.get("stream"):
                return _error(400, message)
            data = b"data: %b\n\ndata: [DONE]\n\n" % _error(400, message).body
            return web.Response(body=data, content_type="text/event-stream")

        def event(start, end, finish, logprobs):
            start = start if self.incremental else 0
            reason = {"type": finish} if isinstance(finish, str) else finish
            meta = {"id": body.get("rid"), "finish_reason": reason, "completion_tokens": end}
            if body.get("return_logprob") and logprobs is not None:
                pairs = zip(logprobs[start:end], record.sampled[start:end], strict=False)
                meta["output_token_logprobs"] = [[logprob, token, None] for logprob, token in pairs]
            return {"text": "", "output_ids": record.sampled[start:end], "meta_info": meta}

        return await self._answer(
            request, record, sampling.get("max_new_tokens", 128), sampling["stop_token_ids"], event
        )

    async def _choose(self, record):
        if callable(self.script):
            reply = self.script(self.tokenizer.decode(record.prompt, skip_special_tokens=False))
            reply = await reply if inspect.isawaitable(reply) else reply
        else:
            reply = self.script.pop(0) if self.script else Reply("The script has no more replies.", status=400)
        return Reply(reply) if isinstance(reply, str) else reply

    async def _answer(self, request, record, max_tokens, stop_ids, event):
        if len(record.prompt) + max_tokens > self.max_model_len:
            return _error(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        reply = await self._choose(record)
        if reply.status != 200:
            return _error(reply.status, reply.text)
        ids = reply.ids or self.split(reply.text) + stop_ids[: reply.finish == "stop"]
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

    async def _send(self, request, record, reply, finish, event):
        total = len(record.sampled)
        faulty = {"none": None, "fewer": record.logprobs[:-1], "floor": [-9999.0] * total}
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
            await response.write_eof(b"data: [DONE]\n\n")
        return response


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
