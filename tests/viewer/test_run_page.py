"""The pages of runs in headless Chromium, on the real command. The journals are made up, with the real writer."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.reading.journals import START, command, ending, put, write_run
from tests.training.kit import group, training_run
from tests.viewer.kit import MARKUP, viewing
from uni_agent.results import layout
from uni_agent.results.record import Record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def url(logs):
    with viewing(logs) as address:
        yield address


def append(logs, run_id, entry):
    with open(layout.journal_path(logs, run_id), "a") as journal:
        print(json.dumps(entry), file=journal)


def finish(logs, run_id, uid, letter, **fields):
    record = Record(uid, uid, 0, layout.log_id(run_id, uid, 0))
    append(logs, run_id, {"type": "record", **record.to_json(), **ending(letter), **fields})


def rows(page):
    return page.locator(".rollouts tbody tr")


def card(page, heading):
    return page.locator("section.card", has=page.get_by_role("heading", name=heading, exact=True))


def top_of(locator):
    return locator.bounding_box()["y"]


def test_every_cause_is_listed_apart_and_leads_to_its_rollouts(page, logs, url):
    errors = [f"error code {1000 + at}" for at in range(8)]
    errors += [f"needs Python 3.{minor}" for minor in (9, 11)]
    errors += [f"Traceback:\n{'  a frame' * 100}\n{last}" for last in ("KeyError: 'zebra'", f"OSError {MARKUP}")]
    errors = {f"task-{at}": error for at, error in enumerate(errors)}
    errors |= {f"o__r-{at}": f"no image o_1776_r-{at} at host:4000{at} after {at}.5 s" for at in range(3)}
    write_run(logs, "causes", dict.fromkeys(errors, "E"), fields=lambda uid, _: {"error": errors[uid]})
    page.goto(f"{url}#/run/causes")
    card(page, "Errors by cause").get_by_role("button", name="Show more").click()
    expect(page.locator(".cause a")).to_have_text(["3 rollouts"] + ["1 rollout"] * 12)
    page.get_by_role("link", name="3 rollouts").click()
    expect(rows(page).get_by_role("link")).to_have_text(["o__r-0", "o__r-1", "o__r-2"])
    expect(rows(page).first).to_be_in_viewport()
    page.get_by_role("link", name="Clear filters").click()
    expect(rows(page)).to_have_count(15)
    page.get_by_label("Search").fill("zebra")
    expect(rows(page).get_by_role("link")).to_have_text(["task-10"])


def test_back_the_breadcrumb_and_a_shared_link_keep_the_filter_and_the_place(page, logs, url):
    write_run(logs, "place", {f"task-{at}": "RW"[at % 2] for at in range(200)})
    page.goto(f"{url}#/run/place")
    page.get_by_label("outcome", exact=True).select_option("wrong_answer")
    for _ in range(2):
        page.get_by_role("button", name="Next").click()
    task = page.get_by_role("link", name="task-131")
    task.evaluate("link => link.scrollIntoView({block: 'center'})")
    place = top_of(task)

    def is_as_it_was():
        expect(page.locator(".pager").first).to_contain_text("75 of 100 matching")
        assert top_of(task) == pytest.approx(place, abs=2)

    for come_back in (page.go_back, page.locator("#crumbs").get_by_role("link", name="place").click):
        task.click()
        expect(page.locator("h1")).to_contain_text("task-131")
        come_back()
        is_as_it_was()
    shared = page.url
    page.evaluate("sessionStorage.clear()")
    page.goto("about:blank")
    page.set_viewport_size({"width": 1000, "height": 720})  # the cards above the table now take more room
    page.goto(shared)
    is_as_it_was()


def test_a_comparison_shows_where_long_prompts_differ(page, logs, url):
    lines = "".join(f"Rule {at} is the same in both.\n" for at in range(200))
    for name, first, second in (("old", "slowly", "Ask."), ("new", "quickly", MARKUP)):
        write_run(logs, name, {"t": "R"}, manifest={"prompt": f"{lines}Work {first}\n{lines}{second}\n{lines}"})
    page.goto(f"{url}#/compare/old/new")
    row = page.get_by_role("row", name="prompt")
    expect(row.locator("mark")).to_have_text(["slowly", "Ask.", "quickly", MARKUP])
    assert len(row.inner_text()) < 1500
    row.get_by_text("Whole value").first.click()
    expect(row.locator("details pre").first).to_contain_text("Rule 100")


def test_a_resumed_run_shows_the_time_spent_running(page, logs, url, capsys):
    write_run(logs, "resumed", {"a": "R", "b": "."})  # killed after 60 s
    start = json.loads(layout.journal_path(logs, "resumed").read_text().splitlines()[0])
    append(logs, "resumed", {**start, "time": START + 86_400})
    finish(logs, "resumed", "b", "R", finished_at=START + 86_429)
    append(logs, "resumed", {"type": "stop", "time": START + 86_430, "reason": None})
    page.goto(f"{url}#/run/resumed")
    expect(page.locator(".title")).to_contain_text("ran for 90.0 s · 2 launches")
    assert "for 90.0 s in 2 launches" in command(capsys, "report", "--log-dir", logs, "--run-id", "resumed").out


def test_figures_are_rounded_as_in_the_terminal(page, logs, url, capsys):
    write_run(logs, "tie", {f"t{at}": "RW"[at >= 5] for at in range(16)})
    write_run(logs, "none", {f"t{at}": "W" for at in range(16)})
    page.goto(f"{url}#/run/tie")
    expect(page.locator(".score strong")).to_have_text("31.2%")
    assert "31.2%" in command(capsys, "report", "--log-dir", logs, "--run-id", "tie").out
    shares = [part / whole for whole in (16, 64, 80, 400, 2000) for part in range(1, whole)]
    shown = page.evaluate(
        """async (shares) => {
          const f = await import("./static/format.js");
          return shares.map((x) => [f.percent(x), f.points(x), f.count(x * 8), f.fixed(x, 3), `${f.significant(x)}`]);
        }""",
        shares,
    )
    assert shown == [[f"{x:.1%}", f"{100 * x:+.1f}", f"{x * 8:,.0f}", f"{x:.3f}", f"{x:.3g}"] for x in shares]


@pytest.mark.parametrize("route", ["", "#/run/late"])
def test_view_waits_for_a_folder_that_does_not_exist_yet(page, tmp_path, route):
    with viewing(tmp_path / "later") as address:
        page.goto(address + route)
        expect(page.locator("main")).to_contain_text(re.compile("No runs yet|keeps trying"))
        assert not (tmp_path / "later").exists()
        write_run(tmp_path / "later", "late", {"t": "R"})
        expect(page.locator("main")).to_contain_text("100.0%")


@pytest.mark.parametrize("selected", [".cause pre", ".rollouts tbody a"])
def test_selection_and_scrolling_survive_an_update(page, logs, url, selected):
    name = f"live{len(selected)}"
    write_run(logs, name, {"first": ".", "second": ".", **{f"task-{at}": "E" for at in range(40)}})
    page.goto(f"{url}#/run/{name}?outcome=error")
    target = page.locator(selected).first.element_handle()
    target.evaluate("node => { node.scrollIntoView(); getSelection().selectAllChildren(node) }")
    text, place = target.text_content(), top_of(target)
    finish(logs, name, "first", "E", error_kind="sandbox_died", error="killed")
    finish(logs, name, "second", "W")
    expect(page.locator(".pager").first).to_contain_text("41 matching")
    assert page.evaluate("String(getSelection())") == text
    assert top_of(target) == pytest.approx(place, abs=2)


def test_failed_requests_are_tried_again_and_the_page_stays(page, logs, url):
    write_run(logs, "flaky", {"a": "R", "b": "."})
    page.route("**/api/run/**", lambda route: route.abort(), times=1)
    page.goto(f"{url}#/run/flaky")
    expect(page.locator(".score strong")).to_have_text("50.0%")
    page.route("**/api/run/**", lambda route: route.fulfill(status=502))
    expect(page.locator("#offline")).to_be_visible()
    expect(rows(page)).to_have_count(2)
    finish(logs, "flaky", "b", "R")
    page.unroute("**/api/run/**")
    expect(page.locator(".score strong")).to_have_text("100.0%")
    expect(page.locator("#offline")).to_be_hidden()


def test_search_across_conversations(page, logs, url):
    write_run(logs, "talk", {f"t{at}": "W" for at in range(130)})
    for at in range(128):
        output = f'Émile said "{MARKUP}"' if at == 120 else "nothing new"
        step = {"source": "agent", "message": "Looking.", "observation": {"results": [{"content": output}]}}
        put(logs, "talk", f"t{at}", layout.TRAJECTORY, json.dumps({"steps": [step]}, ensure_ascii=False).encode())
    put(logs, "talk", "t128", layout.TRAJECTORY, b'{"steps": [{"message": "looking')
    page.goto(f"{url}#/run/talk")
    found = card(page, "Conversations")
    found.get_by_role("searchbox").fill("LOOKING")
    found.get_by_role("button", name="Find").click()
    found.get_by_role("button", name="Find more").click()
    expect(found).to_contain_text("Found in 128 of 130 rollouts. 1 could not be searched")
    found.get_by_role("searchbox").fill('émile said "<script>')
    found.get_by_role("searchbox").press("Enter")
    expect(found.locator(".excerpt")).to_have_text([f'Émile said "{MARKUP}"'])
    found.get_by_role("link", name="t120").click()
    expect(page.locator(".result")).to_contain_text("Émile")
    page.go_back()
    expect(found.locator("mark")).to_be_in_viewport()


def test_terminal_escapes_are_left_out_of_errors_and_of_the_search(page, logs, url):
    raw = "\x1b[31mFAILED\x1b[0m test_it \x1b[1mtwice\x1b[0m"
    write_run(logs, "colour", {"t": "E"}, fields=lambda *_: {"error": raw})
    step = {"source": "agent", "observation": {"results": [{"content": raw}]}}
    put(logs, "colour", "t", layout.TRAJECTORY, json.dumps({"steps": [step]}).encode())
    page.goto(f"{url}#/run/colour?find=failed+test_it")
    expect(page.locator(".cause pre")).to_have_text("FAILED test_it twice")
    expect(page.locator(".excerpt")).to_have_text("FAILED test_it twice")
    expect(rows(page).get_by_text("model server")).to_have_attribute("title", "FAILED test_it twice")
    page.locator(".cause a").click()
    expect(page.get_by_label("cause", exact=True).locator("option").last).to_have_text("FAILED test_it twice")
    append(logs, "colour", {"type": "stop", "time": START + 61, "reason": raw})
    expect(page.locator(".notice")).to_have_text("The run stopped early: FAILED test_it twice")


def test_changed_rows_take_their_places_among_the_others(page, logs, url):
    write_run(logs, "patched", {"a": ".", "b": "E", "c": "R"})
    page.goto(f"{url}#/run/patched")
    expect(rows(page).locator(".badge")).to_have_text(["pending", "error", "resolved"])
    finish(logs, "patched", "b", "W")
    expect(rows(page).locator(".badge")).to_have_text(["pending", "wrong answer", "resolved"])
    layout.journal_path(logs, "patched").unlink()
    write_run(logs, "patched", {"c": "T"})
    expect(rows(page).locator(".badge")).to_have_text(["timeout"])


def test_cost_failure_groups_and_time(page, logs, url):
    usage = {"prompt_tokens": 1000, "cached_tokens": 400, "completion_tokens": 50, "cost": 0.75}
    flags = {"empty": ["empty_patch"]}
    tasks = {"good": "R", "empty": "W", "slow": "T"}
    write_run(logs, "priced", tasks, fields=lambda uid, _: {"usage": usage, "flags": flags.get(uid, [])})
    page.goto(f"{url}#/run/priced")
    expect(card(page, "Cost")).to_contain_text("In all$2.25Per verdict$0.7500Per resolved rollout$2.2500")
    expect(card(page, "Where the time went")).to_contain_text("model5.00 s50.0%")
    card(page, "Why unresolved").get_by_role("link", name="No patch").click()
    expect(rows(page)).to_have_text([re.compile(r"^empty.*\$0\.7500$")])


def test_a_selection_in_a_training_runs_steps_survives_a_new_step(page, tmp_path):
    run = training_run(tmp_path)
    run.add_group("train", 1, group(tmp_path, "train", 1, "RWWW"))
    with viewing(tmp_path) as address:
        page.goto(f"{address}#/run/r")
        page.get_by_role("link", name="train-step1").select_text()
        run.add_group("train", 2, group(tmp_path, "train", 2, "RRRW"))
        expect(card(page, "Resolved").locator(".keys")).to_have_text("training75.0%")
        assert page.evaluate("String(getSelection())") == "train-step1"
    run.close()
