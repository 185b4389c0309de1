"""Reads the size of a server's KV cache, and its hit counters, from vLLM or SGLang."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp
import orjson

MAX_PAGE = 16 << 20
# A server with data parallelism has one line of each for each of its engines.
CACHE_INFO = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
COUNTER = re.compile(r"^vllm:prefix_cache_(hits|queries)_total(?:\{.*\})? ([\d.e+]+)$", re.MULTILINE)


@dataclass(frozen=True)
class Servers:
    """The inference servers behind one endpoint."""

    urls: tuple[str, ...]  # of their roots
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)  # as headers
    proxy: str | None = field(default=None, repr=False)
    we_place: bool = True  # if not, another balancer chooses the server, and we can only give it a sticky key


@dataclass(frozen=True)
class CacheReport:
    tokens: int | None = None  # None if the server does not say
    hits: int = 0  # prompt tokens since the server started, as is the next
    queries: int = 0


async def read_cache(
    client: aiohttp.ClientSession, url: str, credentials: Mapping[str, str] | None = None, proxy: str | None = None
) -> CacheReport | None:
    """None if the server does not answer."""

    async def get(path: str) -> str:
        """The page, or "" if there is none. It lies outside the API's path, so keys are sent only if asked for."""
        status, page = await _fetch(client, url + path, {}, proxy)
        if credentials and status in (401, 403):
            _, page = await _fetch(client, url + path, credentials, proxy)
        return page

    if not url.startswith(("http://", "https://")):
        return CacheReport()
    try:
        return _from_vllm(await get("/metrics")) or _from_sglang(await get("/server_info")) or CacheReport()
    except (aiohttp.ClientError, TimeoutError):
        return None


async def _fetch(
    client: aiohttp.ClientSession, url: str, headers: Mapping[str, str], proxy: str | None
) -> tuple[int, str]:
    async with client.get(url, headers=headers, proxy=proxy, allow_redirects=False) as response:
        if response.status >= 502:
            response.raise_for_status()
        page = bytearray()
        while response.status == 200 and len(page) < MAX_PAGE and (chunk := await response.content.readany()):
            page += chunk
        return response.status, page.decode(errors="replace")


def _from_vllm(metrics: str) -> CacheReport | None:
    tokens = 0
    for line in CACHE_INFO.findall(metrics):
        if re.search(r'\benable_prefix_caching="False"', line):
            return CacheReport()  # nothing is kept between turns, so holding a rollout would save nothing
        labels = {name: int(value) for name, value in re.findall(r'(\w+)="(\d{1,15})"', line)}
        tokens += labels.get("kv_cache_size_tokens") or labels.get("num_gpu_blocks", 0) * labels.get("block_size", 0)
    if not tokens:
        return None
    counts = {"hits": 0, "queries": 0}
    for name, value in COUNTER.findall(metrics):
        counts[name] += int(float(value))
    return CacheReport(tokens, **counts)


def _from_sglang(page: str) -> CacheReport | None:
    try:
        info = orjson.loads(page)
        tokens = int(info["max_total_num_tokens"]) * int(info.get("dp_size") or 1)
    except (ValueError, LookupError, TypeError):
        return None
    return CacheReport(tokens if tokens > 0 and not info.get("disable_radix_cache") else None)
