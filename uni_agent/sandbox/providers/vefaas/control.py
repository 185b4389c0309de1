"""The account settings from the environment, and calls to veFaaS's control plane."""

from __future__ import annotations

import asyncio
import functools
import importlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.retries import retry
from uni_agent.sandbox.providers.cloud import Throttled, credential, require_extra, while_throttled

PAGE = 100
THROTTLED = r"FlowLimit|Throttl|TooManyRequests|RateLimit|RequestLimit|QuotaExceed|ResourceExhausted"
REFUSED = r"AccessKey|Signature|Authoriz|AccessDenied|InvalidCredential|InvalidSecretToken"


class NotFound(Fault):
    """The control plane knows no such sandbox or function."""


@dataclass(frozen=True)
class Function:
    id: str
    route: str


@dataclass(frozen=True)
class Account:
    functions: tuple[Function, ...]
    region: str
    endpoint: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    proxy: str = field(repr=False)

    def hide(self, text: str) -> str:
        for secret in filter(None, (self.access_key, self.secret_key, self.proxy)):
            text = text.replace(secret, "[hidden]")
        return text


def _required(*names: str) -> str:
    if not (value := credential(*names)):
        raise BadInput(f"the vefaas provider needs {names[0]}. Set it in the environment, or in runtime_env.yaml.")
    return value


def _url(name: str, value: str) -> str:
    if value and not re.fullmatch(r"https?://[^\s/]+(/\S*)?", value):
        raise BadInput(f"{name} must be a URL that starts with https:// or http://. Correct it.")
    return value.rstrip("/")


def read_account() -> Account:
    require_extra("volcenginesdkvefaas", "vefaas")
    ids, routes = (
        [part.strip() for part in _required(name).split(",") if part.strip()]
        for name in ("VEFAAS_FUNCTION_ID", "VEFAAS_FUNCTION_ROUTE")
    )
    if len(ids) != len(routes) or not ids:
        raise BadInput(
            f"VEFAAS_FUNCTION_ID lists {len(ids)} functions and VEFAAS_FUNCTION_ROUTE {len(routes)} routes. "
            "Give one route for each function, in the same order."
        )
    return Account(
        tuple(Function(name, _url("VEFAAS_FUNCTION_ROUTE", route)) for name, route in zip(ids, routes, strict=True)),
        os.environ.get("VEFAAS_REGION") or "cn-beijing",
        _url("VEFAAS_ENDPOINT", credential("VEFAAS_ENDPOINT")),
        _required("VOLCE_ACCESS_KEY", "VOLCENGINE_ACCESS_KEY"),
        _required("VOLCE_SECRET_KEY", "VOLCENGINE_SECRET_KEY"),
        _url("SANDBOX_PROXY", credential("SANDBOX_PROXY")),
    )


def models() -> Any:
    return importlib.import_module("volcenginesdkvefaas")


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """The SDK's calls block, a creation for minutes, so they get their own threads in place of the event loop's."""
    return ThreadPoolExecutor(256, thread_name_prefix="vefaas")


@functools.lru_cache(maxsize=8)
def _api(account: Account) -> Any:
    core = importlib.import_module("volcenginesdkcore")
    settings = core.Configuration()
    settings.ak, settings.sk, settings.region = account.access_key, account.secret_key, account.region
    settings.proxy = account.proxy or None
    settings.auto_retry = False  # it would repeat a creation whose answer was lost
    settings.connection_pool_maxsize = 256
    if account.endpoint:
        settings.scheme, _, settings.host = account.endpoint.partition("://")
    return models().VEFAASApi(core.ApiClient(settings))


async def call_once(account: Account, action: str, request: Any, timeout: float = 30) -> Any:
    from urllib3.exceptions import HTTPError
    from volcenginesdkcore.rest import ApiException

    send = functools.partial(getattr(_api(account), action), request, _request_timeout=(15, timeout))
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads(), send)
    except ApiException as error:
        body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body
        said = body or str(error.reason)
        said = said[max(0, said.find('"Error"')) :]
        raise _fault(error.status or 0, account.hide(f"veFaaS refused {action}: {said}")[:1000]) from None
    except (HTTPError, OSError, AttributeError) as error:  # the last is the SDK's word for an answer that is not JSON
        raise Fault(Kind.SANDBOX_START, account.hide(f"cannot reach veFaaS for {action}: {error}")) from None


def _fault(status: int, message: str) -> Fault:
    if status == 429 or re.search(THROTTLED, message):
        return Throttled(Kind.SANDBOX_START, message)
    if status in (401, 403) or re.search(REFUSED, message):
        return Fault(Kind.SANDBOX_AUTH, message)
    if is_about_a_missing_image(message):
        return Fault(Kind.IMAGE_MISSING, message)
    if status == 404 or "NotFound" in message:
        return NotFound(Kind.SETUP_FAILED, message)
    return Fault(Kind.SETUP_FAILED if status == 400 else Kind.SANDBOX_START, message)


def is_about_a_missing_image(message: str) -> bool:
    return bool(re.search(r"image.*(not ?found|not exist)|manifest unknown", message, re.IGNORECASE))


async def call(account: Account, action: str, request: Any) -> Any:
    """A call that is safe to repeat. It is repeated while it is throttled, and tried three times after other faults."""
    return await retry(lambda: while_throttled(lambda: call_once(account, action, request)), tries=3, when=_transient)


def _transient(error: Exception) -> bool:
    return isinstance(error, Fault) and error.kind is Kind.SANDBOX_START and not isinstance(error, Throttled)


async def find(account: Account, function: Function, metadata: dict[str, str] | None) -> list[Any]:
    """The function's sandboxes with this metadata, which is checked here too, since they are about to be killed."""
    found: list[Any] = []
    while True:
        request = models().ListSandboxesRequest(
            function_id=function.id, metadata=metadata, page_number=len(found) // PAGE + 1, page_size=PAGE
        )
        page = (await call(account, "list_sandboxes", request)).sandboxes or []
        found += page
        if len(page) < PAGE:
            return [each for each in found if (metadata or {}).items() <= (each.metadata or {}).items()]


async def kill(account: Account, function: Function, sandbox_id: str) -> None:
    try:
        await call(account, "kill_sandbox", models().KillSandboxRequest(function_id=function.id, sandbox_id=sandbox_id))
    except NotFound:
        return
