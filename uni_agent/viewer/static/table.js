// The table of a run's rollouts. All rows are filtered and sorted in memory, and one page of them is drawn.
import { empty, fill, h } from "./dom.js";
import { OUTCOMES, badge, compact, count, duration, flags, words } from "./format.js";
import { changed, here, link } from "./links.js";

const PAGE = 25;
const FILTERS = {
  outcome: "outcome",
  repo: "repository",
  stop_reason: "stop reason",
  error_kind: "error",
  flags: "flag",
};
const COLUMNS = [
  ["instance_id", "Task"],
  ["outcome", "Outcome"],
  ["why", "How it ended"],
  ["attempts", "Attempts", count],
  ["steps", "Steps", count],
  ["tokens", "Tokens", compact],
  ["seconds", "Time", duration],
];
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function rolloutTable(runId) {
  let rows = [];
  let sorted = {};
  const set = (query) => {
    history.replaceState(null, "", changed({ page: "", ...query }));
    draw();
  };
  const control = (selector, key, properties) =>
    h(selector, { name: key, oninput: (event) => set({ [key]: event.target.value }), ...properties });
  const search = control("input", "q", {
    type: "search",
    placeholder: "Search tasks, errors, flags",
    "aria-label": "Search",
  });
  const selects = Object.entries(FILTERS).map(([key, label]) => control("select", key, { "aria-label": label }));
  const retried = control("select", "retried", { "aria-label": "attempts" });
  fill(retried, h("option", { value: "" }, "Any attempts"), h("option", { value: "yes" }, "Retried verdicts"));
  const controls = [search, ...selects, retried];
  const [body, pager] = [h(".scroll"), h("footer.pager")];
  const element = h(
    "section.card.flush.rollouts",
    h("header", h("h2", "Rollouts"), h(".filters", controls)),
    body,
    pager,
  );

  function update(columns, lists) {
    rows = lists.map((list) => toRow(columns, list));
    sorted = {};
    retried.hidden = !here().query.retried && !rows.some((row) => row.attempts > 1);
    offerChoices();
    draw();
  }

  function offerChoices() {
    for (const select of selects) {
      const values = new Set(rows.flatMap((row) => row[select.name] ?? []));
      if (here().query[select.name]) values.add(here().query[select.name]);
      const names = [...values].sort(byName);
      if (select.offered === (select.offered = JSON.stringify(names))) continue; // so that an open list stays open
      const options = names.map((value) => h("option", { value }, select.name === "repo" ? value : words(value)));
      fill(select, h("option", { value: "" }, `Any ${FILTERS[select.name]}`), options);
      select.hidden = !names.length;
    }
  }

  function draw() {
    const { query } = here();
    for (const each of controls) if (each.value !== (query[each.name] ?? "")) each.value = query[each.name] ?? "";
    const order = query.sort ?? "";
    if (sorted.order !== order) sorted = { order, rows: sort(rows, order) };
    const found = sorted.rows.filter(matcher(query));
    const page = Math.max(1, Math.min(parseInt(query.page) || 1, Math.ceil(found.length / PAGE)));
    const shown = found.slice((page - 1) * PAGE, page * PAGE);
    const many = rows.some((row) => row.rollout_index > 0);
    const lines = shown.map((row) => line(runId, row, many));
    fill(
      body,
      found.length ? h("table", h("thead", heads(order, set)), h("tbody", lines)) : empty("No rollout matches."),
    );
    const turn = (label, to, can) =>
      h("button", { onclick: () => set({ page: to }), disabled: can ? null : "" }, label);
    const span =
      found.length > PAGE ? `${count((page - 1) * PAGE + 1)}–${count((page - 1) * PAGE + shown.length)} of ` : "";
    fill(
      pager,
      h(
        "span.muted",
        span + count(found.length),
        found.length < rows.length ? ` matching, of ${count(rows.length)}` : " in all",
      ),
      found.length < rows.length && h("a", { href: link(["run", runId], { sort: order }) }, "Clear filters"),
      found.length > PAGE &&
        h("span.turns", turn("Previous", page - 1, page > 1), turn("Next", page + 1, page * PAGE < found.length)),
    );
  }

  function queryChanged() {
    offerChoices();
    draw();
    if (element.getBoundingClientRect().top < 0 || element.getBoundingClientRect().top > innerHeight - 200) {
      element.scrollIntoView({ behavior: "smooth" });
    }
  }

  return { element, update, queryChanged };
}

function toRow(columns, list) {
  const row = {};
  columns.forEach((name, at) => (row[name] = list[at]));
  row.why = row.error_kind ?? row.stop_reason ?? "";
  return row;
}

function matcher(query) {
  const terms = words(query.q ?? "")
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean);
  const keys = Object.keys(FILTERS).filter((key) => query[key]);
  const text = (row) =>
    (row.text ??= words(
      [row.instance_id, row.repo, row.outcome, row.why, row.error, row.flags].join("\n"),
    ).toLowerCase());
  return (row) =>
    keys.every((key) => (key === "flags" ? row.flags.includes(query.flags) : row[key] === query[key])) &&
    (!query.retried || (row.attempts > 1 && row.outcome !== "error")) &&
    terms.every((term) => text(row).includes(term));
}

function sort(rows, order) {
  const [key, sign] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
  const column = COLUMNS.find(([name]) => name === key);
  if (!column) return rows;
  const rank = key === "outcome" ? (row) => OUTCOMES.indexOf(row.outcome) : column[2] && ((row) => row[key] ?? -1);
  return rows.toSorted((a, b) => sign * (rank ? rank(a) - rank(b) : byName(a[key], b[key])));
}

function heads(order, set) {
  const head = ([key, label, numeric]) => {
    const [first, second] = numeric ? [`-${key}`, key] : [key, `-${key}`];
    const direction = order === key ? "ascending" : order === `-${key}` ? "descending" : null;
    const button = h("button", { onclick: () => set({ sort: order === first ? second : first }) }, label);
    return h(numeric ? "th.number" : "th", { "aria-sort": direction }, button);
  };
  return h("tr", COLUMNS.map(head));
}

function line(runId, row, many) {
  const ended = !["running", "pending"].includes(row.outcome);
  const name = h("a.strong", { href: link(["run", runId, row.log_id]) }, row.instance_id);
  return h(
    "tr",
    h("td", name, many && h("span.muted", ` #${row.rollout_index}`)),
    h("td", badge(row.outcome)),
    h("td", h("span.muted", { title: row.error }, words(row.why)), flags(row.flags)),
    COLUMNS.slice(3).map(([key, , format]) => h("td.number", ended ? format(row[key]) : "")),
  );
}
