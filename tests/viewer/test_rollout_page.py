"""The page of one rollout, in headless Chromium. Files are written by the test, except in the run that times out."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.reading.journals import put, write_run
from tests.support.runs import SUBMIT, Workspace, command_row, replay
from tests.viewer.kit import MARKUP, viewing, write_tokens
from uni_agent.scripted import ScriptedModel

pytestmark = pytest.mark.slow

SELECT = "element => getSelection().setBaseAndExtent(element.firstChild, 0, element.firstChild, 6)"
SELECTED = "getSelection().toString()"
CURRENT_MATCH = """() => {
  const [range] = CSS.highlights.get("current-match");
  const { x, y, width, height } = range.getBoundingClientRect();
  const inView = document.elementFromPoint(x + width / 2, y + height / 2) === range.startContainer.parentElement;
  return [range.startContainer.data.substr(range.startOffset, range.toString().length + 2), inView];
}"""
SETTLE = "async () => { for (let frame = 0; frame < 10; frame++) await new Promise(requestAnimationFrame); }"


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("logs")
    with viewing(log_dir) as address:
        yield log_dir, address


class Rollout:
    """The only rollout of a run of its own."""

    def __init__(self, log_dir, address, run_id):
        self.log_dir, self.run_id = log_dir, run_id
        self.url = f"{address}#/run/{run_id}/{run_id}@t.0"
        write_run(log_dir, run_id, {"t": "W"})

    def write(self, name, data):
        """Replace a file at once, so that the page never reads half of it."""
        draft = put(self.log_dir, self.run_id, "draft", name, data if isinstance(data, bytes) else data.encode())
        folder = self.log_dir / f"{self.run_id}@t.0"
        folder.mkdir(exist_ok=True)
        return draft.replace(folder / name)

    def write_steps(self, steps):
        self.write("trajectory.json", json.dumps({"steps": steps}))


@pytest.fixture
def rollout(viewer, tmp_path):
    return Rollout(*viewer, tmp_path.name)


def step(output, command="ls", **more):
    call = {"tool_call_id": "c", "function_name": "shell", "arguments": {"command": command}}
    results = [] if output is None else [{"source_call_id": "c", "content": output}]
    return {"source": "agent", "tool_calls": [call], "observation": {"results": results}, **more}


def numbered(count):
    return "".join(f"line {at} of the output\n" for at in range(count))


def test_search_visits_every_match_in_order(page, rollout):
    steps = [step(numbered(300)) for _ in range(150)]
    steps[0] = step("ok", reasoning_content=f"{numbered(99)}f(x)[0] 1", message="F(X)[0] 2")
    steps[70] = step(f"f(x)[0] 4\n{numbered(2000)}f(\x1b[31mx\x1b[0m)[0] 5\n{numbered(99)}", command="f(x)[0] 3")
    steps[149] = step(f"{numbered(300)}f(x)[0] 6 {MARKUP}")
    rollout.write_steps(steps)
    page.goto(rollout.url)
    box, status = page.get_by_label("Find in the conversation"), page.locator(".finder [role=status]")
    box.fill("f(x)[0]")
    for number, in_step in [(1, 1), (2, 1), (3, 71), (4, 71), (5, 71), (6, 150), (1, 1)]:
        expect(status).to_have_text(f"{number} of 6 · Step {in_step}")
        page.evaluate(SETTLE)
        text, in_view = page.evaluate(CURRENT_MATCH)
        assert (text.lower(), in_view) == (f"f(x)[0] {number}", True)
        box.press("Enter")
    rollout.write_steps([*steps, step("f(x)[0] 7")])
    expect(status).to_have_text("2 of 7 · Step 1")
    page.reload()
    page.get_by_label("Previous match").click()
    expect(status).to_have_text("7 of 7 · Step 151")
    box.fill(MARKUP)
    expect(status).to_have_text("1 of 1 · Step 150")
    box.fill("Show all")  # the page's own words are not part of the conversation
    expect(status).to_have_text("No matches")


def test_search_stops_at_ten_thousand_matches(page, rollout):
    rollout.write_steps([step("z " * 6000), step("z " * 6000), step("z " * 6000)])
    page.goto(rollout.url)
    page.get_by_label("Find in the conversation").fill("z")
    page.get_by_label("Previous match").click()
    expect(page.locator(".finder [role=status]")).to_have_text("10,000 of the first 10,000 · Step 2")


def test_a_growing_conversation_keeps_what_was_selected_and_unfolded(page, rollout):
    rollout.write_steps([step(numbered(99)), step(None, message=f"Waiting.\n{numbered(99)}")])
    page.goto(rollout.url)
    for _ in range(2):
        page.get_by_role("button", name="Show all").first.click()
    page.locator(".prose").evaluate(SELECT)
    page.evaluate("scrollTo(0, 900)")
    rollout.write_steps([step(numbered(99)), step("done", message=f"Waiting.\n{numbered(99)}"), step("next")])
    expect(page.locator(".result")).to_have_text([re.compile("line 98"), "done", "next"])
    expect(page.locator(".prose")).to_contain_text("line 98")
    assert page.evaluate(f"[{SELECTED}, scrollY]") == ["Waitin", 900]


def test_the_summary_keeps_what_was_selected_and_unfolded(page, rollout):
    write_run(rollout.log_dir, "failed", {"t": "E"}, fields=lambda *_: {"error": numbered(99)})
    page.goto(rollout.url.replace(rollout.run_id, "failed"))
    page.get_by_role("button", name="Show all").click()
    page.locator(".fault pre").evaluate(SELECT)
    put(rollout.log_dir, "failed", "t", "task.log", b"more")
    expect(page.locator(".output")).to_have_text("more")
    expect(page.locator(".fault")).to_contain_text("line 98")
    assert page.evaluate(SELECTED) == "line 0"


@pytest.mark.parametrize("lines", [500, 50_000], ids=["whole", "over 1 MiB"])
def test_a_growing_log_is_followed_only_from_its_end(page, rollout, lines):
    rollout.write("task.log", numbered(lines))
    page.goto(rollout.url)
    log = page.locator('section:has(h2:text-is("task.log")) .log')
    to_the_end = "log => log.scrollHeight - log.clientHeight - log.scrollTop"
    assert log.evaluate(to_the_end) <= 1
    rollout.write("task.log", numbered(lines + 100))
    page.wait_for_selector(f".output:has-text('line {lines + 99} ')")
    assert log.evaluate(to_the_end) <= 1
    log.click()
    log.evaluate("log => log.scrollTo(0, 700)")
    log.locator("pre").evaluate(SELECT)
    before = page.evaluate(SELECTED)
    rollout.write_steps([step("a conversation, whose tab comes first")])
    rollout.write("framework.log", "another log")
    rollout.write("task.log", numbered(lines + 200))
    page.wait_for_selector(f".output:has-text('line {lines + 199} ')")
    assert (log.evaluate("log => log.scrollTop"), page.evaluate(SELECTED)) == (700, before)
    assert len(before) == 6


def test_a_click_on_the_token_map_goes_to_that_token(page, rollout):
    write_tokens(rollout.write("task.log", "").parent, 100_000)
    page.goto(f"{rollout.url}?tab=tokens")
    for at in (80, 159, 20, 21, 131, 0):
        bar = page.locator(".token-map > *").nth(at)
        wanted = re.search(r"[\d,]+", bar.get_attribute("title"))[0]
        bar.click()
        page.evaluate(SETTLE)
        chosen = page.locator(".token[aria-current]")
        expect(chosen).to_have_attribute("data-at", wanted.replace(",", ""))
        expect(page.locator(".readout")).to_contain_text(f"token {wanted} ·")
        assert 0 <= chosen.bounding_box()["y"] - page.locator(".tokens").bounding_box()["y"] < 22  # the first line


def test_a_large_patch_from_git_has_true_counts_and_names(page, rollout, tmp_path):
    def git(*words):
        return subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True).stdout

    git("init")
    (tmp_path / "été.txt").write_text(numbered(9))
    (tmp_path / "z.txt").write_text("old\n")
    git("add", ".")
    before = git("write-tree").decode().strip()
    (tmp_path / "été.txt").rename(tmp_path / "hiver b.txt")
    for name, text in {"big.txt": numbered(70_000), 'q"\\.txt': "", "z.txt": "new\n", "文 件😀.py": "x\n"}.items():
        (tmp_path / name).write_text(text)
    git("add", ".")
    assert rollout.write("patch.diff", git("diff", "--cached", "-M", before)).stat().st_size > 2**20
    page.goto(rollout.url)
    expect(page.locator(".diff summary")).to_have_text(
        ["big.txt+70,000−0", "été.txt → hiver b.txt+0−0", 'q"\\.txt+0−0', "z.txt+1−1", "文 件😀.py+1−0"]  # noqa: RUF001
    )
    expect(page.locator(".diff-total")).to_have_text("5 files+70,002−1")  # noqa: RUF001
    expect(page.locator(".diff").first).to_contain_text("40,002 more lines")


@pytest.mark.parametrize(
    ("name", "query", "fail"),
    [
        ("trajectory.json", "conversation", lambda route: route.abort()),
        ("task.log", "log", lambda route: route.fulfill(status=503)),
        ("token_texts.json", "tokens", lambda route: route.abort()),
    ],
)
def test_a_failed_request_for_a_file_is_made_again(page, rollout, name, query, fail):
    rollout.write_steps([step(MARKUP)])
    write_tokens(rollout.write("task.log", MARKUP).parent, 10)
    failed = []
    page.route(f"**/{name}*", lambda route: failed.append(fail(route)), times=1)
    page.goto(f"{rollout.url}?tab={query}")
    expect(page.locator("main")).to_contain_text(MARKUP)
    expect(page.locator(".notice")).to_have_count(0)
    assert len(failed) == 1


def test_tests_that_timed_out_are_said_to_have(page, viewer, tmp_path):
    space = Workspace(tmp_path, [command_row("slow", verify="echo begun; sleep 999", task={"eval_timeout": 1})])
    with ScriptedModel(replay(SUBMIT)) as model:
        assert space.run("--run-id", "r", model=model).outcomes == ["timeout"]
    assert json.loads((space.log_dir / "r@slow.0/grade.json").read_text())["timed_out"] is True
    write_run(space.log_dir, "agent", {"t": "T"})
    with viewing(space.log_dir) as address:
        page.goto(f"{address}#/run/r/r@slow.0?tab=tests")
        expect(page.locator(".notice")).to_contain_text(["at the task's eval_timeout", "The tests timed out"])
        page.goto(f"{address}#/run/agent/agent@t.0")
        expect(page.locator(".notice")).to_have_text([re.compile("The agent was stopped at its run_timeout")])


def test_terminal_escapes_are_left_out_of_all_output(page, rollout):
    raw = "\x1b[1;38:5:9mred\x1b(B\x1b[m \x1b[?25l\x1b[2K\x1b]8;;file:///x\x1b\\link\x1b]8;;\x07 [31m <b>"
    rollout.write_steps([{"source": "user", "message": raw}, step(raw)])
    rollout.write("test_output.txt", raw)
    rollout.write("task.log", raw)
    page.goto(rollout.url)
    expect(page.locator(".prose, .result")).to_have_text(["red link [31m <b>"] * 2)
    for name, heading in [("Tests", "Test output"), ("Log and files", "task.log")]:
        page.get_by_role("link", name=name).click()
        expect(page.locator(f'section:has(h2:text-is("{heading}")) .output')).to_have_text("red link [31m <b>")


def test_cost_and_time_are_shown(page, rollout):
    write_run(rollout.log_dir, "paid", {"t": "R"}, fields=lambda *_: {"usage": {"cost": 0.0421}})
    page.goto(rollout.url.replace(rollout.run_id, "paid"))
    expect(page.locator(".fact", has_text="Cost")).to_have_text("Cost$0.0421")
    expect(page.locator(".keys")).to_contain_text("model5.00 stools2.00 sgrading1.50 s")
