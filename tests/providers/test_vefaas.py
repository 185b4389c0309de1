"""The vefaas provider and the real SDK, against tests/providers/mock_vefaas.py."""

import pytest

from tests.providers.mock_vefaas import FUNCTIONS
from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.providers.vefaas.provider import VefaasConfig, VefaasProvider

pytestmark = pytest.mark.slow


async def test_settings_are_translated_and_throttling_and_lost_answers_change_nothing(vefaas):
    vefaas.refusals = [(429, "FlowLimitExceeded"), (200, "RequestLimitExceeded")]
    options = VefaasConfig(memory_gb=4, cpu=2, startup_timeout=120)
    async with Sandbox(SandboxSpec("vefaas", "swebench/x", lifetime=3600, label="a-run", options=options)) as sandbox:
        vefaas.drop_every = 4
        for _ in range(2):
            done = await sandbox.exec("echo once >>/tmp/log; cat /tmp/log; echo ${UNI_AGENT_REX_TOKEN-}")
        assert done.text == "once\nonce\n\n"
        vefaas.failure = ("OOMKilled", "the container was killed")
        with pytest.raises(Wrecked, match="out of memory"):
            await sandbox.check()
    made = vefaas.created[2]
    assert {"MemoryMB": 4096, "CpuMilli": 2000, "Timeout": 62, "TimeoutUnit": "minute"}.items() <= made.items()
    assert made["InstanceImageInfo"]["Image"].endswith("/swe-bench-verified/x:v2")
    assert made["Metadata"]["uni-agent.run"] == "a-run"
    assert made["NetworkRules"]["DenyEgress"]
    assert not vefaas.sandboxes


async def test_a_sandbox_killed_from_outside_is_a_fault(vefaas):
    with pytest.raises(Fault, match="killed from outside") as failure:
        async with Sandbox(SandboxSpec("vefaas")) as sandbox, sandbox.start_process("echo x; sleep 999") as process:
            await process.read()
            await vefaas.kill(*vefaas.sandboxes)
            await process.drain(print)
    assert failure.value.kind is Kind.SANDBOX_DIED


async def test_failed_starts_leave_nothing_and_functions_take_turns(vefaas):
    for vefaas.lose_answer, vefaas.failure, kind in (
        (True, None, Kind.SANDBOX_START),
        (False, ("ImagePullBackOff", "manifest unknown"), Kind.IMAGE_MISSING),
    ):
        with pytest.raises(Fault) as failure:
            await Sandbox(SandboxSpec("vefaas", network=True)).__aenter__()
        assert (failure.value.kind, vefaas.sandboxes) == (kind, {})
    assert {made["FunctionId"] for made in vefaas.created} == set(FUNCTIONS)
    assert "NetworkRules" not in vefaas.created[0]


async def test_a_refused_key_is_bad_input_and_is_not_shown(vefaas_api, monkeypatch):
    monkeypatch.setenv("VOLCENGINE_ACCESS_KEY", vefaas_api.env["VOLCE_ACCESS_KEY"])
    monkeypatch.setenv("VOLCE_ACCESS_KEY", "<placeholder>")
    await VefaasProvider.preflight(SandboxSpec("vefaas"))
    monkeypatch.setenv("VOLCE_ACCESS_KEY", "AKLTwrong")
    with pytest.raises(BadInput, match="InvalidAccessKey") as refusal:
        await VefaasProvider.preflight(SandboxSpec("vefaas"))
    assert "AKLTwrong" not in str(refusal.value)
