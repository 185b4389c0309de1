"""The `vefaas` provider: each sandbox is one instance of a sandbox function."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import re
import secrets
import time
from typing import Any

import aiohttp
import orjson

from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.retries import backoff
from uni_agent.sandbox.image_map import DEFAULT_IMAGE, map_image
from uni_agent.sandbox.ownership import RUN
from uni_agent.sandbox.provider import ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers import cloud, settings
from uni_agent.sandbox.providers.container import SERIAL, ContainerProvider, LabelFilter, finish_creation
from uni_agent.sandbox.providers.vefaas import control
from uni_agent.sandbox.providers.vefaas.polling import TOKEN, Poller
from uni_agent.schema import Seconds

IMAGES = {
    "swebench/*": "enterprise-public-cn-beijing.cr.volces.com/swe-bench-verified/*:v2",
    "swerebench/*": "enterprise-public-cn-beijing.cr.volces.com/swe-rebench/*:latest",
    "python:3.12": "enterprise-public-2-cn-beijing.cr.volces.com/vefaas-public/python:3.12",
}
INSTALLER_HOST = "vefaas-swe.tos-cn-beijing.ivolces.com"
# The server is started again if the agent kills it.
COMMAND = (
    f"bash -c 'install=$(curl -fsSL --retry 3 https://{INSTALLER_HOST}/swe-rex/install_1.4.0.sh) || exit; "
    f'while :; do bash -c "$install" install "${TOKEN}"; sleep 0.2; done\''
)
ENDED_STATUS = r"fail|terminat|stop|delet|kill|exit|expire"
LINK_TIMEOUT = 120  # for a sandbox that the control plane says is running
_round_robin = itertools.count(os.getpid())


class VefaasConfig(ProviderConfig):
    startup_timeout: Seconds | None = None
    """The seconds that a new sandbox has to answer, in place of `SANDBOX_STARTUP_TIMEOUT`."""


class VefaasProvider(ContainerProvider):
    Config = VefaasConfig

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._account = control.read_account()
        self._function = self._account.functions[next(_round_robin) % len(self._account.functions)]
        self._startup: float = getattr(spec.options, "startup_timeout", None) or settings.startup_timeout()
        self._serial = os.urandom(6).hex()
        self._token = secrets.token_hex(16)
        self._id = ""
        self._creation: asyncio.Task[None] | None = None
        self._session: aiohttp.ClientSession | None = None
        self._poller: Poller | None = None
        self._out_of_memory = False

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        if spec.build and not spec.image:
            raise BadInput("the vefaas provider cannot build a Dockerfile. Use --set sandbox.provider=docker or modal.")
        super().validate(spec)
        cloud.check_limits(spec)

    @classmethod
    async def preflight(cls, spec: SandboxSpec) -> None:
        cloud.warn_of_unused_limits(spec)
        account = control.read_account()
        for function in account.functions:
            try:
                request = control.models().ListSandboxesRequest(function_id=function.id, page_number=1, page_size=1)
                await control.call(account, "list_sandboxes", request)
            except Fault as fault:
                raise BadInput(
                    f"{fault}. Check VOLCE_ACCESS_KEY, VOLCE_SECRET_KEY, VEFAAS_REGION, the network, and "
                    f"'{function.id}' in VEFAAS_FUNCTION_ID."
                ) from None

    @classmethod
    async def remove_matching(cls, label: str | None, options: ProviderConfig, matches: LabelFilter) -> int:
        account, removed = control.read_account(), 0
        for function in account.functions:
            for found in await control.find(account, function, {RUN: label} if label else None):
                if matches(found.metadata or {}):
                    await control.kill(account, function, found.id)
                    removed += 1
        return removed

    async def start(self) -> None:
        async def attempt() -> None:
            self._creation = asyncio.create_task(self._create())
            await asyncio.shield(self._creation)

        async with cloud.startup_slot():
            await cloud.while_throttled(attempt)
            headers = {"X-API-Key": self._token, "X-Faas-Instance-Name": self._id, "Content-Type": "application/json"}
            self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=90))
            await self._request("is_alive", None, self._startup, Kind.SANDBOX_START)
        self._poller = Poller(lambda route, body: self._request(route, body, LINK_TIMEOUT, Kind.SANDBOX_DIED))

    async def _create(self) -> None:
        models, spec = control.models(), self.spec
        request = models.CreateSandboxRequest(
            function_id=self._function.id,
            instance_image_info=models.InstanceImageInfoForCreateSandboxInput(
                image=map_image(spec.image or DEFAULT_IMAGE, IMAGES), command=COMMAND, port=8000
            ),
            timeout=math.ceil(min(spec.lifetime + self._startup, cloud.LONGEST_LIFE) / 60),  # it counts the start too
            timeout_unit="minute",
            cpu_milli=spec.options.cpu and math.ceil(spec.options.cpu * 1000),
            memory_mb=spec.options.memory_gb and math.ceil(spec.options.memory_gb * 1024),
            envs=[models.EnvForCreateSandboxInput(key=TOKEN, value=self._token)],
            metadata={**self.labels, SERIAL: self._serial},
            network_rules=None if spec.network else _installer_only(models),
        )
        self._id = (await control.call_once(self._account, "create_sandbox", request, self._startup)).sandbox_id

    async def _request(self, route: str, body: dict[str, Any] | None, timeout: float, kind: Kind) -> dict[str, Any]:
        """Send a request to swe-rex, and repeat it for up to `timeout` seconds while the sandbox is alive."""
        give_up = time.monotonic() + timeout
        failures = 0
        while True:
            status, answer = await self._try(route, body)
            if status == 200:
                with contextlib.suppress(orjson.JSONDecodeError):
                    return dict(orjson.loads(answer))
            if status == 511 and route == "execute" and re.search("FileNotFoundError|PermissionError", answer):
                return {}  # the agent has removed bash
            if status == 429:
                give_up = time.monotonic() + timeout
            await self._raise_if_ended(kind)
            if time.monotonic() > give_up:
                fix = " Check VEFAAS_FUNCTION_ROUTE, and try sandbox.network: true." if route == "is_alive" else ""
                said = self._account.hide(answer).replace(self._token, "[hidden]")[:500]
                raise Fault(kind, f"swe-rex did not answer in {timeout:g} s: {status or ''} {said}.{fix}")
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.25, most=5))

    async def _try(self, route: str, body: dict[str, Any] | None) -> tuple[int, str]:
        if not self._session:
            raise Fault(Kind.SANDBOX_DIED, "the sandbox has been stopped")
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        url, proxy = f"{self._function.route}/{route}", self._account.proxy or None
        try:
            async with self._session.request(method, url, data=data, proxy=proxy, allow_redirects=False) as response:
                return response.status, (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            return 0, f"{type(error).__name__}: {error}"

    async def _raise_if_ended(self, kind: Kind) -> None:
        request = control.models().DescribeSandboxRequest(function_id=self._function.id, sandbox_id=self._id)
        try:
            found = await control.call_once(self._account, "describe_sandbox", request)
        except control.NotFound:
            raise Fault(kind, "the sandbox is gone: it was killed from outside, or its lifetime has ended") from None
        except Fault:
            return  # which says nothing about the sandbox
        if re.search(ENDED_STATUS, found.status or "", re.IGNORECASE):
            reason = f"{found.status} {found.error_code or ''} {found.error_message or ''}".strip()
            self._out_of_memory = bool(re.search(r"\bOOM|(?i:out.?of.?memory)", reason))
            kind = Kind.IMAGE_MISSING if control.is_about_a_missing_image(reason) else kind
            raise Fault(kind, f"veFaaS ended the sandbox: {reason.replace(self._token, '[hidden]')}")

    async def spawn(self, script: str) -> Stream:
        assert self._poller
        try:
            return await self._poller.spawn(script)
        except Fault:
            await self.check()  # raises a fault that gives the reason
            raise

    async def check(self) -> None:
        assert self._poller
        try:
            await self._poller.send("execute", command=["bash", "-c", ":"], timeout=60)
        except Fault:
            if self._out_of_memory:
                raise Wrecked("out_of_memory", "the sandbox ran out of memory") from None
            raise

    async def stop(self) -> None:
        creation, self._creation = self._creation, None
        await finish_creation(creation, self._startup + 60)
        if self._poller:
            await self._poller.stop()
        session, self._session = self._session, None
        if session:
            await session.close()
        if creation and self._id:
            await control.kill(self._account, self._function, self._id)
        elif creation:
            for found in await control.find(self._account, self._function, {SERIAL: self._serial}):
                await control.kill(self._account, self._function, found.id)


def _installer_only(models: Any) -> Any:
    """No network, but for the host that swe-rex is installed from."""
    installer = models.DomainRuleForCreateSandboxInput(domains=[INSTALLER_HOST])
    everything = models.IpRuleForCreateSandboxInput(cidrs=["0.0.0.0/0"])
    return models.NetworkRulesForCreateSandboxInput(
        allow_egress=[models.AllowEgressForCreateSandboxInput(domain_rule=installer)],
        deny_egress=[models.DenyEgressForCreateSandboxInput(ip_rule=everything)],
    )
