"""veFaaS's control plane and route on loopback, for the real SDK. A sandbox is a container with a real swe-rex server.

The sandbox's own command runs as given. Its `curl` is a stand-in that prints an installer, which starts the server on
a unix socket.
"""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.support.parts import BIN, cached, fetch
from tests.support.podman import DEBIAN
from uni_agent.sandbox.providers.docker.client import Client

ACCESS_KEY, SECRET_KEY = "AKLTmockaccesskey", "mocksecretkey"
FUNCTIONS = ("fn-a", "fn-b")
DOCKER = Client("docker")
SERVE = "import sys; sys.path.insert(0, '/rex'); import swerex.server as s, uvicorn; s.AUTH_TOKEN = sys.argv[1]; "
SERVE += "uvicorn.run(s.app, uds='/link/sock', log_level='error')"


def swe_rex():
    def build(folder):
        fetch(BIN / "uv", "pip", "install", "-q", "--compile-bytecode", "--python", BIN / "python", "--python-version",
              "3.11", "--target", folder / "lib", "swe-rex==1.4.0", "aiohttp")  # fmt: skip
        installer = f'exec python3 -c {shlex.quote(SERVE)} "$1"'
        (folder / "curl").write_text(f"#!/bin/sh\necho {shlex.quote(installer)}\n")
        (folder / "curl").chmod(0o755)

    return cached("swe-rex-1.4.0-1", build)


def refusal(status, code, message=""):
    return web.json_response({"ResponseMetadata": {"Error": {"Code": code, "Message": message}}}, status=status)


class MockVefaas:
    def __init__(self):
        self.created = []  # the body of each request
        self.sandboxes = {}
        self.refusals = []  # (status, code) for the next requests to create
        self.lose_answer = False
        self.drop_every = 0  # the route loses the answer to every n-th request
        self.failure = None  # (code, message) that sandboxes have failed with
        self._requests = 0
        self._folder = Path(tempfile.mkdtemp(prefix="vefaas-"))

    async def __aenter__(self):
        app = web.Application(client_max_size=16 << 20)
        app.add_routes([web.post("/", self._control), web.route("*", "/{function}/{path}", self._route)])
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.env = {
            "VEFAAS_ENDPOINT": url,
            "VEFAAS_FUNCTION_ID": ",".join(FUNCTIONS),
            "VEFAAS_FUNCTION_ROUTE": ",".join(f"{url}/{name}" for name in FUNCTIONS),
            "VOLCE_ACCESS_KEY": ACCESS_KEY,
            "VOLCE_SECRET_KEY": SECRET_KEY,
        }
        return self

    async def __aexit__(self, *_):
        for name in list(self.sandboxes):
            await self.kill(name)
        await self._runner.cleanup()
        shutil.rmtree(self._folder)

    async def kill(self, name):
        del self.sandboxes[name]
        await DOCKER.run("rm", "-f", name)

    async def _control(self, request):
        key = request.headers["Authorization"].partition("Credential=")[2].partition("/")[0]
        if key != ACCESS_KEY:
            return refusal(401, "InvalidAccessKey", f"The accesskey [{key}] included in the request is invalid.")
        action, body = request.query["Action"], json.loads(await request.read())
        if body["FunctionId"] not in FUNCTIONS:
            return refusal(404, "ResourceNotFound", "function not found")
        if action == "CreateSandbox":
            return await self._create(body)
        mine = {name: made for name, made in self.sandboxes.items() if made["FunctionId"] == body["FunctionId"]}
        if action == "ListSandboxes":
            wanted = body.get("Metadata", {}).items()
            found = [{"Id": n, "Metadata": m["Metadata"]} for n, m in mine.items() if wanted <= m["Metadata"].items()]
            first = (body["PageNumber"] - 1) * body["PageSize"]
            return self._answer({"Sandboxes": found[first : first + body["PageSize"]], "Total": len(found)})
        if body["SandboxId"] not in mine:
            return refusal(404, "ResourceNotFound", "sandbox not found")
        if action == "KillSandbox":
            await self.kill(body["SandboxId"])
            return self._answer({})
        assert action == "DescribeSandbox"
        if self.failure:
            return self._answer({"Status": "Failed", "ErrorCode": self.failure[0], "ErrorMessage": self.failure[1]})
        return self._answer({"Status": "Ready"})

    def _answer(self, result):
        return web.json_response({"ResponseMetadata": {"RequestId": "1"}, "Result": result})

    async def _create(self, body):
        self.created.append(body)
        if self.refusals:
            return refusal(*self.refusals.pop(0))
        image = body["InstanceImageInfo"]
        if "absent" in image["Image"]:
            return refusal(400, "InvalidParameter", "image not found")
        name, rex = f"vefaas-{os.urandom(6).hex()}", swe_rex()
        (self._folder / name).mkdir()
        flags = [f"--env={each['Key']}={each['Value']}" for each in body["Envs"]]
        flags += [f"-v={rex}/lib:/rex:ro", f"-v={rex}/curl:/usr/local/bin/curl:ro", f"-v={self._folder / name}:/link"]
        flags += ["--name", name, "--stop-signal=KILL", "--network=none"]
        made = await DOCKER.run("run", "-d", *flags, DEBIAN, *shlex.split(image["Command"]))
        assert made.ok, made.stderr
        self.sandboxes[name] = body
        return refusal(504, "InternalServiceTimeout") if self.lose_answer else self._answer({"SandboxId": name})

    async def _route(self, request):
        name = request.headers["X-Faas-Instance-Name"]
        if self.failure or self.sandboxes.get(name, {}).get("FunctionId") != request.match_info["function"]:
            return web.Response(status=404, text="no such instance")
        headers = {key: request.headers[key] for key in ("X-API-Key", "Content-Type")}
        url, data = f"http://sandbox/{request.match_info['path']}", await request.read()
        try:
            async with (
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(f"{self._folder}/{name}/sock")) as session,
                session.request(request.method, url, data=data, headers=headers) as answer,
            ):
                response = web.Response(status=answer.status, body=await answer.read())
        except aiohttp.ClientError:
            return web.Response(status=502)
        self._requests += 1
        return web.Response(status=504) if self.drop_every and self._requests % self.drop_every == 0 else response
