"""What is refused before anything runs, and how images are mapped."""

import importlib.util
import os

import pytest

from tests.support.runs import Workspace, command_row
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.errors import BadInput
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.image_map import map_image, qualified
from uni_agent.sandbox.ownership import OWNER, RUN, current_owner, is_abandoned
from uni_agent.sandbox.providers.vefaas.provider import IMAGES

VOLCES = "enterprise-public-cn-beijing.cr.volces.com"


def resolve(sandbox, row_sandbox=None, **entry):
    config = TaskConfigFile(
        "c.yaml", {"command": {"name": "command", "agent": {"name": "nop"}, "sandbox": sandbox, **entry}}
    )
    return Resolver(config, RunEndpoint()).resolve(command_row("a", task={"sandbox": row_sandbox or {}}), "line 1")


@pytest.mark.parametrize(
    ("reference", "mapped"),
    [
        ("swebench/x", f"{VOLCES}/swe-bench-verified/x:v2"),
        ("docker.io/swebench/x:latest", f"{VOLCES}/swe-bench-verified/x:v2"),
        ("swerebench/y", f"{VOLCES}/swe-rebench/y:latest"),
        ("python:3.12", "enterprise-public-2-cn-beijing.cr.volces.com/vefaas-public/python:3.12"),
        ("python:3.12-slim", "python:3.12-slim"),
        ("mirror.example/swebench/x", "mirror.example/swebench/x"),
    ],
)
def test_vefaas_has_its_own_registry(reference, mapped):
    assert map_image(reference, IMAGES) == mapped


def test_a_mirror_serves_both_sandboxes_of_a_rollout():
    mirror = {"swebench/*": "mirror.example:5000/swe/*", "*": "other.example/*"}
    config = resolve({"provider": "docker", "image_map": mirror}, {"image": "swebench/x:v1"})
    assert config.sandbox.image == config.grading_sandbox.image == "mirror.example:5000/swe/x:v1"


def test_registries_are_spelt_out():
    names = ["python:3.12", "swebench/x", "localhost/x", "host:5000/x"]
    assert list(map(qualified, names)) == ["docker.io/library/python:3.12", "docker.io/swebench/x", *names[2:]]


@pytest.mark.parametrize(
    ("sandbox", "row", "said"),
    [
        ({"provider": "docker", "sandbox_kwargs": {"pull_polcy": "never"}}, {}, "Did you mean 'pull_policy'"),
        ({"provider": "docker", "sandbox_kwargs": {"app_name": "x"}}, {}, "unknown key 'app_name'"),
        ({"provider": "docker", "sandbox_kwargs": {"run_args": ["--name=x"]}}, {}, "container_name"),
        ({"provider": "docker"}, {"image": "--privileged"}, "not an image reference"),
        ({"provider": "docker"}, {"image_map": {"*": "x/*"}}, "sandbox.image_map"),
        ({"image_map": {"a/*": "https://mirror/*"}}, {}, "with no scheme"),
        ({"image_map": {"a": "b/*"}}, {}, "may hold one"),
        ({"provider": "vefaas", "sandbox_kwargs": {"run_args": []}}, {}, "unknown key 'run_args'"),
        ({"provider": "vefaas", "runtime_timeout": 90000}, {}, "lives 86400 s at most"),
        ({"provider": "modal", "sandbox_kwargs": {"timeout": 300}}, {}, "would end the sandbox before"),
        ({"provider": "modal", "sandbox_kwargs": {"app": "x"}}, {}, "Set app_name"),
        pytest.param(
            {"provider": "modal", "sandbox_kwargs": {"regoin": "us"}},
            {},
            "Did you mean 'region'",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(sandbox, row, said):
    with pytest.raises(BadInput, match=said):
        resolve(sandbox, row)


@pytest.mark.parametrize(
    ("provider", "build", "said"),
    [
        ("vefaas", {"Dockerfile": b""}, "vefaas provider cannot build"),
        ("docker", {"file": b""}, "no Dockerfile"),
        ("modal", {"Dockerfile": b"", "../out": b""}, "leads out of it"),
    ],
)
def test_a_build_that_cannot_be_made_is_refused(provider, build, said):
    with pytest.raises(BadInput, match=said):
        load_provider(provider).validate(SandboxSpec(provider, build=build))


@pytest.mark.parametrize("provider", ["modal", "vefaas"])
async def test_a_missing_extra_is_named(provider, monkeypatch):
    kind = load_provider(provider)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match=rf"pip install 'uni-agent\[{provider}\]'"):
        await kind.preflight(SandboxSpec(provider))


@pytest.mark.parametrize(
    ("provider", "name", "value", "said"),
    [
        ("modal", "MODAL_TOKEN_SECRET", "<your-secret>", "MODAL_TOKEN_SECRET still holds a <placeholder>"),
        ("vefaas", "VOLCE_ACCESS_KEY", "<access key>", "VOLCE_ACCESS_KEY still holds a <placeholder>"),
        ("vefaas", "VOLCE_SECRET_KEY", "", "needs VOLCE_SECRET_KEY"),
        ("vefaas", "VEFAAS_FUNCTION_ID", "one", "one route for each function"),
        ("vefaas", "VEFAAS_FUNCTION_ROUTE", "a.example,b.example", "must be a URL"),
    ],
)
async def test_credentials_are_checked(provider, name, value, said, vefaas_api, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=said):
        await load_provider(provider).preflight(SandboxSpec(provider))


def test_a_startup_setting_must_be_a_number(monkeypatch):
    monkeypatch.setenv("SANDBOX_STARTUP_CONCURRENCY", "many")
    with pytest.raises(BadInput, match="SANDBOX_STARTUP_CONCURRENCY must be a number"):
        resolve({"provider": "modal"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sandbox", "said"),
    [
        ({"provider": "docker"}, "check DOCKER_HOST"),
        ({"provider": "docker", "sandbox_kwargs": {"docker_binary": "absent"}}, "`absent`, which is not on PATH"),
        ({"provider": "modal"}, "modal token new"),  # the real SDK, which finds no token and so calls nobody
    ],
)
def test_a_run_with_no_way_to_its_provider_exits_with_2(sandbox, said, tmp_path):
    done = Workspace(tmp_path, config={"name": "command", "agent": {"name": "nop"}, "sandbox": sandbox}).run()
    assert (done.status, done.result) == (2, None)
    assert said in done.err


def test_only_what_is_known_to_be_dead_is_a_leftover():
    alive = {RUN: "run", OWNER: current_owner()}
    place = alive[OWNER].partition("-")[0]
    dead = {RUN: "run", OWNER: f"{place}-{os.getpid()}-1"}  # an earlier process with this one's id
    elsewhere = {RUN: "run", OWNER: "0123-1-1"}
    verdicts = [
        [is_abandoned(found, label) for label in (None, "run", "other")] for found in (alive, dead, elsewhere, {})
    ]
    assert verdicts == [[False] * 3, [True, True, False], [False, True, False], [False] * 3]
