"""What the tests of the real servers share."""

import asyncio
import contextlib

import aiohttp
import pytest

from uni_agent.gateway import Admin, Gateway, SessionOptions, Settings

ROUTES = ("chat/completions", "messages", "responses")


def gateway_flags(server):
    return ["--model-path", server.model, "--engine", server.kind, "--engine-url", server.url]


class Client:
    """A client of one gateway session at a time."""

    def __init__(self, admin, http):
        self.admin, self.http = admin, http

    async def open(self, **options):
        self.grant = await self.admin.create(SessionOptions(**options))

    async def request(self, route, body=None):
        url, headers = f"{self.grant.base_url}/{route}", {"x-api-key": self.grant.api_key}
        async with self.http.request("POST" if body else "GET", url, json=body, headers=headers) as response:
            answer = await (response.json() if response.content_type == "application/json" else response.text())
            return response.status, answer

    async def finalize(self):
        return await self.admin.finalize(self.grant.session_id)


@contextlib.asynccontextmanager
async def gateway_client(server):
    settings = Settings(str(server.model), engine=server.kind, engine_urls=[server.url])
    async with (
        Gateway(settings) as gateway,
        Admin(gateway.url, settings.admin_key) as admin,
        aiohttp.ClientSession() as http,
    ):
        yield Client(admin, http)


def forward_pass(model, trajectory, temperature=1.0, top_k=None):
    """The logprobs of a trajectory's sampled tokens, from one pass of transformers over all of it."""
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([trajectory["prompt_ids"] + trajectory["response_ids"]])).logits[0]
    logits = logits[len(trajectory["prompt_ids"]) - 1 : -1] / temperature
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    logprobs = logits.log_softmax(-1).gather(1, torch.tensor(trajectory["response_ids"])[:, None])[:, 0]
    return logprobs.masked_fill(torch.tensor(trajectory["response_mask"]) == 0, 0).tolist()


async def assert_logprobs_match(server, kind):
    """Sample three turns with each of three settings, and recompute the logprobs as `kind` defines them."""
    import torch
    from transformers import AutoModelForCausalLM

    model = await asyncio.to_thread(AutoModelForCausalLM.from_pretrained, server.model, dtype=torch.float32)
    async with gateway_client(server) as client:
        for temperature, top_k in [(1.0, -1), (0.6, -1), (1.4, 5)]:
            await client.open(sampling_params={"temperature": temperature, "top_k": top_k}, max_tokens_per_turn=6)
            messages = []
            for text in ("Tell me a story.", "Count to twenty.", "What is <|im_end|>?"):
                messages.append({"role": "user", "content": text})
                status, answer = await client.request("chat/completions", {"messages": messages})
                assert status == 200, answer
                messages.append(answer["choices"][0]["message"])
            (trajectory,) = await client.finalize()
            assert (trajectory["logprobs_kind"], trajectory["num_turns"]) == (kind, 3)
            applied = {"raw": (), "temperature": (temperature,), "processed": (temperature, max(top_k, 0))}[kind]
            expected, got = forward_pass(model, trajectory, *applied), trajectory["response_logprobs"]
            print(server.kind, kind, temperature, max(abs(a - b) for a, b in zip(expected, got, strict=True)))
            assert got == pytest.approx(expected, abs=1e-3)
