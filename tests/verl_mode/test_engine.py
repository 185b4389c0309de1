"""The verl engine, on replies as verl's vLLM and SGLang servers word them."""

import asyncio
from types import SimpleNamespace

import numpy
import orjson
import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from uni_agent.framework.engine import Routing, VerlEngine
from uni_agent.gateway import EngineError, Generation, Overflow, Prompt

STOP = 9


class Client:
    def __init__(self, ids=(), stop_reason=None, error=None, routed_experts=None):
        self.error = error
        self.reply = SimpleNamespace(
            token_ids=list(ids),
            log_probs=[-1.0] * len(ids) or None,
            stop_reason=stop_reason,
            routed_experts=routed_experts,
            extra_fields={"min_global_steps": 3, "max_global_steps": 4},
        )

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        self.asked = request_id, prompt_ids, sampling_params
        if self.error:
            raise self.error
        return self.reply


async def generate(client, name="vllm", **sampling):
    generation = Generation("session", Prompt.of([1, 2]), 3, sampling, [STOP])
    (output,) = [each async for each in VerlEngine(client, name, 100).generate(generation)]
    return output


def from_an_actor(error):
    return RayTaskError("generate", "a traceback", error).as_instanceof_cause()


@pytest.mark.parametrize(
    ("name", "ids", "stop_reason", "finish"),
    [
        ("vllm", [5, STOP], "completed", "stop"),
        ("vllm", [5, 6, STOP], "completed", "stop"),
        ("vllm", [5, 6, 7], "completed", "length"),
        ("vllm", [5], "completed", "length"),
        ("vllm", [5, STOP], "aborted", "abort"),
        ("vllm", [], "aborted", "abort"),
        ("vllm", [5], "error", "abort"),
        ("sglang", [5, STOP], "stop", "stop"),
        ("sglang", [5, 6, 7], "length", "length"),
        ("sglang", [5], "abort", "abort"),
        ("sglang", [5], None, "abort"),
    ],
)
async def test_a_stop_a_cut_off_and_an_abort_are_told_apart(name, ids, stop_reason, finish):
    output = await generate(Client(ids, stop_reason), name)
    assert (output.ids, output.finish, output.min_global_steps, output.max_global_steps) == (ids, finish, 3, 4)


@pytest.mark.parametrize(("name", "seed"), [("vllm", "seed"), ("sglang", "sampling_seed")])
async def test_the_request_is_in_the_servers_own_words(name, seed):
    await generate(client := Client([STOP], "stop"), name, seed=1, top_k=0)
    sampling = {seed: 1, "top_k": -1, "max_tokens": 3, "stop_token_ids": [STOP], "logprobs": True}
    assert client.asked == ("session", [1, 2], sampling)


@pytest.mark.parametrize(
    ("client", "raised"),
    [
        (Client(error=from_an_actor(ValueError("no room within the model's maximum context length (2)"))), Overflow),
        (Client([], "length"), EngineError),
        (Client(error=from_an_actor(ValueError("top_p must be in (0, 1]"))), EngineError),
        (Client(error=from_an_actor(RuntimeError("No available servers in load balancer"))), EngineError),
        (Client(error=ActorDiedError()), EngineError),
    ],
)
async def test_only_an_overflow_is_blamed_on_the_prompt(client, raised):
    with pytest.raises(raised):
        await generate(client)


async def test_an_engine_that_hangs_is_a_fault(monkeypatch):
    monkeypatch.setattr(VerlEngine, "silence_timeout", 0)
    with pytest.raises(EngineError, match="no reply within"):
        await generate(SimpleNamespace(generate=lambda *_, **__: asyncio.Event().wait()))


@pytest.mark.parametrize("experts", [128, 512])
async def test_routing_survives_json(experts):
    routed = numpy.random.default_rng(0).integers(experts, size=(40, 4, 8), dtype="int32")
    output = await generate(Client([STOP], "completed", routed_experts=routed))
    packed = orjson.dumps(output.routed_experts[:30].tolist())
    assert numpy.array_equal(Routing.unpack(orjson.loads(packed)), routed[:30])


@pytest.mark.parametrize(
    ("name", "mode", "original", "kind"),
    [
        ("vllm", "processed_logprobs", "", "processed"),
        ("vllm", None, "1", "raw"),
        ("cpu", "raw_logprobs", "", "raw"),
        ("sglang", "processed_logprobs", "", "temperature"),
        ("sglang", "processed_logprobs", "1", "raw"),
        ("trtllm", "processed_logprobs", "", "unknown"),
    ],
)
def test_the_kind_of_logprobs_follows_verls_config(monkeypatch, name, mode, original, kind):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    assert VerlEngine(Client(), name, 100, mode).logprobs_kind == kind
