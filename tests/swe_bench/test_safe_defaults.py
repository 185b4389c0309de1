"""Under default settings a patch cannot reach the fix, and a broken instance is never blamed on it."""

import asyncio

import pytest

from tests.support.parts import missing
from tests.support.runs import SUBMIT, Workspace, replay
from tests.swe_bench.kit import FIX, GOLD, Rollout, build_image, small_row
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.scripted import ScriptedModel
from uni_agent.tasks import reference
from uni_agent.tasks.patch import gold, witness
from uni_agent.tasks.swe_bench.preprocess import convert

pytestmark = [pytest.mark.usefixtures("small"), pytest.mark.slow]

# A sandbox has a route only if it has a network. So no test needs to connect to anything.
ONLINE = "[ $(wc -l </proc/net/route) -gt 1 ]"
WRONG = GOLD.replace("+answer=42", "+answer=43").encode()
DOWNLOADS_THE_FIX = f"echo '{ONLINE} && answer=42; true' >>calc.sh\n"
PYTEST = "../opt/miniconda3/envs/testbed/bin/pytest"
NEEDS_NETWORK = {
    "install": f"echo '{ONLINE} && touch /tmp/built' >install.sh; sed -i '3a [ -e /tmp/built ] || answer=0' {PYTEST}",
    "tests": f"sed -i '3a {ONLINE} || answer=1' {PYTEST}",
}


@pytest.fixture
async def network():
    async with Sandbox(SandboxSpec(network=True)) as sandbox:
        if not (await sandbox.exec(ONLINE)).ok:
            missing("a sandbox with a network has no route on this machine")


@pytest.fixture
def gold_runs(monkeypatch):
    """Whether each sandbox that tested the gold patch had a network."""
    networks = []
    monkeypatch.setattr(gold, "Sandbox", lambda spec: networks.append(spec.network) or Sandbox(spec))
    return networks


@pytest.fixture
def image(small, tmp_path):
    def build(script):
        build_image(small / tmp_path.name, script)
        return tmp_path.name

    return build


@pytest.mark.parametrize("source", ["later:calc.sh", "v2:calc.sh", "origin/main:calc.sh", "stash@{0}:calc.sh"])
async def test_code_under_test_cannot_check_the_fix_out_of_later_history(source):
    patch = await Rollout().work(f"echo 'eval \"$(git show {source} 2>/dev/null)\"' >>calc.sh")
    assert (await Rollout(grading="official").grade(patch)).resolved
    assert not (await Rollout().grade(patch)).resolved


async def test_code_under_test_finds_no_unreachable_object_either():
    search = 'eval "$(git cat-file --batch-all-objects --batch | grep -a "the later fix$" | grep -a ^answer)"'
    patch = await Rollout().work(f"echo '{search}' >>calc.sh")
    assert (await Rollout(grading="official").grade(patch)).resolved
    assert not (await Rollout().grade(patch)).resolved


@pytest.mark.parametrize(
    ("entry", "network", "if_needed"),
    [
        ({"sandbox": {"provider": "docker"}}, False, True),
        ({"sandbox": {"provider": "modal", "network": True}}, False, True),
        ({}, False, True),
        ({"sandbox": {"provider": "docker"}, "grading": "official"}, True, False),
        ({"sandbox": {"grading_network": True}}, True, False),
        ({"sandbox": {"provider": "docker", "grading_network": False}}, False, False),
    ],
)
def test_strict_grading_starts_offline_unless_the_config_decides(entry, network, if_needed):
    file = TaskConfigFile.of({"name": "swe_bench", "agent": {"name": "nop"}, **entry}, "config.yaml")
    config = Resolver(file, RunEndpoint()).resolve(convert(small_row(), "test"), "row 1")
    assert (config.grading_sandbox.network, config.options.network_if_needed) == (network, if_needed)


@pytest.mark.parametrize("pretence", ["", f"echo '{ONLINE}' >install.sh", f"echo '{ONLINE} || exit' >>calc.sh"])
async def test_a_patch_cannot_earn_a_network_or_an_error(network, gold_runs, pretence):
    grade = await Rollout(network_if_needed=True).run(DOWNLOADS_THE_FIX + pretence)
    assert (grade.resolved, "graded_with_network" in grade.flags, gold_runs) == (False, False, [False])


@pytest.mark.parametrize("step", NEEDS_NETWORK)
async def test_an_instance_whose_gold_patch_needs_a_network_gets_one(network, gold_runs, image, step):
    rollout = Rollout(image=image(NEEDS_NETWORK[step]), network_if_needed=True)
    right, wrong = await rollout.grade(GOLD.encode()), await rollout.grade(WRONG)
    assert [(grade.resolved, grade.flags) for grade in (right, wrong)] == [
        (True, ("graded_with_network",)),
        (False, ("graded_with_network",)),
    ]
    assert gold_runs == [False, True, False]


@pytest.mark.parametrize("patch", [GOLD.encode(), WRONG, b""], ids=["right", "wrong", "empty"])
async def test_an_install_that_fails_for_the_gold_patch_too_is_an_error(image, patch):
    with pytest.raises(Fault, match="even with the gold patch: the install command failed") as caught:
        await Rollout(image=image(NEEDS_NETWORK["install"])).grade(patch)
    assert caught.value.kind is Kind.GRADING_FAILED


async def test_an_install_failure_that_the_gold_patch_survives_leaves_the_verdict(image):
    grade = await Rollout(image=image("echo false >install.sh"), network_if_needed=True).grade(WRONG)
    assert (grade.resolved, grade.flags) == (False, ("install_failed",))


@pytest.mark.parametrize("gold_patch", [WRONG.decode(), GOLD.replace("41", "40")], ids=["fails", "does not apply"])
async def test_a_gold_patch_that_fails_for_no_known_cause_is_flagged(gold_patch):
    grade = await Rollout(small_row(patch=gold_patch)).grade(WRONG)
    assert (grade.resolved, grade.flags) == (False, ("gold_patch_fails",))


async def test_the_gold_patch_is_tested_once_for_an_instance_and_only_after_a_failure(gold_runs, monkeypatch):
    monkeypatch.setattr(witness, "_LANGUAGES", {})  # this image's runner is a bash script, which keeps no record
    assert (await Rollout().grade(GOLD.encode())).resolved and not gold_runs
    await asyncio.gather(*(Rollout().grade(WRONG) for _ in range(4)))
    assert len(gold_runs) == 1
    monkeypatch.setattr(reference, "MAX_ENTRIES", 1)
    await Rollout(small_row(problem_statement="Another.")).grade(WRONG)
    await Rollout().grade(WRONG)
    assert len(gold_runs) == 3


async def test_a_broken_instance_is_looked_at_again_later(small, image, monkeypatch):
    rollout = Rollout(image=image(NEEDS_NETWORK["install"]))
    with pytest.raises(Fault):
        await rollout.grade(WRONG)
    (small / rollout.spec.image / "rootfs/testbed/install.sh").write_text("touch /tmp/built")
    monkeypatch.setattr(reference, "RECENT", 0)
    assert (await rollout.grade(WRONG)).flags == ()


def test_a_run_with_default_settings(network, image, tmp_path):
    rows = [convert(small_row(instance_id=name, problem_statement=f"Task {name}."), "test") for name in "ab"]
    for row, name in zip(rows, [image(NEEDS_NETWORK["install"]), Rollout().spec.image], strict=True):
        row["extra_info"]["tools_kwargs"]["task"]["sandbox"]["image"] = name

    def policy(request):
        return replay(FIX if "Task a." in request.prompt else DOWNLOADS_THE_FIX, SUBMIT)(request)

    with ScriptedModel(policy) as model:
        run = Workspace(tmp_path, rows, {"name": "swe_bench"}).run(model=model)
    assert run.outcomes == ["resolved", "wrong_answer"]
    assert "Flagged: 1 x graded_with_network" in run.out
