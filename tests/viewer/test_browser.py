"""Headless Chromium on the real command. The runs are real, except the one of 10,000 rows and the tokens."""

import asyncio
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.reading.journals import put, write_run
from tests.support.runs import SUBMIT, Workspace, command_row
from tests.training.kit import group, training_run
from tests.viewer.kit import MARKUP, two_real_runs, viewing, write_tokens
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return two_real_runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def url(logs):
    with viewing(logs) as address:
        yield address


def rows(page):
    return page.locator(".rollouts tbody tr")


def tab(page, name):
    page.locator(".tabs").get_by_role("link", name=name).click()


def test_from_the_list_of_runs_to_the_diff_of_a_failure(page, url):
    page.goto(url)
    page.get_by_role("link", name="before").click()
    expect(page.locator(".score")).to_have_text("50.0%95% interval 15.0% to 85.0%")
    expect(page.locator(".error-group")).to_contain_text(f"not allowed {MARKUP}")
    expect(rows(page)).to_have_count(4)
    page.get_by_label("outcome", exact=True).select_option("wrong_answer")
    expect(rows(page)).to_have_count(1)
    page.get_by_role("link", name="wrong", exact=True).click()
    expect(page.locator(".reasoning")).to_contain_text("First see the file.")
    expect(page.locator(".result").first).to_contain_text(f"answer=41\n{MARKUP}")
    assert page.locator("main script, main img").count() == 0
    tab(page, "Patch")
    expect(page.locator(".diff summary code")).to_have_text(["<b>.html", "calc.sh", "zeros"])
    expect(page.locator(".line.removed .code")).to_have_text(["-answer=41"])
    expect(page.locator(".line.added .code")).to_have_text([f"+{MARKUP}", "+answer=43"])
    expect(page.locator(".diff").last).to_contain_text("Binary content")
    tab(page, "Tests")
    expect(page.locator(".failed li")).to_have_text(["checks/new.sh"])
    expect(page.locator(".output")).to_contain_text("FAILED checks/new.sh")
    for _ in range(3):
        page.go_back()
    expect(rows(page)).to_have_count(1)


def test_a_shared_link_opens_an_earlier_attempt(page, url):
    page.goto(f"{url}#/run/before")
    page.get_by_role("link", name="1 verdict needed a retry").click()
    expect(rows(page)).to_have_count(1)
    page.get_by_role("link", name="retried", exact=True).click()
    expect(page.locator("h1 .badge")).to_have_text("resolved")
    page.get_by_role("link", name="Attempt 1").click()
    tab(page, "Log and files")
    page.reload()
    expect(page.locator("h1 .badge")).to_have_text("error")
    expect(page.locator(".fault")).to_contain_text("the model is restarting")
    expect(page.locator(".output")).to_contain_text("[error model_server]")


def test_a_comparison_links_to_the_rollouts(page, url):
    page.goto(url)
    page.get_by_label("Choose after").check()
    page.get_by_label("Choose before").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".score strong")).to_have_text("+50.0")
    expect(page.locator(".notice").first).to_contain_text("cover different tasks")
    expect(page.get_by_role("row", name="resolved.swe_bench.agent.model.temperature")).to_contain_text("not set0.5")
    page.get_by_label("Rollout 0: wrong answer").click()
    expect(page.locator("h1")).to_have_text("wrongwrong answer")


def test_a_live_rollout_is_watched_to_its_end(page, tmp_path):
    go_on = threading.Event()

    async def policy(request):
        while request.turn and not go_on.is_set():
            await asyncio.sleep(0.02)
        return [Turn(shell="seq 500"), Turn(shell="touch done; echo made it"), SUBMIT][request.turn]

    space = Workspace(tmp_path, [command_row("live"), command_row("next")])
    space.log_dir.mkdir()
    with ScriptedModel(policy) as model, viewing(space.log_dir) as address:
        page.goto(address)
        expect(page.get_by_text("No runs yet")).to_be_visible()
        run = space.start("--run-id", "now", "--concurrency", 1, model=model)
        try:
            page.get_by_role("link", name="now").click()
            expect(rows(page).locator(".badge")).to_have_text(["running", "pending"])
            page.get_by_role("link", name="live").click()
            page.get_by_role("button", name="Show all").click()
            expect(page.locator("h1 .badge")).to_have_text("running")
        finally:
            go_on.set()
            space.finish(run)
        expect(page.locator("h1 .badge")).to_have_text("resolved")
        expect(page.locator(".result").nth(1)).to_contain_text("made it")
        expect(page.locator(".result").first).to_contain_text("500")  # still open
    expect(page.locator("#offline")).to_be_visible()


def test_ten_thousand_rows_are_searched_sorted_and_paged(page, logs, url):
    tasks = {f"repo{at % 7}__task-{at}": "RWRT" for at in range(2500)}
    write_run(logs, "large", tasks, fields=lambda uid, index: {"steps": int(uid.rpartition("-")[2]) * 4 + index})
    page.goto(f"{url}#/run/large")
    expect(page.locator(".pager")).to_contain_text("of 10,000")
    expect(rows(page)).to_have_count(25)
    page.get_by_role("button", name="Steps").click()
    expect(rows(page).first).to_contain_text("task-2499 #3")
    page.get_by_role("button", name="Next").click()
    expect(rows(page).first).to_contain_text("9,974")
    page.get_by_label("Search").fill("TASK-1234 wrong")
    page.reload()
    expect(rows(page)).to_have_text([re.compile("task-1234 #1")])


@pytest.mark.parametrize(("count", "texts"), [(100_000, True), (1000, False)])
def test_tokens(page, logs, url, count, texts):
    write_run(logs, f"tokens-{texts}", {"t": "R"})
    write_tokens(put(logs, f"tokens-{texts}", "t", "task.log", b"").parent, count, texts)
    page.goto(f"{url}#/run/tokens-{texts}/tokens-{texts}@t.0?tab=tokens")
    first = page.locator(".tokens .p4").first
    expect(first).to_have_text(MARKUP if texts else "0")
    first.hover()
    expect(page.locator(".readout")).to_contain_text("id 0 · response[0] · mask 1 · logprob -5.0000")
    expect(page.locator(".tokens .prompt")).to_have_count(40)
    expect(page.get_by_text("not recorded")).to_be_visible()  # a file without logprobs_kind
    expect(page.locator('[data-at="140"]')).to_have_class("token masked")
    end = page.locator(".token-map > *").last
    end.click()
    at = re.search(r"[\d,]+", end.get_attribute("title"))[0].replace(",", "")
    expect(page.locator(f'[data-at="{at}"]')).to_be_attached()
    assert page.locator(".tokens .token").count() < 20_000
    page.get_by_role("button", name="Trajectory 1").click()
    page.reload()
    expect(page.locator(".tokens .prompt")).to_have_count(1)


def test_damaged_files_and_wrong_links_are_explained(page, logs, url):
    write_run(logs, "damaged", {"odd/?#% name": "W", "later": "."})
    put(logs, "damaged", "odd/?#% name", "trajectory.json", b'{"steps": [')
    put(
        logs,
        "damaged",
        "odd/?#% name",
        "patch.diff",
        b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n--- y\n+caf\xe9\n" + b" " * 2**20,
    )
    page.goto(f"{url}#/run/damaged")
    page.get_by_role("link", name="odd/?#% name").click()
    expect(page.locator(".notice")).to_contain_text("trajectory.json is not whole")
    tab(page, "Patch")
    expect(page.locator(".line.removed .code")).to_have_text(["--- y"])
    for route, said in (
        ("run/damaged/damaged@later.0", "has not started"),
        ("run/gone", "no run"),
        ("%", "no such page"),
    ):
        page.goto(f"{url}#/{route}")
        expect(page.locator("main")).to_contain_text(said)


def test_the_theme_follows_the_system_until_it_is_chosen(page, url):
    page.emulate_media(color_scheme="dark")
    page.goto(url)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_from_a_training_runs_curves_to_one_of_its_errors(page, tmp_path):
    run = training_run(tmp_path)
    for partition, step, letters in [("train", 1, "RWWE"), ("train", 2, "RRWW"), ("val", 2, "R")]:
        run.add_group(partition, step, group(tmp_path, partition, step, letters))
    with viewing(tmp_path) as address:
        page.goto(address)
        page.get_by_role("link", name="r", exact=True).click()
        expect(page.locator(".steps tbody tr").last).to_contain_text("train-step140.333")
        run.add_group("train", 3, group(tmp_path, "train", 3, "RRRR"))
        expect(page.get_by_label("Reward").locator("polyline").first).to_have_attribute(
            "points", re.compile(r" 100,0$")
        )
        page.get_by_role("link", name="1 model server").click()
        expect(rows(page)).to_have_count(1)
        rows(page).get_by_role("link").click()
        expect(page.get_by_text("The log of rollout 3.")).to_be_visible()
    run.close()
