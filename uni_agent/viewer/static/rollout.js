// One rollout: what became of it, and a tab for each thing that it left.
import { PHASES, stack, timeParts } from "./charts.js";
import { conversation } from "./conversation.js";
import { diff } from "./diff.js";
import { card, empty, fact, fill, h, inSteps, longText, notice, table } from "./dom.js";
import { Folder, Unreadable } from "./files.js";
import { badge, count, duration, flags, size, words } from "./format.js";
import { changed, here, link, rolloutLinks } from "./links.js";
import { tokens } from "./tokens.js";

// A tab is there when one of the files that it reads is. `show` gives its content.
const TABS = {
  conversation: { label: "Conversation", reads: ["trajectory.json"], show: conversation },
  patch: { label: "Patch", reads: ["patch.diff"], show: patch },
  tests: { label: "Tests", reads: ["grade.json", "test_output.txt"], show: tests },
  tokens: { label: "Tokens", reads: ["tokens.json", "token_texts.json"], show: tokens },
  log: { label: "Log and files", reads: ["task.log", "framework.log", "record.json"], show: logs },
};

export function rolloutPage(runId, logId) {
  const [top, tabs, content] = [h(".page"), h("nav.tabs"), h(".page")];
  let data, shownStamp;
  let turn = 0;
  let kept = {}; // what a tab wants to have again when its files have grown

  async function draw() {
    if (!data) return;
    const mine = ++turn;
    const earlier = data.attempts.find(([number]) => number === here().query.attempt);
    const folder = earlier ? new Folder([logId, "attempts", earlier[0]], earlier[1]) : new Folder([logId], data.files);
    const present = Object.keys(TABS).filter((name) => TABS[name].reads.some(folder.has));
    const name = present.includes(here().query.tab) ? here().query.tab : present[0];
    const record = earlier
      ? await folder.json("record.json").catch(() => null)
      : data.state !== "running" && data.record;
    if (mine !== turn) return;
    fill(
      top,
      title(runId, data, earlier?.[0], record),
      record?.attempts > 0 && summary(record),
      earlier && earlierNote(earlier[0], record),
    );
    const tab = (each) => h("a", { href: changed({ tab: each }), "aria-current": each === name }, TABS[each].label);
    fill(tabs, present.map(tab), attempts(data, earlier?.[0]));
    if (!name) {
      shownStamp = null;
      return fill(
        content,
        h(".card", empty(data.state === "pending" ? "This rollout has not started." : "There are no files yet.")),
      );
    }
    const stamp = name + folder.stamp(TABS[name].reads);
    if (stamp === shownStamp) return;
    const place = JSON.stringify([name, folder.parts]);
    if (kept.place !== place) kept = { place };
    const shown = await TABS[name].show(folder, kept).catch((error) => {
      if (error instanceof Unreadable && data.state === "running" && kept.shown) return kept.shown;
      return notice(error instanceof Unreadable ? error.message : `The files are not as expected (${error}).`);
    });
    if (mine !== turn) return;
    shownStamp = stamp;
    kept.shown = shown;
    if (content.firstChild !== shown) fill(content, shown);
  }

  function update(fresh) {
    data = fresh;
    draw();
  }

  const crumbs = [[runId, link(["run", runId])], [logId.replace(`${runId}@`, "")]];
  return {
    element: h(".page", top, tabs, content),
    crumbs,
    api: ["rollout", runId, logId],
    update,
    queryChanged: draw,
  };
}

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
    record.error && h(".fault", h("strong", words(record.error_kind)), longText("pre.bare", record.error, 12)),
    h(
      ".facts",
      fact("Reward", record.reward ?? "none"),
      fact("Stop reason", words(record.stop_reason)),
      fact("Steps", count(record.steps)),
      fact("Prompt tokens", count(record.prompt_tokens)),
      fact("Completion tokens", count(record.completion_tokens)),
      fact("Attempts", record.attempts),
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
  const [text, note] = await folder.text("patch.diff", "first");
  return [note, text ? diff(text) : h(".card", empty("The patch is empty: the agent changed nothing."))];
}

async function tests(folder) {
  const { failed_tests: failed, ...details } = (await folder.json("grade.json")) ?? {};
  const names = (some) =>
    h(
      "ul.failed",
      some.map((name) => h("li", String(name))),
    );
  const rows = Object.entries(details).filter(([, value]) => value != null && lines(value) !== "");
  const settings = rows.map(([name, value]) => [h("code", name), longText("pre.bare", lines(value), 5)]);
  return [
    Array.isArray(failed) &&
      card("Failed tests", count(failed.length), failed.length ? inSteps(failed, 30, names) : empty("None.")),
    rows.length > 0 && card("Grade", "", table(["Detail", "Value"], settings)),
    folder.has("test_output.txt") && (await textCard(folder, "test_output.txt", "Test output")),
  ];
}

/** A list or a mapping takes a line for each entry. */
function lines(value) {
  const text = (each) => (typeof each === "string" ? each : JSON.stringify(each));
  if (typeof value !== "object") return text(value);
  return Object.entries(value)
    .map(([key, each]) => (Array.isArray(value) ? "" : `${key}: `) + text(each))
    .join("\n");
}

async function logs(folder) {
  const texts = ["task.log", "framework.log"].filter(folder.has).map((name) => textCard(folder, name, name));
  const rows = Object.entries(folder.files).map(([name, file]) => [folder.rawLink(name), size(file.size)]);
  return [await Promise.all(texts), card("Files", "", table(["Name", ">Size"], rows))];
}

/** It opens at its end, where a log says what went wrong. */
async function textCard(folder, name, heading) {
  const [text, note] = await folder.text(name, "last");
  const plain = text.replace(/\x1b\[[0-9;]*m/g, "");
  return card(
    heading,
    folder.rawLink(name, "Open as text"),
    note,
    text ? h(".from-end", h("pre.output", plain)) : empty("Empty."),
  );
}
