"""The order in which a run starts its rows."""

import contextlib
from types import SimpleNamespace

from tests.support.runs import command_row
from uni_agent.batch.options import RunOptions
from uni_agent.batch.order import AHEAD, Order
from uni_agent.batch.plan import Plan
from uni_agent.batch.rows import ListRows
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile


async def started(images, log_dir, lengths=None):
    """The rows in order, each with the images that were expected at its turn. A row is named by its image and place."""
    rows = [command_row(f"{image}{index}", task={"sandbox": {"image": image}}) for index, image in enumerate(images)]
    config = TaskConfigFile.of({"name": "command", "agent": {"name": "nop"}}, "config.yaml")
    plan = Plan(ListRows(rows), RunOptions(log_dir=str(log_dir)), Resolver(config, RunEndpoint()))
    earlier = [SimpleNamespace(uid=uid, working_seconds=seconds) for uid, seconds in (lengths or {}).items()]
    order, told = Order(plan, {row.uid for row in plan.rows}, earlier), [[]]
    with contextlib.ExitStack() as stack:
        await order.group_by_image(stack)
        return {uid: "".join(spec.image for spec in told[-1]) for uid, _ in order.rows(told.append)}


async def test_long_rows_come_first_and_then_each_images_rows_together(tmp_path):
    assert list(await started("abcabc", tmp_path)) == ["a0", "a3", "b1", "b4", "c2", "c5"]
    assert list(await started("abcabcc", tmp_path, {"a0": 1, "c5": 90})) == ["c5", "c2", "c6", "a0", "a3", "b1", "b4"]
    assert not list(tmp_path.iterdir())


async def test_with_no_room_for_a_copy_rows_run_in_the_files_order(tmp_path, caplog):
    assert list(await started("aba", tmp_path / "absent")) == ["a0", "b1", "a2"]
    assert "may be pulled more than once" in caplog.text


async def test_an_image_is_expected_a_few_rows_before_its_turn(tmp_path):
    assert list((await started("a" * (AHEAD + 2) + "b", tmp_path)).values()) == ["a", "a", *["ab"] * AHEAD, "b"]
