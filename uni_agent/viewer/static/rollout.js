// One rollout: what became of it, and a tab for each thing that it left.
import { withoutEscapes } from "./ansi.js";
import { PHASES, stack, timeParts } from "./charts.js";
import { conversation } from "./conversation.js";
import { diff } from "./diff.js";
import { empty, fact, fill, h, longText, notice, stamped } from "./dom.js";
import { Folder, Unreadable } from "./files.js";
import { Finder } from "./find.js";
import { redrawAndFollow } from "./follow.js";
import { badge, count, dollars, duration, flags, words } from "./format.js";
import { changed, here, link, rolloutLinks } from "./links.js";
import { logs, tests, timeoutReason } from "./outputs.js";
import { redraw } from "./redraw.js";
import { tokens } from "./tokens.js";

// A tab is there when one of the files that it reads is. `show` gives its content.
const TABS = {
  conversation: { label: "Conversation", reads: ["trajectory.json"], show: conversation },
  patch: { label: "Patch", reads: ["patch.diff"], show: patch },
  tests: { label: "Tests", reads: ["grade.json", "test_output.txt"], show: tests },
  tokens: { label: "Tokens", reads: ["tokens.json", "token_texts.json"], show: tokens },
  log: { label: "Log and files", reads: ["task.log", "framework.log", "record.json"], show: logs },
};

const RETRY_PAUSE = 2000;

export function rolloutPage(runId, logId) {
  const [top, tabs, content] = [h(".page"), h("nav.tabs"), h(".page")];
  const finder = new Finder(content);
  let data, retry, tabInUse;
  let turn = 0;
  let shown = {}; // the tab in `content`: {name, place, stamp, good, starts}
  // Without a tab in the address the first one is shown, but a new file must not take away a tab that is being read.
  for (const event of ["pointerdown", "wheel"])
    content.addEventListener(event, () => (tabInUse = shown.name), { passive: true });

  async function draw() {
    if (!data) return;
    const mine = ++turn;
    clearTimeout(retry);
    const earlier = data.attempts.find(([number]) => number === here().query.attempt);
    const folder = earlier ? new Folder([logId, "attempts", earlier[0]], earlier[1]) : new Folder([logId], data.files);
    const present = Object.keys(TABS).filter((name) => TABS[name].reads.some(folder.has));
    const name = [here().query.tab, tabInUse].find((each) => present.includes(each)) ?? present[0];
    const record = earlier
      ? await folder.json("record.json").catch(() => null)
      : data.state !== "running" && data.record;
    if (mine !== turn) return;
    redraw(
      top,
      title(runId, data, earlier?.[0], record),
      record?.attempts > 0 && summary(record),
      earlier && earlierNote(earlier[0], record),
    );
    const tab = (each) => h("a", { href: changed({ tab: each }), "aria-current": each === name }, TABS[each].label);
    redraw(tabs, present.map(tab), attempts(data, earlier?.[0]));
    await drawTab(name, folder, record, () => mine === turn);
    if (mine !== turn) return;
    finder.refresh(name === "conversation" && shown.good);
    if (folder.failed) retry = setTimeout(() => content.isConnected && draw(), RETRY_PAUSE);
  }

  async function drawTab(name, folder, record, isLatest) {
    const place = JSON.stringify([name, folder.parts]);
    const stamp = JSON.stringify([place, data.state, name && folder.stamp(TABS[name].reads)]);
    if (stamp === shown.stamp) return;
    const next = place === shown.place ? { ...shown } : { name, place, starts: {} };
    let body;
    try {
      body = name ? await TABS[name].show(folder, { starts: next.starts, record }) : nothingYet(data.state);
      next.good = true;
    } catch (error) {
      next.good &&= error instanceof Unreadable && (folder.failed || data.state === "running"); // then it stays
      const message = error instanceof Unreadable ? error.message : `The files are not as expected (${error}).`;
      body = !next.good && notice(message);
    }
    if (!isLatest()) return;
    if (place !== shown.place) fill(content);
    if (body) redrawAndFollow(content, body);
    shown = { ...next, stamp: folder.failed ? null : stamp };
  }

  const crumbs = [[runId, link(["run", runId])], [logId.replace(`${runId}@`, "")]];
  return {
    element: h(".page", top, h(".tab-bar", tabs, finder.element), content),
    crumbs,
    api: ["rollout", runId, logId],
    update(fresh) {
      data = fresh;
      draw();
    },
    queryChanged: draw,
  };
}

const nothingYet = (state) =>
  h(".card", empty(state === "pending" ? "This rollout has not started." : "There are no files yet."));

function title(runId, data, earlier, record) {
  const { instance_id, repo, rollout_index, log_id } = data.record;
  const state = earlier ? (record?.outcome ?? "pending") : data.state;
  const facts = [repo, `rollout ${rollout_index}`, earlier && `attempt ${earlier}`].filter(Boolean).join(" · ");
  return h(
    "header.title",
    h(
      "",
      h("h1", instance_id, badge(earlier && state === "pending" ? "stopped" : state), flags(record?.flags)),
      h("p.muted", facts),
    ),
    data.siblings.length > 1 && rolloutLinks(runId, data.siblings, log_id),
  );
}

function summary(record) {
  const known = PHASES.reduce((sum, phase) => sum + (record.seconds[phase] ?? 0), 0);
  const parts = timeParts({ ...record.seconds, other: Math.max(0, (record.seconds.total ?? 0) - known) });
  const key = (part) =>
    h("span", { "data-tone": part.tone }, h("span.name", words(part.tone)), h("span.muted", part.text));
  return h(
    "section.card.summary",
    record.error &&
      h(".fault", h("strong", words(record.error_kind)), longText("pre.bare", withoutEscapes(record.error), 12)),
    timeoutReason(record) && notice(timeoutReason(record)),
    h(
      ".facts",
      fact("Reward", record.reward ?? "none"),
      fact("Stop reason", words(record.stop_reason)),
      fact("Steps", count(record.steps)),
      fact("Prompt tokens", count(record.prompt_tokens)),
      fact("Completion tokens", count(record.completion_tokens)),
      fact("Attempts", record.attempts),
      record.usage?.cost != null &&
        fact(record.attempts > 1 ? "Cost of all attempts" : "Cost", dollars(record.usage.cost)),
      fact("Time", duration(record.seconds.total)),
    ),
    stack(parts),
    h(".keys", parts.filter((part) => part.value >= 0.0005).map(key)),
  );
}

const earlierNote = (number, record) =>
  notice(
    `Attempt ${number} ${record?.error ? "failed" : "was cut short"} and does not count. `,
    h("a", { href: changed({ attempt: "" }) }, "See the latest"),
  );

function attempts(data, current = "") {
  if (!data.attempts.length) return null;
  const choice = (number, label) =>
    h("a", { href: changed({ attempt: number }), "aria-current": number === current }, label);
  return h(
    "span.switch",
    data.attempts.map(([number]) => choice(number, `Attempt ${number}`)),
    choice("", "Latest"),
  );
}

async function patch(folder) {
  const text = await folder.text("patch.diff");
  if (!text) return h(".card", empty("The patch is empty: the agent changed nothing."));
  return stamped(folder.stamp(["patch.diff"]), h(".page", diff(text)));
}
