"""The modal provider, against tests/providers/fake_modal.py."""

import asyncio

import pytest

from tests.support.podman import DEBIAN
from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.sandbox import KITS, Sandbox, SandboxSpec
from uni_agent.sandbox.providers.modal.provider import ModalConfig, ModalProvider
from uni_agent.sandbox.providers.modal.sdk import sdk
from uni_agent.sandbox.shell import Shell

pytestmark = pytest.mark.slow


def spec(image=DEBIAN, options=None, **settings):
    return SandboxSpec(
        "modal", image, options=ModalConfig(**{"creates_per_second": 100, **(options or {})}), **settings
    )


async def use(spec, command="true"):
    async with Sandbox(spec) as sandbox:
        return await sandbox.exec(command)


async def test_settings_are_translated_and_a_shell_call_is_one_write(modal_cloud):
    options = {"memory_gb": 8, "cpu": [2, 4], "region": "us-east", "tags": {"team": "x"}}
    async with Sandbox(spec(options=options, lifetime=7200, label="a-run")) as sandbox:
        shell = Shell(sandbox)
        await shell.run("true", timeout=60, limit=100)
        before = modal_cloud.writes
        assert (await shell.run("pwd", timeout=60, limit=100)).output == b"/testbed\n"
        assert modal_cloud.writes == before + 1
    given = modal_cloud.created[0][1]
    wanted = {"memory": 8192, "cpu": (2, 4), "timeout": 7200, "block_network": True, "region": "us-east"}
    assert wanted.items() <= given.items()
    assert {"team": "x", "uni-agent.run": "a-run"}.items() <= given["tags"].items()


async def test_creation_is_paced_and_throttling_waited_out(modal_cloud):
    modal_cloud.refusals = [sdk().exception.ResourceExhaustedError("slow down")] * 2
    began = asyncio.get_running_loop().time()
    done = await asyncio.gather(*(use(spec(options={"creates_per_second": 4})) for _ in range(3)))
    assert [each.ok for each in done] == [True] * 3
    assert modal_cloud.created[4][0] - began >= 0.99  # a busy machine only makes it longer
    assert modal_cloud.builds == [DEBIAN]


async def test_a_sandbox_whose_creation_was_not_answered_is_stopped(modal_cloud, docker):
    modal_cloud.lose_answer = True
    with pytest.raises(Fault) as failure:
        await use(spec())
    assert (failure.value.kind, docker.containers()) == (Kind.SANDBOX_START, [])


async def test_a_refused_token_is_bad_input_and_is_not_shown(modal_cloud, monkeypatch):
    monkeypatch.setenv("MODAL_TOKEN_ID", "ak-not-to-be-shown")
    modal_cloud.token_is_good = False
    with pytest.raises(BadInput, match=r"Token \[hidden\] not found"):
        await ModalProvider.preflight(spec())


async def test_a_broken_stream_is_a_fault(modal_cloud):
    async with Sandbox(spec()) as sandbox:
        shell = Shell(sandbox)
        await shell.run("true", timeout=60, limit=100)
        modal_cloud.broken = True
        with pytest.raises(Fault) as failure:
            await shell.run("echo x", timeout=60, limit=100)
    assert failure.value.kind is Kind.SANDBOX_DIED


async def test_only_its_own_memory_limit_is_the_agents_doing(modal_cloud, docker):
    async with Sandbox(spec()) as sandbox:
        docker.run("rm", "--force", *docker.containers())
        for modal_cloud.reason in ("preempted", "memory_contention", "timeout"):
            with pytest.raises(Fault, match=modal_cloud.reason):
                await sandbox.exec("true")
        modal_cloud.reason = "memory_limit"
        with pytest.raises(Wrecked, match="out of memory"):
            await sandbox.exec("true")


async def test_a_kit_is_uploaded_once(modal_cloud, tmp_path):
    (tmp_path / "cli-1").mkdir()
    (tmp_path / "cli-1/real").write_text("#!/bin/sh\necho from the kit")
    (tmp_path / "cli-1/real").chmod(0o755)
    (tmp_path / "cli-1/link").symlink_to("real")

    async def rollout():
        async with Sandbox(spec(kits=tmp_path)) as sandbox:
            assert await sandbox.provider.share_kit("cli-1")
            return (await sandbox.exec(f"{KITS}/cli-1/link")).text

    another_worker = asyncio.to_thread(asyncio.run, rollout())
    assert await asyncio.gather(rollout(), rollout(), another_worker) == ["from the kit\n"] * 3
    assert await asyncio.to_thread(asyncio.run, rollout()) == "from the kit\n"  # as a later run
    assert modal_cloud.uploads == ["/cli-1.tar"]


async def test_a_dockerfile_is_built_once(modal_cloud):
    built = spec(None, build={"Dockerfile": f"FROM {DEBIAN}\nCOPY word /\n".encode(), "word": b"built"})
    assert [each.text for each in await asyncio.gather(use(built, "cat /word"), use(built, "cat /word"))] == [
        "built"
    ] * 2
    assert len(modal_cloud.builds) == 1


async def test_resources_are_requested_by_default(modal_cloud):
    await use(spec())
    assert {"cpu": 2, "memory": 4096}.items() <= modal_cloud.created[0][1].items()


async def test_modals_python_path_is_kept_out_and_the_images_stays(modal_cloud):
    for modal_cloud.python_path, seen in (("/pkg/:/root/", "unset"), ("/a:/pkg/:/root/:/b", "/a:/b"), ("/root",) * 2):
        assert (await use(spec(), 'printf %s "${PYTHONPATH-unset}"')).text == seen


async def test_a_spend_limit_stops_the_run_at_once(modal_cloud, docker):
    modal_cloud.refusals = [sdk().exception.ResourceExhaustedError("Workspace has exceeded its spend limit")] * 2
    with pytest.raises(Fault, match="spend limit") as refused:
        await use(spec())
    assert refused.value.policy.halts and len(modal_cloud.created) == 1
    assert sdk().config.config.get("max_throttle_wait") == 10  # or the SDK might retry it without end
    modal_cloud.refusals, modal_cloud.reason = [], "spend_limit"
    async with Sandbox(spec()) as sandbox:
        docker.run("rm", "--force", *docker.containers())
        with pytest.raises(Fault, match="spend limit") as ended:
            await sandbox.exec("true")
    assert ended.value.policy.halts


async def test_an_interrupted_build_is_repeated_and_a_broken_one_only_once(modal_cloud):
    modal_cloud.build_failures = ["Image build for im-1 failed."] * 2
    with pytest.raises(Fault) as failure:
        await use(spec())
    assert (failure.value.kind, len(modal_cloud.builds)) == (Kind.IMAGE_MISSING, 2)
    modal_cloud.build_failures = ["Image build for im-1 terminated due to external shut-down. Please try again."] * 2
    assert (await use(spec())).ok
