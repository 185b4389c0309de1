"""Requests to endpoints that fail in quiet ways."""

import asyncio
import contextlib
import subprocess

import pytest

from tests.support.cluster import offline
from tests.support.parts import program
from uni_agent.errors import Fault, Kind
from uni_agent.model import Endpoint, ModelConfig, ModelLink, ModelPool, Refused, gate
from uni_agent.model import pool as pools
from uni_agent.scripted import ScriptedModel, Turn


async def ask(pool, url, direct=False, **config):
    link = ModelLink(pool, Endpoint(url, direct=direct), ModelConfig(**config))
    return await link.post("chat/completions", b'{"messages": []}', lambda answer: answer.read())


async def ask_once(handler):
    """One request to a bare server, which is taken for a gateway and so is asked nothing else."""
    async with await asyncio.start_server(handler, "127.0.0.1") as server:
        pool = ModelPool()
        try:
            await ask(pool, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", direct=True, max_retries=0)
        finally:
            await pool.close()


async def test_a_refusal_that_comes_in_pieces_is_read_whole():
    async def refuse(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"[]")
            writer.write(b"HTTP/1.1 400 Bad\r\nContent-Length: 22\r\n\r\nthe prompt ")
            await asyncio.sleep(0.1)
            writer.write(b"is too long")

    with pytest.raises(Refused) as caught:
        await ask_once(refuse)
    assert caught.value.overflow


@pytest.mark.slow
def test_a_host_that_vanishes_is_a_fault_and_not_a_slow_model(monkeypatch):
    monkeypatch.setattr(pools, "PROBES", {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 2000})

    async def vanish(reader, writer):
        await reader.readuntil(b"[]")
        await asyncio.sleep(0.3)  # the request is acknowledged, so only a probe can tell
        subprocess.run([program("ip"), "link", "set", "lo", "down"], check=True)
        writer.close()

    with offline(), pytest.raises(Fault) as caught:
        asyncio.run(asyncio.wait_for(ask_once(vanish), 120))
    assert caught.value.kind is Kind.MODEL_CONNECTION


@pytest.mark.parametrize(("answered_before", "kind"), [(False, Kind.RATE_LIMITED), (True, Kind.OUTAGE)])
async def test_a_used_up_quota_is_found_by_all_requests_together(monkeypatch, answered_before, kind):
    monkeypatch.setattr(gate, "STARVED_SECONDS", 0)
    pool, asked = ModelPool(outage_timeout=0.1), []
    pool.proven = answered_before
    with ScriptedModel(lambda request: asked.append(1) or Turn(status=429, retry_after="0.01")) as model:
        waiting = [asyncio.create_task(ask(pool, model.base_url, max_retries=100)) for _ in range(8)]
        done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await pool.close()
    assert done.pop().exception().kind is kind and len(asked) < 100
